#!/bin/sh
# Runs the checks that need no Docker engine. Needs hadolint and docker-compose on the PATH.
#   docker/check.sh           lints the Dockerfile and the compose file
#   docker/check.sh cpu|gpu   also runs that image's install and start commands, in a clean environment
set -eu
cd "$(dirname "$0")/.."
hadolint docker/Dockerfile
docker-compose --profile '*' config --quiet
echo "the Dockerfile and the compose file pass"
[ $# -gt 0 ] || exit 0

root=$(mktemp -d)
trap '[ -z "${service:-}" ] || kill "$service"; rm -rf "$root"' EXIT
mkdir -p "$root/source/docker" "$root/volume"
run_install_step() (cd "$root/source" && docker/install.sh "$1" "$root/venv")
# As in the Dockerfile, the dependencies are installed before the source is copied.
cp --parents constraints.txt pyproject.toml docker/install.sh "$root/source"
run_install_step installer
run_install_step "$1"
# shellcheck disable=SC2046
cp -R $(sed -n 's/^!//p' .dockerignore) "$root/source"
run_install_step package
"$root/source/.tools/bin/uv" pip check --python "$root/venv"
rm -rf "$root/source"

# Use the image's environment variables, with paths in the temporary directory and the default loopback host.
variables=$(grep -oE '[A-Z_]+=/var/lib/quantmill[^ ]*' docker/Dockerfile | sed "s|/var/lib/quantmill|$root/volume|")
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
# shellcheck disable=SC2086
set -- env -i -C "$root/volume" "PATH=$root/venv/bin:/usr/bin:/bin" "HOME=$root/volume" "QUANTMILL_PORT=$port" $variables
"$@" QUANTMILL_API_KEY=check quantmill serve &
service=$!
attempt_count=0
until "$@" python "$PWD/docker/healthcheck.py" 2>/dev/null; do
    kill -0 "$service"
    [ $((attempt_count += 1)) -lt 300 ]
    sleep 1
done
"$@" python -c 'import quantmill, torch; quantmill.save_file({"w": torch.randn(64, 256)}, "source.safetensors")'
"$@" QUANTMILL_API_KEY=check quantmill quantize source.safetensors output.safetensors --url "127.0.0.1:$port"
kill "$service"
wait "$service"
service=
"$@" QUANTMILL_EMULATE=1 quantmill parity --scheme int4 --dtype bf16 --shape 3x256 \
    --backend=numba --backend=triton --backend=cupy
echo "the install and start commands pass"
