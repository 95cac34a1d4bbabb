"""Arithmetic on floats, scales and codes. Buffers are passed as integers, which the interpreter handles exactly."""

import triton.language as tl

from quantmill.backends.triton.decorators import jit
from quantmill.formats import floats

F32_MAX = tl.constexpr(floats.F32_MAX)
F16_MAX = tl.constexpr(floats.FLOATS["f16"].max_value)
BF16_MAX = tl.constexpr(floats.FLOATS["bf16"].max_value)
# Adding this to a float32 rounds it to the nearest integer, ties to even, stored in the low mantissa bits.
ROUNDING_MAGIC = tl.constexpr(1.5 * 2**23)
MAGNITUDE_MASK = tl.constexpr(0x7FFFFFFF)
NAN_BITS = tl.constexpr(0x7FC00000)


@jit
def to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@jit
def to_float32(argument: tl.tensor) -> tl.tensor:
    """The interpreter passes float arguments as Python floats, and would otherwise compute in float64."""
    return tl.full((), argument, tl.float32)


@jit
def upcast_values(raw: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.dtype == "bf16":
        values = from_bits(raw.to(tl.int32) << 16)
    elif CONFIG.dtype == "f16":
        values = raw.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = from_bits(raw)
    return values


@jit
def saturate_values(values: tl.tensor, max_value: tl.constexpr) -> tl.tensor:
    """Clamps `values` to [-max_value, max_value] and propagates NaN."""
    capped = tl.minimum(values, to_float32(max_value), propagate_nan=tl.PropagateNan.ALL)
    return tl.maximum(capped, to_float32(-max_value), propagate_nan=tl.PropagateNan.ALL)


@jit
def round_to_dtype(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the bits of the nearest value of the dtype, ties to even."""
    if CONFIG.conversion == "bf16":
        raw = values.to(tl.bfloat16).to(tl.int16, bitcast=True)
    elif CONFIG.dtype == "bf16":
        # The GPU's NaN has all payload bits set, so the rounding addition would overflow it to zero.
        bits = tl.minimum(to_bits(values), NAN_BITS)
        raw = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
    elif CONFIG.dtype == "f16":
        raw = values.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        raw = to_bits(values)
    return raw


@jit
def downcast_values(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    DTYPE_MAX: tl.constexpr = BF16_MAX if CONFIG.dtype == "bf16" else F16_MAX if CONFIG.dtype == "f16" else F32_MAX
    return round_to_dtype(saturate_values(values, DTYPE_MAX), CONFIG)


@jit
def load_global_scale(global_scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return from_bits(tl.load(global_scale)) if CONFIG.two_level else to_float32(1.0)


@jit
def check_amax(amax: tl.tensor, amax_limit: tl.tensor, global_scale: tl.tensor, error_flag: tl.tensor) -> None:
    """Sets `error_flag` if `amax` (float32 bits) is NaN, infinite, or so large that the maximum scale may clip it."""
    limit = tl.minimum(to_float32(amax_limit) * global_scale, to_float32(F32_MAX))
    tl.store(error_flag + amax * 0, 1, mask=amax > to_bits(limit))


@jit
def compute_raw_scale(amax: tl.tensor, target: tl.tensor, global_scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the scale that maps a block's `amax` (float32 bits) to `target`."""
    raw_scale = tl.div_rn(from_bits(amax), target)
    if CONFIG.two_level:
        raw_scale = tl.div_rn(raw_scale, global_scale)
    return raw_scale


@jit
def choose_scale(
    source: tl.tensor,
    has_precomputed_scales: tl.tensor,
    global_scale: tl.tensor,
    code_format: tl.tuple,
    scale_format: tl.tuple,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`source` holds the float32 bits of each block's amax, or of its scale if `has_precomputed_scales` is set."""
    raw_scale = compute_raw_scale(source, to_float32(code_format.half_range), global_scale, CONFIG)
    if CONFIG.has_scale_input:
        raw_scale = tl.where(has_precomputed_scales != 0, from_bits(source), raw_scale)
    return round_scale(raw_scale, global_scale, scale_format)


@jit
def round_scale(raw_scale: tl.tensor, global_scale: tl.tensor, scale_format: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Clamps `raw_scale` and rounds it up to the scale type. Returns the effective scale and the stored code."""
    clamped = tl.minimum(tl.maximum(raw_scale, to_float32(scale_format.floor)), to_float32(scale_format.max_value))
    stored = (
        (to_bits(clamped) + ((1 << scale_format.dropped_bits) - 1))
        >> scale_format.dropped_bits
        << scale_format.dropped_bits
    )
    code = (stored - scale_format.rebias) >> scale_format.dropped_bits
    stored = from_bits(stored)
    if scale_format.floor < scale_format.smallest_normal:
        exact = clamped * to_float32(scale_format.inverse_spacing)
        steps = exact + ROUNDING_MAGIC - ROUNDING_MAGIC
        steps = tl.where(steps < exact, steps + 1.0, steps)
        subnormal = clamped < to_float32(scale_format.smallest_normal)
        code = tl.where(subnormal, to_bits(steps + ROUNDING_MAGIC) & 0xFFFF, code)
        stored = tl.where(subnormal, steps * to_float32(scale_format.spacing), stored)
    return tl.minimum(stored * global_scale, to_float32(F32_MAX)), code


@jit
def decode_scale(raw: tl.tensor, scale_format: tl.tuple) -> tl.tensor:
    """Decodes infinity as NaN, so that saturation cannot make it finite."""
    code = raw.to(tl.int32)
    magnitude = code & scale_format.magnitude_mask
    # Moves the bit fields to their float32 positions, which also handles subnormals. Multiplying corrects the bias.
    bits = tl.maximum(magnitude << scale_format.dropped_bits, scale_format.code_zero)
    scale = from_bits(bits) * from_bits(tl.full((), scale_format.rebias + 0x3F800000, tl.int32))
    scale = tl.where(scale > to_float32(scale_format.max_value), float("nan"), scale)
    return tl.where(code != magnitude, scale * -1.0, scale)


@jit
def decode_effective_scale(
    raw: tl.tensor, global_scale: tl.tensor, scale_format: tl.tuple, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns the stored scale times the global scale."""
    scale = decode_scale(raw, scale_format)
    if CONFIG.two_level:
        global_scale_value = load_global_scale(global_scale, CONFIG)
        scale = saturate_values(
            scale * tl.where(global_scale_value - global_scale_value == 0.0, global_scale_value, float("nan")), F32_MAX
        )
    return scale


@jit
def divide_by_scale(
    values: tl.tensor, scale: tl.tensor, code_format: tl.tuple, SIGNED: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns the clamped, correctly rounded quotient, with only one division per block.

    Scaling both operands by a power of two prevents the remainder from underflowing. Clamping before the division
    prevents overflow, and changes the quotient by far less than the spacing of the codes.
    """
    if CONFIG.power_of_two_scales:
        reciprocal = from_bits(tl.maximum(0x7F000000 - to_bits(scale), 0x00400000))
    else:
        prescale = tl.where(scale < 2.0**-64, 2.0**64, tl.where(scale > 2.0**64, 2.0**-64, 1.0))
        values, scale = values * prescale, scale * prescale
        reciprocal = tl.div_rn(to_float32(1.0), scale)
    # If the scale comes from the block's amax, float codes cannot overflow and need no clamping.
    if not CONFIG.float_codes or CONFIG.has_scale_input or CONFIG.kernel_name == "vector_search":
        values = tl.minimum(values, scale * to_float32(code_format.quant_max))
        if SIGNED:
            values = tl.maximum(values, scale * to_float32(code_format.quant_min))
    quotients = values * reciprocal
    # A power of two has an exact reciprocal. This operand order preserves negative zero.
    if not CONFIG.power_of_two_scales:
        quotients = tl.fma(tl.fma(quotients, scale, values * -1.0) * -1.0, reciprocal, quotients)
    return quotients


@jit
def encode_values(values: tl.tensor, scale: tl.tensor, code_format: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.float_codes and CONFIG.bits == 4:
        # The e2m1 code is a concave, piecewise linear function of the value: the minimum of its three segments.
        quotients = divide_by_scale(tl.abs(values), scale, code_format, False, CONFIG)
        first_segment, third_segment = (
            tl.fma(quotients, 2.0, ROUNDING_MAGIC),
            tl.fma(quotients, 0.5, ROUNDING_MAGIC + 4),
        )
        magnitude = tl.minimum(
            tl.minimum(to_bits(first_segment), to_bits(quotients + (ROUNDING_MAGIC + 2))), to_bits(third_segment)
        )
        code = (magnitude & 7) | ((to_bits(values) >> 28) & 8)
    elif CONFIG.float_codes:
        quotients = divide_by_scale(tl.abs(values), scale, code_format, False, CONFIG)
        binade = tl.maximum(to_bits(quotients) & 0x7F800000, code_format.smallest_normal)
        # Adding a power of two whose ULP equals the code spacing rounds to the step within the binade, ties to even.
        ulp_factor = from_bits(tl.full((), (127 + code_format.dropped_bits) << 23, tl.int32))
        steps = to_bits(tl.fma(from_bits(binade), ulp_factor, quotients))
        magnitude = (
            steps + (binade >> code_format.dropped_bits) - (code_format.smallest_normal >> code_format.dropped_bits)
        )
        code = (magnitude & ((1 << (CONFIG.bits - 1)) - 1)) | ((to_bits(values) >> 31) & (1 << (CONFIG.bits - 1)))
    else:
        code = to_bits(divide_by_scale(values, scale, code_format, True, CONFIG) + ROUNDING_MAGIC) & (
            (1 << CONFIG.bits) - 1
        )
    return code


@jit
def round_to_code_values(quotients: tl.tensor, code_format: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the value of the code that is nearest to each quotient. For float codes, none may be negative."""
    if CONFIG.float_codes:
        clamped = tl.minimum(quotients, to_float32(code_format.quant_max))
        magic = from_bits(
            tl.maximum(to_bits(clamped) & 0x7F800000, code_format.smallest_normal) + (code_format.dropped_bits << 23)
        )
    else:
        clamped = tl.maximum(
            tl.minimum(quotients, to_float32(code_format.quant_max)), to_float32(code_format.quant_min)
        )
        magic = to_float32(ROUNDING_MAGIC)
    return clamped + magic - magic


@jit
def round_quotients(quotients: tl.tensor, code_format: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """The same for quotients of either sign."""
    if CONFIG.float_codes:
        magnitudes = round_to_code_values(tl.abs(quotients), code_format, CONFIG)
        nearest = tl.where(quotients < 0.0, magnitudes * -1.0, magnitudes)
    else:
        nearest = round_to_code_values(quotients, code_format, CONFIG)
    return nearest


@jit
def group_columns(items: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Reshapes (rows, cols) to (rows, cols // COUNT, COUNT)."""
    return tl.reshape(items, (items.shape[0], items.shape[1] // COUNT, COUNT))


@jit
def pack_codes(groups: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Packs the codes along the last axis into one word."""
    return tl.sum(groups << (tl.arange(0, groups.shape[-1]) * BITS), axis=-1)


@jit
def encode_words(values: tl.tensor, scale: tl.tensor, code_format: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.conversion == "":
        words = pack_codes(
            group_columns(encode_values(values, scale, code_format, CONFIG), 32 // CONFIG.bits), CONFIG.bits
        )
    else:
        first, second = tl.split(group_columns(divide_by_scale(values, scale, code_format, True, CONFIG), 2))
        # Uses inline PTX, because Triton's casts round twice or break ties incorrectly on some devices.
        if CONFIG.conversion == "e4m3":
            PTX: tl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
        elif CONFIG.conversion == "e5m2":
            PTX: tl.constexpr = "cvt.rn.satfinite.e5m2x2.f32 $0, $2, $1;"  # type: ignore[no-redef]
        else:
            PTX: tl.constexpr = "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $2, $1; cvt.u16.u8 $0, pair; }"  # type: ignore[no-redef]
        pairs = tl.inline_asm_elementwise(PTX, "=h,f,f", [first, second], tl.uint16, is_pure=True, pack=1)
        words = pack_codes(group_columns(pairs.to(tl.int32), 16 // CONFIG.bits), 2 * CONFIG.bits)
    return words


@jit
def decode_codes(words: tl.tensor, code_index: tl.tensor, code_format: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the value of the code at `code_index` in each word. Decodes infinity as NaN."""
    left_aligned = words << (32 - CONFIG.bits - code_index * CONFIG.bits)
    if CONFIG.float_codes:
        # Moves the bit fields to their float32 positions. GPUs process the resulting subnormals at full speed.
        field_mask = (((1 << (CONFIG.bits - 1)) - 1) << code_format.dropped_bits) | (-MAGNITUDE_MASK - 1)
        values = from_bits((left_aligned >> (code_format.unused_exponent_bits + 3)) & field_mask) * (
            to_float32(code_format.bias_factor) * 2.0**112
        )
        if CONFIG.bits == 8:
            values = tl.where(tl.abs(values) > to_float32(code_format.quant_max), float("nan"), values)
    else:
        values = (left_aligned >> (32 - CONFIG.bits)).to(tl.float32)
    return values
