#!/bin/sh
# Usage, from the project's root: docker/install.sh installer|cpu|gpu|package VENV
# Runs one build step on an image's virtual environment. Only `package` reads the source.
set -eu
step=$1
venv=$2
install() {
    # The image is read-only, so Python cannot cache bytecode at run time.
    .tools/bin/uv pip install --python "$venv" --no-cache --compile-bytecode --constraint constraints.txt "$@"
}
case $step in
installer)
    python3 -m venv .tools
    .tools/bin/pip install --no-cache-dir --constraint constraints.txt uv
    python3 -m venv --without-pip "$venv"
    ;;
cpu)
    # PyPI's torch brings several GB of CUDA libraries.
    install --no-deps --default-index "${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}" torch
    install --requirements pyproject.toml --extra models --extra datasets --extra emulate
    ;;
gpu)
    # PyPI's torch brings Triton, CUDA 13.2 and NVRTC. The host provides the driver, version 580 or later.
    install --requirements pyproject.toml --extra models --extra datasets --extra cupy
    ;;
package)
    install --no-deps .
    ;;
*)
    echo "the step must be installer, cpu, gpu or package, got $step" >&2
    exit 2
    ;;
esac
