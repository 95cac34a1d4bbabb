"""Probes a device's properties: its driver, architecture and libraries, and the correctness of its conversions."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

import torch
from llvmlite import binding

from quantmill.backends.cupy import runner as cupy_runner
from quantmill.backends.cupy.driver import load_driver
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.gpu.kernels import VectorKernel
from quantmill.backends.gpu.runner import CONVERSION_MIN_SM, Runner
from quantmill.backends.numba.codegen.compilation import get_cpu_features
from quantmill.backends.numba.kernel import get_unavailable_reason
from quantmill.backends.triton import runner as triton_runner
from quantmill.registry.conversion_probe import probe_conversion
from quantmill.registry.self_check_cache import run_cached_check

# CuPy has priority, because its kernels compile to fewer instructions.
GPU_RUNNERS: dict[Runner, Callable[[], str]] = {
    cupy_runner.CupyRunner(): cupy_runner.get_library_version,
    triton_runner.TritonRunner(): triton_runner.get_library_version,
}
_VECTOR_FEATURES = ("avx2", "avx512bw", "avx512bf16", "f16c", "neon")


def probe_device(device: torch.device) -> DeviceProperties:
    if device.type == "cpu":
        return _probe_cpu()
    if device.type == "cuda":
        return probe_gpu_backends(_describe_gpu(device), device, GPU_RUNNERS)
    return DeviceProperties(device.type, "other", device.type)


def probe_gpu_backends(
    properties: DeviceProperties, device: torch.device, runners: dict[Runner, Callable[[], str]]
) -> DeviceProperties:
    libraries, unusable = dict(properties.libraries), {}
    for runner, get_version in runners.items():
        try:
            libraries[runner.backend] = get_version()
        # A broken installation can raise any exception type, such as for a missing module or shared library.
        except Exception as error:
            unusable[runner.backend] = (
                f"{runner.backend} does not load: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
            )
    properties = replace(properties, libraries=libraries, unusable=unusable)
    usable = (runner for runner in runners if not runner.get_unsupported_reason(properties))
    probes = {runner.backend: _ConversionProbes(runner, device, properties) for runner in usable}
    return replace(properties, conversions=probes)


class _ConversionProbes(Mapping[str, str | None]):
    """Runs each probe when its result is first read, because each probe compiles a kernel."""

    def __init__(self, runner: Runner, device: torch.device, properties: DeviceProperties) -> None:
        run_probe = partial(probe_conversion, VectorKernel(runner, hardware=True), device=device, properties=properties)
        self._probe = cache(
            lambda name: run_cached_check(properties, f"{runner.backend} converts to {name}", partial(run_probe, name))
        )

    def __getitem__(self, conversion: str) -> str | None:
        if conversion not in CONVERSION_MIN_SM:
            raise KeyError(conversion)
        return self._probe(conversion)

    def __iter__(self) -> Iterator[str]:
        return iter(CONVERSION_MIN_SM)

    def __len__(self) -> int:
        return len(CONVERSION_MIN_SM)


def _probe_cpu() -> DeviceProperties:
    features = [name for name in _VECTOR_FEATURES if f"+{name}" in get_cpu_features().split(",")]
    reason = get_unavailable_reason()
    return DeviceProperties(
        name=binding.get_host_cpu_name(),
        features=tuple(features),
        vendor="cpu",
        architecture=platform.machine(),
        # ml_dtypes is slow to import, and most jobs never need it.
        libraries=_get_library_versions("torch", "numpy", "numba", "llvmlite") | {"ml_dtypes": version("ml_dtypes")},
        unusable={"numba": reason} if reason else {},
    )


def _describe_gpu(device: torch.device) -> DeviceProperties:
    gpu: Any = torch.cuda.get_device_properties(device)
    libraries = _get_library_versions("torch")
    if torch.version.hip:
        return DeviceProperties(gpu.name, "amd", gpu.gcnArchName.split(":")[0], f"HIP {torch.version.hip}", libraries)
    return DeviceProperties(gpu.name, "nvidia", f"sm_{gpu.major}{gpu.minor}", _get_cuda_driver_version(), libraries)


def _get_cuda_driver_version() -> str:
    version = ctypes.c_int()
    load_driver().cuDriverGetVersion(ctypes.byref(version))
    return f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def _get_library_versions(*libraries: str) -> dict[str, str]:
    return {name: str(import_module(name).__version__) for name in libraries}
