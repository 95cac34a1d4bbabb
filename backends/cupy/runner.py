"""Runs the CUDA kernels. CuPy is imported at the first launch."""

import os
import shutil
import subprocess
from functools import cache
from typing import Any

import torch

from quantmill.backends.cupy.driver import create_launcher
from quantmill.backends.cupy.source import build_source
from quantmill.backends.cupy.tilings import choose_gemm_tiling
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.disk_cache import get_cached_file
from quantmill.backends.gpu.emulation import EmulatedRunner
from quantmill.backends.gpu.launch import Launch
from quantmill.backends.gpu.runner import Launcher, Runner


class _CudaPlanning(Runner):
    backend = "cupy"
    choose_gemm_tiling = staticmethod(choose_gemm_tiling)


class CupyRunner(_CudaPlanning):
    def get_unsupported_reason(self, properties: DeviceProperties) -> str | None:
        if properties.vendor != "nvidia":
            return f"requires an NVIDIA GPU, got vendor {properties.vendor!r}"
        return super().get_unsupported_reason(properties)

    def prepare_launcher(self, launch: Launch, device: torch.device) -> Launcher:
        function = _load_function(build_source(launch, "device.cu"), launch.config.kernel_name, device)
        return create_launcher(function.ptr, launch, device.index)


class HostRunner(EmulatedRunner, _CudaPlanning):
    worker_module = "quantmill.backends.cupy.host"

    def __init__(self, sanitize: bool = False) -> None:
        super().__init__()
        self._sanitize = sanitize

    def get_missing_dependency(self) -> str | None:
        return None if shutil.which("g++") else "g++ 12 or later is not installed"

    def get_worker_environment(self) -> dict[str, str]:
        if not self._sanitize:
            return {}
        runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
        preload = f"{runtime} {os.environ.get('LD_PRELOAD', '')}".strip()
        return {"QUANTMILL_SANITIZE": "1", "LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}


def get_library_version() -> str:
    """Returns the CuPy and NVRTC versions. Raises if either library or the CUDA driver is unusable."""
    import cupy

    from quantmill.backends.cupy import nvrtc

    cupy.cuda.runtime.getDeviceCount()
    return f"{cupy.__version__} with NVRTC {nvrtc.get_version()}"


@cache
def _load_function(source: str, name: str, device: torch.device) -> Any:
    import cupy

    from quantmill.backends.cupy import nvrtc

    major, minor = torch.cuda.get_device_capability(device)
    sm = 10 * major + minor
    key = f"{nvrtc.get_version()} {sm} {source}"
    path = get_cached_file("cubin", key, lambda path: path.write_bytes(nvrtc.compile_source(source, sm)[0]))
    with cupy.cuda.Device(device.index):
        return cupy.RawModule(path=str(path)).get_function(name).kernel
