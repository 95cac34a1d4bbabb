# docker compose up --detach                  the service on a GPU
# docker compose up --detach cpu              the service on the CPU
# docker compose run --rm --build parity      one parity run on a GPU; exits with 0 if all backends match
# docker compose run --rm --build parity-cpu  the same without a GPU, with Triton and CUDA emulated
name: quantmill

x-container: &container
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gpu: &gpu
  image: quantmill:gpu
  pull_policy: build
  build: {context: ., dockerfile: docker/Dockerfile, target: gpu}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

x-cpu: &cpu
  image: quantmill:cpu
  pull_policy: build
  build: {context: ., dockerfile: docker/Dockerfile, target: cpu}

x-service: &service
  restart: unless-stopped
  # Longer than QUANTMILL_SHUTDOWN_SECONDS.
  stop_grace_period: 30s
  ports: ["${QUANTMILL_PUBLISH:-127.0.0.1:8000}:8000"]
  volumes: ["data:/var/lib/quantmill"]
  env_file:
    - {path: .env, required: false}

# Forwarded from the host if set. The service requires QUANTMILL_API_KEY; a parity run does not.
x-secrets: &secrets
  QUANTMILL_API_KEY:
  HF_TOKEN:
  # Overrides .env, because `ports` maps to container port 8000.
  QUANTMILL_PORT: "8000"

x-parity: &parity
  network_mode: none
  volumes: ["parity-cache:/var/lib/quantmill"]
  healthcheck: {disable: true}

services:
  gpu:
    <<: [*container, *gpu, *service]
    environment:
      <<: *secrets
      QUANTMILL_REQUIRE_GPU: "true"

  cpu:
    <<: [*container, *cpu, *service]
    profiles: [cpu]
    environment: *secrets

  parity:
    <<: [*container, *gpu, *parity]
    profiles: [parity]
    command: [parity, --require=cuda, --backend=numba, --backend=triton, --backend=cupy]

  parity-cpu:
    <<: [*container, *cpu, *parity]
    profiles: [parity-cpu]
    environment:
      QUANTMILL_EMULATE: "1"
    command: [parity, --backend=numba, --backend=triton, --backend=cupy]

volumes:
  data:
  parity-cache:
