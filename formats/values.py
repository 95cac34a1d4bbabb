"""The table of value types, which define the meaning of a code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Minifloat:
    """A sign bit, an exponent and a mantissa, with subnormals. Ties go to the even code, and zero keeps its sign."""

    exponent_bits: int
    mantissa_bits: int
    # Codes with a larger magnitude encode NaN or infinity.
    max_finite_code: int
    ml_dtype: str

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1


@dataclass(frozen=True)
class ValueType:
    """Values are clamped to [quant_min, quant_max] before rounding. Integer codes are two's complement."""

    name: str
    bits: int
    quant_min: float
    quant_max: float
    minifloat: Minifloat | None = None

    @property
    def half_range(self) -> float:
        """The value that a block's amax is mapped to."""
        return (self.quant_max - self.quant_min) / 2


VALUES = {
    value_type.name: value_type
    for value_type in (
        ValueType("q8f", 8, -128.0, 127.0),
        ValueType("q8s", 8, -127.0, 127.0),
        ValueType("q4f", 4, -8.0, 7.0),
        ValueType("q4s", 4, -7.0, 7.0),
        ValueType("q2f", 2, -2.0, 1.0),
        ValueType("q2s", 2, -1.0, 1.0),
        ValueType("e4m3", 8, -448.0, 448.0, Minifloat(4, 3, 0x7E, "float8_e4m3fn")),
        ValueType("e5m2", 8, -57344.0, 57344.0, Minifloat(5, 2, 0x7B, "float8_e5m2")),
        ValueType("e2m1", 4, -6.0, 6.0, Minifloat(2, 1, 0x7, "float4_e2m1fn")),
    )
}
