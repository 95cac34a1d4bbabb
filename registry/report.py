"""Reports device properties and kernel selection, with its reasons, as JSON-compatible data."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import product
from typing import Any

import torch

from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.dtypes import FLOAT_TYPES, get_dtype_name
from quantmill.backends.gpu import emulation
from quantmill.backends.kernel import Kernel, KernelRequest, Operation
from quantmill.backends.layout import Layout, get_layout
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.formats.presets import PRESETS
from quantmill.formats.scheme import Scheme
from quantmill.registry.devices import get_available_devices
from quantmill.registry.selection import REGISTRY, DisabledKernel

_OPERATIONS: tuple[Operation, ...] = ("quantize", "dequantize")


def capabilities(schemes: Iterable[Scheme | str] = PRESETS, shape: Sequence[int] = (4096, 4096)) -> dict[str, Any]:
    """Returns the devices, each scheme's kernel for a row-major tensor of `shape`, and why others were not selected."""
    devices = get_available_devices()
    schemes = [schemes] if isinstance(schemes, Scheme | str) else schemes
    choices = [
        _describe_selection(str(scheme), operation, get_problem(Scheme.parse(scheme), tuple(shape), dtype), device)
        for scheme, device, dtype, operation in product(schemes, devices, FLOAT_TYPES, _OPERATIONS)
    ]
    return {
        "version": version("quantmill"),
        "devices": [
            {"device": str(device), **_describe_properties(REGISTRY.get_device_properties(device))}
            for device in devices
        ],
        "backends": REGISTRY.backends,
        "emulation": emulation.is_enabled(),
        "shape": list(shape),
        "choices": choices,
        "dropped": [describe_disabled_kernel(disabled) for disabled in REGISTRY.disabled_kernels],
    }


def describe_disabled_kernel(disabled: DisabledKernel) -> dict[str, str]:
    request = _describe_request(str(disabled.request.scheme), disabled.request)
    return request | {"kernel": disabled.kernel.name, "reason": disabled.reason}


def _describe_properties(properties: DeviceProperties) -> dict[str, Any]:
    conversions = {backend: dict(results) for backend, results in properties.conversions.items()}
    return asdict(replace(properties, conversions=conversions))


def _describe_request(label: str, request: KernelRequest) -> dict[str, str]:
    return {
        "operation": request.operation,
        "scheme": label,
        "device": str(request.device),
        "dtype": get_dtype_name(request.dtype),
    }


def _describe_selection(
    label: str, operation: Operation, problem: QuantizationProblem, device: torch.device
) -> dict[str, Any]:
    layout = Layout(get_layout(problem, None, None))
    request = KernelRequest(operation, problem.scheme, device, problem.dtype, layout, problem.block_width_bucket)
    selected = REGISTRY.select_kernel_for_problem(operation, problem, device, layout, None)
    # A matmul kernel that shares its name with a quantization kernel is not listed a second time.
    names = {kernel.name for kernel in REGISTRY.get_kernels(operation)}
    other_kernels = [
        kernel
        for kernel in REGISTRY.kernels
        if kernel is not selected
        and (operation in kernel.operations or kernel.name not in names)
        and (emulation.is_enabled() or not kernel.emulated)
    ]
    return {
        **_describe_request(label, request),
        "kernel": selected.name,
        "for_strided": REGISTRY.select_kernel_for_problem(operation, problem, device, Layout.STRIDED, None).name,
        "others": [
            {"kernel": kernel.name, "reason": _explain_rejection(kernel, selected, request)} for kernel in other_kernels
        ],
    }


def _explain_rejection(kernel: Kernel, selected: Kernel, request: KernelRequest) -> str:
    default_reason = "emulation requires an explicit backend" if kernel.emulated else f"{selected.name} ranks higher"
    return REGISTRY.get_rejection_reason(kernel, request) or default_reason
