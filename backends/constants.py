"""Constants shared by the backends, and the value and scale types as run-time kernel arguments."""

import math
from functools import lru_cache
from typing import NamedTuple

from quantmill.formats.floats import F32_BIAS, F32_MANTISSA_BITS, F32_MIN_NORMAL
from quantmill.formats.scheme import Scheme

# GPU vector kernels need rows and blocks in multiples of this many elements, at addresses aligned to as many bytes.
VECTOR_WIDTH = 16
# GPU tiled kernels process matrix views in square tiles with this many rows and columns.
TILE_EDGE = 128
# GPU tiled kernels need the outer strides of `data` to be multiples of this many bytes.
DATA_ALIGNMENT = 8


class CodeFormat(NamedTuple):
    quant_min: float
    quant_max: float
    half_range: float
    word_bytes: int
    # For float codes: the float32 mantissa bits that encoding drops, and the smallest normal value as float32 bits.
    dropped_bits: int = 0
    smallest_normal: int = 0
    # Float codes are decoded as float16 with this many leading exponent bits zero, then multiplied by `bias_factor`.
    unused_exponent_bits: int = 0
    max_f16_bits: int = 0
    bias_factor: float = 0.0


class ScaleFormat(NamedTuple):
    size: int
    floor: float
    max_value: float
    # A normal scale's code is its float32 bits, minus `rebias`, shifted right by `dropped_bits`.
    dropped_bits: int
    rebias: int
    # Selects all bits except the sign bit.
    magnitude_mask: int
    # A subnormal scale equals its code times `spacing`. Zero for scale types that need no subnormal handling.
    smallest_normal: float
    spacing: float
    inverse_spacing: float
    # The float32 bits of code 0, which is zero in every type except ue8m0.
    code_zero: int


@lru_cache(maxsize=256)
def get_code_format(scheme: Scheme) -> CodeFormat:
    value_type, minifloat = scheme.value_type, scheme.value_type.minifloat
    integer_format = CodeFormat(
        value_type.quant_min, value_type.quant_max, value_type.half_range, scheme.word_bits // 8
    )
    if minifloat is None:
        return integer_format
    f16_exponent_bits, f16_mantissa_bits, f16_bias = 5, 10, 15
    return integer_format._replace(
        dropped_bits=F32_MANTISSA_BITS - minifloat.mantissa_bits,
        smallest_normal=_get_power_of_two_bits(2.0 ** (1 - minifloat.bias)),
        unused_exponent_bits=f16_exponent_bits - minifloat.exponent_bits,
        max_f16_bits=minifloat.max_finite_code << (f16_mantissa_bits - minifloat.mantissa_bits),
        bias_factor=2.0 ** (f16_bias - minifloat.bias),
    )


@lru_cache(maxsize=256)
def get_scale_format(scheme: Scheme) -> ScaleFormat:
    scale_type = scheme.scale_type
    return ScaleFormat(
        size=scale_type.bits // 8,
        floor=scheme.scale_floor,
        max_value=scale_type.max_value,
        dropped_bits=F32_MANTISSA_BITS - scale_type.mantissa_bits,
        rebias=_get_power_of_two_bits(scale_type.smallest_normal or F32_MIN_NORMAL)
        - _get_power_of_two_bits(F32_MIN_NORMAL),
        magnitude_mask=(1 << (scale_type.bits - scale_type.has_sign_bit)) - 1,
        smallest_normal=scale_type.smallest_normal or 0.0,
        spacing=scale_type.subnormal_spacing or 1.0,
        inverse_spacing=1 / (scale_type.subnormal_spacing or 1.0),
        code_zero=0 if scale_type.has_sign_bit else _get_power_of_two_bits(F32_MIN_NORMAL) // 2,
    )


def _get_power_of_two_bits(power: float) -> int:
    return (round(math.log2(power)) + F32_BIAS) << F32_MANTISSA_BITS
