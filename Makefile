PYTHON_VERSION ?= $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
VENV_STAMP := $(VENV)/.python-$(PYTHON_VERSION)
UV := .tools/bin/uv
# Triton 3.6 has no build for Python 3.15.
TRITON_OLDEST := $(if $(filter 3.14%,$(PYTHON_VERSION)),$(VENV)/triton-oldest)
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadfile
BASELINES ?= .bench/baselines
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_OUTPUT ?= demo-output

.PHONY: demo test test-full lint lock parity-gate gpu-check docker-check bench bench-quick

demo: $(VENV)/.has-models
	$(BIN)/quantmill quantize $(DEMO_MODEL) $(DEMO_OUTPUT) --scheme int4 --overwrite
	$(BIN)/python examples/generate.py $(DEMO_OUTPUT)

test: $(VENV)/.has-dev $(TRITON_OLDEST)
	$(PYTEST) -m "not full"

test-full: $(VENV)/.has-dev $(TRITON_OLDEST) $(VENV)/vllm/.has-loader
	$(PYTEST)
	.ci/parity-gate $(BIN)/quantmill

# mypy and import-linter do not follow the package-dir mapping, so they read an installed copy.
lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --no-compile --no-build-isolation --target build/check .
	cd build/check && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache quantmill
	cd build/check && $(abspath $(BIN))/lint-imports ../../pyproject.toml --no-cache

lock: | $(UV)
	$(UV) pip compile pyproject.toml --quiet --all-extras --upgrade --python-version $(shell cat .python-version) \
		--python-platform linux --no-annotate --custom-compile-command "make lock" --output-file constraints.txt

parity-gate: $(VENV)/.has-dev
	.ci/parity-gate $(BIN)/quantmill --dtype bfloat16 --scheme int4 --scheme nvfp4 --scheme fp8-block

# Uses python3 (3.12 or later) and its installed packages: it needs no network, no virtual environment and no FastAPI.
gpu-check:
	rm -rf build
	python3 -m pip install --quiet --no-deps --no-index --no-build-isolation --ignore-requires-python \
		--target build/gpu-check .
	PYTHONPATH=$(abspath build/gpu-check) python3 -m benchmarks.gpu.check $(GPU_CHECK_FLAGS)

docker-check:
	docker/check.sh cpu

bench: $(VENV)/.has-bench $(BASELINES)/.has-baselines
	$(BIN)/python -m benchmarks.run --baseline-python $(BASELINES)/bin/python $(BENCH_FLAGS)

bench-quick: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.run --quick $(BENCH_FLAGS)

# Runs outside the checkout, where pyenv's python3 fails if the version in .python-version is not installed.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.tools"
	.tools/bin/python -m pip install --quiet --constraint constraints.txt uv

# uv downloads the interpreter if it is not installed. An environment of another Python version is replaced.
$(VENV_STAMP): | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_VERSION) $(VENV)
	touch $@

# Without bytecode, importing torch takes several times as long.
$(VENV)/.has-%: pyproject.toml constraints.txt $(VENV_STAMP) | $(UV)
	$(UV) pip install --python $(VENV) --compile-bytecode --constraint constraints.txt --editable ".[$*]"
	touch $@

# The oldest Triton that pyproject.toml accepts. The tests compile the kernels with it too.
$(VENV)/triton-oldest: $(VENV_STAMP) | $(UV)
	$(UV) pip install --python $(VENV) --no-deps --target $@ triton==3.6.0
	touch $@

# vLLM 0.36 has no build for Python 3.15. Its loader needs few of its dependencies, which are many gigabytes.
$(VENV)/vllm/.has-loader: pyproject.toml $(VENV_STAMP) | $(UV)
	$(UV) venv --quiet --clear --python 3.14 $(@D)
	$(UV) pip install --python $(@D) --group vllm-imports
	$(UV) pip install --python $(@D) --no-deps --group vllm
	touch $@

$(BASELINES)/.has-baselines: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_VERSION) $(BASELINES)
	$(UV) pip install --python $(BASELINES) --group baselines
	touch $@
