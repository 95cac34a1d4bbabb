"""Device enumeration and selection."""

from functools import cache

import torch

from quantmill.backends.kernel import KernelRequest
from quantmill.formats.errors import BackendError, format_unknown_name
from quantmill.formats.scheme import Scheme
from quantmill.registry.selection import REGISTRY, select_kernel

CPU = torch.device("cpu")
_PROBE_SCHEME = Scheme.parse("int4")


@cache
def get_available_devices() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [CPU, *(torch.device("cuda", index) for index in range(count))]


def can_use_gpu(backend: str | None) -> bool:
    """Returns whether `backend` can run on a GPU. None means automatic selection."""
    return backend not in ("numba", "reference")


def find_usable_gpus(backend: str | None = None) -> list[torch.device]:
    """Returns the GPUs on which a GPU kernel, of `backend` if it is given, has passed its self-check."""
    return [device for device in get_available_devices()[1:] if _has_gpu_kernel(device, backend)]


def find_device(name: str | torch.device, backend: str | None = None) -> torch.device:
    """Resolves a device name. `auto` selects the first usable GPU, otherwise the CPU."""
    if str(name).lower() == "auto":
        return next((device for device in get_available_devices()[1:] if _has_gpu_kernel(device, backend)), CPU)
    devices = {str(device): device for device in get_available_devices()}
    canonical_name = {"cuda": "cuda:0", "gpu": "cuda:0", "cpu:0": "cpu"}.get(str(name).lower(), str(name).lower())
    if canonical_name not in devices:
        raise BackendError(format_unknown_name("or absent device", str(name), ["auto", *devices]))
    return devices[canonical_name]


def require_gpu() -> None:
    """Raises BackendError, with the reason for each GPU, unless a GPU is usable."""
    if find_usable_gpus():
        return
    reasons = []
    for device in get_available_devices()[1:]:
        request = KernelRequest("quantize", _PROBE_SCHEME, device, torch.bfloat16)
        reasons += [
            f"{device}: {kernel.name}: {REGISTRY.get_rejection_reason(kernel, request)}"
            for kernel in REGISTRY.get_kernels("quantize")
            if kernel.name.endswith("/vector") and can_use_gpu(kernel.backend)
        ]
    missing_reason = "torch detects no GPU" if torch.version.cuda or torch.version.hip else "torch is a CPU build"
    raise BackendError(f"a GPU is required, but none is usable ({'; '.join(reasons) or missing_reason})")


def _has_gpu_kernel(device: torch.device, backend: str | None) -> bool:
    if not can_use_gpu(backend):
        return False
    try:
        return select_kernel("quantize", _PROBE_SCHEME, device, torch.bfloat16, backend=backend).backend != "reference"
    except BackendError:
        return False
