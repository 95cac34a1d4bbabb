"""Encodes, packs and decodes vectors of codes."""

from quantmill.backends.constants import CodeFormat
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import load_value, store_value
from quantmill.backends.numba.codegen.vectors import (
    F16,
    F32,
    I8,
    I16,
    I32,
    U8,
    U16,
    U32,
    ScalarType,
    Value,
    clamp_max,
    clamp_min,
    make_constant,
    select_where,
    to_value,
)
from quantmill.formats.floats import F32_MANTISSA_BITS

# Adding this to a float32 leaves the nearest integer (ties to even) in the low mantissa bits.
_ROUNDING_CONSTANT = 1.5 * 2**F32_MANTISSA_BITS
_F32_EXPONENT_MASK = 0x7F800000
_F16_NAN = 0x7E00


def store_codes(
    config: KernelConfig, code_format: CodeFormat, address: Value, quotients: Value, count: Value | None
) -> None:
    """Encodes and stores `quotients`. With `count`, stores full words; the lanes from `count` on are zero padding."""
    codes = (
        _encode_float(config, code_format, quotients) if config.float_codes else _encode_integer(code_format, quotients)
    )
    store_value(
        address, pack_codes(config, codes), None if count is None else _count_word_bytes(config, code_format, count)
    )


def load_codes(config: KernelConfig, code_format: CodeFormat, address: Value, count: Value | None) -> Value:
    """Loads codes and returns their float32 values. Infinity decodes to NaN, so that saturation keeps it non-finite."""
    size = None if count is None else _count_word_bytes(config, code_format, count)
    packed = load_value(address, U8, LANES * config.stored_bits // 8, size)
    if config.float_codes:
        return _decode_float(code_format, left_align_codes(config, packed, I16), config.code_bits)
    if config.code_bits == 8:
        return packed.view(I8).to(I32).to(F32)
    return (left_align_codes(config, packed, I32) >> 32 - config.code_bits).to(F32)


def pack_codes(config: KernelConfig, codes: Value) -> Value:
    """Packs one code per byte into dense bytes, discarding the unused high bits of each input byte."""
    bits = config.stored_bits
    while bits < 8:
        pairs, mask = codes.view(U16), (1 << bits) - 1
        codes = (pairs & mask | pairs >> (8 - bits) & mask << bits).to(U8)
        bits *= 2
    return codes


def round_quotients(config: KernelConfig, code_format: CodeFormat, quotients: Value) -> Value:
    """Returns the value of the code that is nearest to each quotient."""
    if config.float_codes:
        bits = quotients.view(U32)
        return (_round_magnitudes(code_format, bits & 0x7FFFFFFF).view(U32) | bits & 0x80000000).view(F32)
    return clamp_min(clamp_max(quotients, code_format.quant_max), code_format.quant_min).round_lanes("rint")


def compute_rounding_error(config: KernelConfig, code_format: CodeFormat, quotients: Value) -> Value:
    """Returns the difference between each quotient and the nearest code's value. The sign is unspecified."""
    if config.float_codes:
        magnitude = quotients.view(U32) & 0x7FFFFFFF
        return magnitude.view(F32) - _round_magnitudes(code_format, magnitude)
    return quotients - round_quotients(config, code_format, quotients)


def _round_magnitudes(code_format: CodeFormat, magnitude: Value) -> Value:
    """Returns the value of the float code that is nearest to `magnitude`, which holds float32 bits."""
    clamped = clamp_max(magnitude, to_value(code_format.quant_max, F32).view(U32))
    rounding_constant = (
        clamp_min(clamped & _F32_EXPONENT_MASK, code_format.smallest_normal)
        + (code_format.dropped_bits << F32_MANTISSA_BITS)
    ).view(F32)
    rounded: Value = clamped.view(F32) + rounding_constant - rounding_constant
    return rounded


def _encode_integer(code_format: CodeFormat, quotients: Value) -> Value:
    rounded: Value = clamp_min(clamp_max(quotients, code_format.quant_max), code_format.quant_min) + _ROUNDING_CONSTANT
    return rounded.view(U32).to(U8)


def _encode_float(config: KernelConfig, code_format: CodeFormat, quotients: Value) -> Value:
    bits = quotients.view(U32)
    magnitude = clamp_max(bits & 0x7FFFFFFF, to_value(code_format.quant_max, F32).view(U32))
    binade = clamp_min(magnitude & _F32_EXPONENT_MASK, code_format.smallest_normal)
    # A power of two whose ULP is the code's ULP, so adding it rounds the mantissa to nearest even.
    rounding_constant = binade + (code_format.dropped_bits << F32_MANTISSA_BITS)
    steps = (magnitude.view(F32) + rounding_constant.view(F32)).view(U32)
    sign = bits >> 32 - config.code_bits & 1 << (config.code_bits - 1)
    code: Value = steps + (binade - code_format.smallest_normal >> code_format.dropped_bits) | sign
    return code.to(U8)


def convert_codes_to_f16(code_format: CodeFormat, codes: Value, bits: int) -> Value:
    """Converts codes left-aligned in 16-bit lanes. The caller corrects the bias; float16 subnormals are not slow."""
    field_mask = make_constant((1 << 15) - (1 << (16 - bits)), U16) >> code_format.unused_exponent_bits | 0x8000
    as_f16: Value = codes >> code_format.unused_exponent_bits & field_mask
    return as_f16.view(F16)


def _decode_float(code_format: CodeFormat, codes: Value, bits: int) -> Value:
    values = convert_codes_to_f16(code_format, codes, bits).view(I16)
    if bits == 8:
        values = select_where(values & 0x7FFF > code_format.max_f16_bits, _F16_NAN, values)
    return values.view(F16).to(F32) * code_format.bias_factor


def left_align_codes(config: KernelConfig, packed: Value, dtype: ScalarType) -> Value:
    """Unpacks each code into the high bits of its own lane. The low bits are unspecified."""
    if config.stored_bits == 8:
        return packed.to(dtype) << dtype.bits - config.code_bits
    codes_per_lane = dtype.bits // config.code_bits
    shifts = [dtype.bits - config.code_bits * (lane % codes_per_lane + 1) for lane in range(LANES)]
    return packed.view(dtype).repeat_lanes(codes_per_lane) << make_constant(shifts, dtype)


def _count_word_bytes(config: KernelConfig, code_format: CodeFormat, count: Value) -> Value:
    """Returns the size of `count` codes in bytes, rounded up to a multiple of the word size."""
    return (count * config.stored_bits + 7 >> 3) + (code_format.word_bytes - 1) & code_format.word_bytes * -1
