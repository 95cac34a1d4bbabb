"""Scale arithmetic that runs between kernel launches, in float32 on the host."""

import math

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from quantmill.backends.constants import get_scale_format
from quantmill.backends.dtypes import from_numpy, to_numpy
from quantmill.formats.errors import TensorError
from quantmill.formats.floats import F32_MAX, F32_MIN_NORMAL
from quantmill.formats.scheme import Scheme
from quantmill.formats.search import SCALE_HEADROOM

# A scale within this factor of the maximum clips by less than any code's rounding error.
_CLIPPING_TOLERANCE = 1.001


def compute_global_scale(amax: float, scheme: Scheme, method: str = "absmax") -> float:
    """Returns the global scale of a two-level tensor with the given `amax`."""
    half_range, max_scale = get_global_scale_divisors(scheme, method)
    with np.errstate(under="ignore"):
        return max(float(np.float32(amax) / np.float32(half_range) / np.float32(max_scale)), F32_MIN_NORMAL)


def get_global_scale_divisors(scheme: Scheme, method: str) -> tuple[float, float]:
    return scheme.value_type.half_range, scheme.scale_type.max_value * (1 if method == "absmax" else SCALE_HEADROOM)


def get_amax_limit(scheme: Scheme) -> float:
    """An amax up to this limit times the global scale passes `check_clipping`, however that product is rounded."""
    return min(scheme.value_type.half_range * scheme.scale_type.max_value * (1 + _CLIPPING_TOLERANCE) / 2, F32_MAX)


def compute_raw_scales(block_amax: Tensor, scheme: Scheme, global_scale: float) -> Tensor:
    """Returns block scales before flooring and rounding. Uses NumPy, because torch's GPU division is approximate."""
    with np.errstate(all="ignore"):
        raw_scales = to_numpy(block_amax) / np.float32(scheme.value_type.half_range) / np.float32(global_scale)
    return from_numpy(raw_scales).to(block_amax.device)


def round_scales_up(raw_scales: NDArray[np.float32], scheme: Scheme, floor: float | None = None) -> NDArray[np.float32]:
    """Returns `raw_scales` rounded up to the scale type, as float32. `floor` defaults to the scheme's floor."""
    scale_format = get_scale_format(scheme)
    floor = scale_format.floor if floor is None else floor
    scales = np.clip(raw_scales, np.float32(floor), np.float32(scale_format.max_value))
    # Dividing by the spacing of adjacent values, a power of two, is exact in float64.
    exponents = np.maximum(np.frexp(scales)[1] - 1, round(math.log2(scale_format.smallest_normal or F32_MIN_NORMAL)))
    steps = np.ldexp(1.0, exponents - scheme.scale_type.mantissa_bits)
    stored: NDArray[np.float32] = (np.ceil(scales / steps) * steps).astype(np.float32)
    return stored


def check_clipping(amax: float, scheme: Scheme, global_scale: float) -> None:
    """Raises if the block that contains the tensor's `amax`, which needs the largest scale, would clip."""
    required_scale = amax / scheme.value_type.half_range / global_scale
    if required_scale <= scheme.scale_type.max_value * _CLIPPING_TOLERANCE:
        return
    if scheme.two_level:
        hint = "pass a larger global_scale, or omit it"
    elif scheme.scale_type.smallest_normal and scheme.block:
        hint = "add two_level=true, or use scale=f32"
    else:
        hint = "use scale=f32"
    raise TensorError(
        f"a value of {amax:.6g} needs a scale of {required_scale:.6g}, but the maximum {scheme.scale} scale is "
        f"{scheme.scale_type.max_value:.6g}, so its block would clip; {hint}"
    )
