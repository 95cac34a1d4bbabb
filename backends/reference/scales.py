"""Block reductions and scale arithmetic."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantmill.formats.floats import F32_MAX
from quantmill.formats.geometry import Shape
from quantmill.formats.scales import ScaleType

Floats = NDArray[np.float32]


def reduce_blocks(combine: np.ufunc, values: NDArray[Any], extents: Shape) -> NDArray[Any]:
    for axis, extent in enumerate(extents):
        if extent > 1:
            values = combine.reduceat(values, np.arange(0, values.shape[axis], extent), axis=axis)
    return values


def compute_block_amax(magnitudes: Floats, extents: Shape) -> Floats:
    return reduce_blocks(np.maximum, magnitudes, extents)


def expand_to_elements(per_block: Floats, extents: Shape, shape: Shape) -> Floats:
    for axis, (extent, size) in enumerate(zip(extents, shape, strict=True)):
        per_block = per_block.take(np.arange(size) // extent, axis=axis)
    return per_block


@np.errstate(all="ignore")
def round_up_scales(scales: Floats, scale_type: ScaleType) -> Floats:
    """Rounds each scale up to a value of `scale_type`, saturating at its `max_value`."""
    max_value, step = np.float32(scale_type.max_value), np.uint32(scale_type.bit_pattern_step)
    rounded = ((scales.view(np.uint32) + (step - 1)) & ~(step - 1)).view(np.float32)
    if scale_type.smallest_normal and scale_type.subnormal_spacing:
        spacing = np.float32(scale_type.subnormal_spacing)
        rounded = np.where(scales < scale_type.smallest_normal, np.ceil(scales / spacing) * spacing, rounded)
    return np.where(scales >= max_value, max_value, rounded)


def compute_effective_scales(stored: NDArray[Any], global_scale: float) -> Floats:
    return multiply_saturating(stored.astype(np.float32), np.float32(global_scale), F32_MAX)


def multiply_saturating(a: Floats, b: Floats | np.float32, max_value: float) -> Floats:
    """Returns `a * b` clamped to ±`max_value`. The result is non-finite if a factor is."""
    product, limit = a * b, np.float32(max_value)
    return np.where(np.isfinite(a) & np.isfinite(b), np.clip(product, -limit, limit), product)
