"""Launch planning that is common to all kernel families."""

import math
from typing import Any, Literal

import torch

from quantmill.backends.constants import get_code_format, get_scale_format
from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.backends.gpu.launch import KernelConfig, Launch
from quantmill.backends.problem import QuantizationProblem
from quantmill.backends.scaling import get_amax_limit, get_global_scale_divisors
from quantmill.formats.geometry import Shape
from quantmill.formats.scheme import Scheme

# The margin below 2**31 covers the offsets that masked lanes compute past the end of the last tile.
MAX_INT32_OFFSET = 2**31 - 2**16
# The content of a quantize kernel's `scale_input` buffer: unused, each block's amax, or precomputed scales.
ScaleSource = Literal["", "amax", "scales"]
BUFFER_NAMES = {
    "amax": ("tensor", "block_amax"),
    "quantize": ("tensor", "data", "scales", "global_scale", "scale_input", "error_flag"),
    "search": ("tensor", "data", "scales", "global_scale", "importance", "error_flag"),
    "errors": ("tensor", "reciprocals", "importance", "error_sums"),
    "dequantize": ("tensor", "data", "scales", "global_scale"),
    "repack": ("source_data", "data"),
}


def needs_int64_indices(*sizes: int) -> bool:
    return max(sizes) > MAX_INT32_OFFSET


def get_storage_length(shape: Shape, strides: Shape) -> int:
    """Returns the number of storage elements from a view's first element to its last, inclusive."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def build_kernel_config(
    family: str, operation: str, problem: QuantizationProblem, use_int64_indices: bool
) -> KernelConfig:
    name, dtype, value = f"{family}_{operation}", FLOAT_TYPES[problem.dtype].name, problem.scheme.value_type
    if operation == "amax":
        return KernelConfig(name, use_int64_indices, dtype)
    if operation == "repack":
        return KernelConfig(name, use_int64_indices, bits=value.bits)
    scheme, float_codes = problem.scheme, value.minifloat is not None
    return KernelConfig(
        name, use_int64_indices, dtype, value.bits, float_codes, scheme.two_level, not scheme.scale_type.mantissa_bits
    )


def get_format_constants(operation: str, scheme: Scheme, scale_source: ScaleSource = "") -> dict[str, Any]:
    if operation in ("amax", "repack"):
        return {}
    constants: dict[str, Any] = {"code_format": get_code_format(scheme), "scale_format": get_scale_format(scheme)}
    if operation in ("quantize", "search"):
        # Precomputed scales are allowed to clip values.
        constants["amax_limit"] = math.inf if scale_source == "scales" else get_amax_limit(scheme)
    if operation == "quantize":
        constants["has_precomputed_scales"] = int(scale_source == "scales")
    return constants


def get_conversion(operation: str, value: str, dtype: torch.dtype) -> str:
    """Returns the type that `operation` rounds float32 to, or "" if no GPU has a conversion instruction for it."""
    if operation in ("quantize", "search") and value in ("e4m3", "e5m2", "e2m1"):
        return value
    return "bf16" if operation == "dequantize" and dtype == torch.bfloat16 else ""


def plan_global_scale(scheme: Scheme, method: str, amax_count: int) -> Launch:
    """Plans one thread block that reduces `amax_count` partial amax values to the tensor's global scale."""
    half_range, max_scale = get_global_scale_divisors(scheme, method)
    constants = {"amax_count": amax_count, "half_range": half_range, "max_scale": max_scale}
    config = KernelConfig("reduce_global_scale", use_int64_indices=False, thread_count=512)
    return Launch(config, 1, ("block_amax", "global_scale"), constants)
