"""The emulation worker that compiles the CUDA kernels with g++ and runs them on the CPU."""

import ctypes
import os
import platform
import subprocess
from functools import cache
from pathlib import Path

from quantmill.backends.cupy.source import build_source, get_argument_packer
from quantmill.backends.disk_cache import get_cached_file
from quantmill.backends.gpu.emulation_worker import Storages, serve_launches
from quantmill.backends.gpu.launch import BufferDescriptor, Launch

_COMPILER_FLAGS = ["-x", "c++", "-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"]
_SANITIZER_FLAGS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def emulate_launch(launch: Launch, buffers: list[BufferDescriptor | None], storages: Storages) -> None:
    addresses = [
        0 if buffer is None else storages[buffer.storage_address].ctypes.data + buffer.offset for buffer in buffers
    ]
    pack_arguments, constants = get_argument_packer(launch)
    load_library(launch).launch_kernel(pack_arguments(*addresses, constants), launch.grid)


def load_library(launch: Launch) -> ctypes.CDLL:
    return _compile_library(build_source(launch, "host.cpp"))


@cache
def _compile_library(source: str) -> ctypes.CDLL:
    command = ["g++", *_COMPILER_FLAGS, *(_SANITIZER_FLAGS if os.environ.get("QUANTMILL_SANITIZE") else [])]

    def write_library(path: Path) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        arguments = [*command, "-o", str(path), "-"]
        result = subprocess.run(arguments, input=source, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"g++ failed with exit code {result.returncode}: {result.stderr}")

    return ctypes.CDLL(str(get_cached_file("so", f"{platform.machine()} {command} {source}", write_library)))


if __name__ == "__main__":
    serve_launches(emulate_launch)
