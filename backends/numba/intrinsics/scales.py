"""Computes, encodes and decodes block scales."""

from quantmill.backends.constants import CodeFormat, ScaleFormat
from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.control_flow import Variable, emit_if, emit_vector_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import load_value, store_value
from quantmill.backends.numba.codegen.vectors import (
    F32,
    I32,
    U8,
    U16,
    U32,
    Value,
    clamp_max,
    clamp_min,
    make_constant,
    select_where,
    to_value,
)
from quantmill.backends.numba.intrinsics.floats import upcast_elements
from quantmill.formats.floats import F32_MAX

_F32_NAN = 0x7FC00000


@define_intrinsic(returns=float)
def compute_scales(
    config: KernelConfig,
    code_format: CodeFormat,
    scale_format: ScaleFormat,
    block_count: Value,
    block_amax: Value,
    precomputed_scales: Value,
    global_scale: Value,
    scales: Value,
    effective_scales: Value,
) -> Value:
    """Fills `scales` and `effective_scales`, and returns the tile's amax.

    The scales come from `precomputed_scales`, or from `block_amax` if that address is null.
    """
    tile_amax = Variable(make_constant([0] * LANES, config.element_type))
    for block, count in emit_vector_loop(0, block_count, LANES):
        amax = load_value(block_amax + block * config.element_type.size, config.element_type, LANES)
        tile_amax.value = clamp_min(tile_amax.value, amax)
        raw_scale = Variable(upcast_elements(config, amax) / code_format.half_range / global_scale)
        with emit_if(precomputed_scales > 0):
            raw_scale.value = load_value(precomputed_scales + block * F32.size, F32, LANES, count)
        stored, code = round_up_scales(scale_format, raw_scale.value)
        for dtype in (U8, U16, U32):
            with emit_if(to_value(scale_format.size).is_equal(dtype.size)):
                store_value(scales + block * dtype.size, code.to(dtype), count)
        store_value(effective_scales + block * F32.size, clamp_max(stored * global_scale, F32_MAX))
    return upcast_elements(config, tile_amax.value.reduce_max())


@define_intrinsic()
def decode_scales(
    _: KernelConfig,
    scale_format: ScaleFormat,
    block_count: Value,
    scales: Value,
    global_scale: Value,
    effective_scales: Value,
) -> None:
    """Fills `effective_scales`. Infinity decodes to NaN, so that saturation keeps it non-finite."""
    for block, count in emit_vector_loop(0, block_count, LANES):
        code = Variable(make_constant([0] * LANES, U32))
        for dtype in (U8, U16, U32):
            with emit_if(to_value(scale_format.size).is_equal(dtype.size)):
                code.value = load_value(scales + block * dtype.size, dtype, LANES, count).to(U32)
        negative, magnitude = code.value > scale_format.magnitude_mask, code.value & scale_format.magnitude_mask
        bits = (magnitude << scale_format.dropped_bits) + scale_format.rebias
        stored = clamp_min(bits, scale_format.code_zero).view(F32)
        stored = select_where(stored < scale_format.smallest_normal, magnitude.to(F32) * scale_format.spacing, stored)
        product = select_where(negative, stored * -1.0, stored) * global_scale
        product = clamp_min(clamp_max(product, F32_MAX), -F32_MAX)
        is_scale_finite = bits <= to_value(scale_format.max_value, F32).view(U32)
        finite = is_scale_finite & (global_scale - global_scale).is_equal(0.0).splat_lanes(LANES)
        store_value(effective_scales + block * F32.size, select_where(finite, product.view(U32), _F32_NAN))


def round_up_scales(scale_format: ScaleFormat, raw_scale: Value) -> tuple[Value, Value]:
    """Clamps `raw_scale` and rounds it up to the scale type. Returns the float32 values and their codes."""
    scales = clamp_max(clamp_min(raw_scale, scale_format.floor), scale_format.max_value)
    dropped_mask = (to_value(1) << scale_format.dropped_bits) - 1
    bits = scales.view(U32) + dropped_mask >> scale_format.dropped_bits << scale_format.dropped_bits
    steps = (scales * scale_format.inverse_spacing).round_lanes("ceil")
    subnormal = scales < scale_format.smallest_normal
    stored = select_where(subnormal, steps * scale_format.spacing, bits.view(F32))
    return stored, select_where(
        subnormal, steps.to(I32).view(U32), bits - scale_format.rebias >> scale_format.dropped_bits
    )
