"""The float types that tensors are quantized from and dequantized to."""

from dataclasses import dataclass

F32_MANTISSA_BITS = 23
F32_BIAS = 127
F32_MAX = (2 - 2.0**-23) * 2.0**127
# Also the lower bound of every scale, so that an all-zero block does not divide 0 by 0.
F32_MIN_NORMAL = 2.0**-126


@dataclass(frozen=True)
class FloatType:
    name: str
    torch_dtype: str
    bits: int
    max_value: float


FLOATS = {
    float_type.name: float_type
    for float_type in (
        FloatType("f32", "float32", 32, F32_MAX),
        FloatType("f16", "float16", 16, 65504.0),
        FloatType("bf16", "bfloat16", 16, (2 - 2.0**-7) * 2.0**127),
    )
}
