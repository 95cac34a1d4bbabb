"""The table of storage types for block scales."""

from dataclasses import dataclass

from quantmill.formats.floats import F32_MANTISSA_BITS, FLOATS


@dataclass(frozen=True)
class ScaleType:
    """Scales are rounded up, so that rounding causes no clipping, and saturate at `max_value`."""

    name: str
    torch_dtype: str
    bits: int
    mantissa_bits: int
    max_value: float
    # None if the type has float32's exponent range, so that no scale is subnormal.
    smallest_normal: float | None = None
    has_sign_bit: bool = True

    @property
    def bit_pattern_step(self) -> int:
        """The difference between the float32 bit patterns of adjacent normal values."""
        return 1 << (F32_MANTISSA_BITS - self.mantissa_bits)

    @property
    def subnormal_spacing(self) -> float | None:
        """The difference between adjacent subnormal values."""
        return self.smallest_normal and self.smallest_normal / (1 << self.mantissa_bits)


SCALES = {
    scale_type.name: scale_type
    for scale_type in (
        ScaleType("f32", "float32", 32, 23, FLOATS["f32"].max_value),
        ScaleType("bf16", "bfloat16", 16, 7, FLOATS["bf16"].max_value),
        ScaleType("f16", "float16", 16, 10, FLOATS["f16"].max_value, smallest_normal=2.0**-14),
        ScaleType("ue4m3", "float8_e4m3fn", 8, 3, 448.0, smallest_normal=2.0**-6),
        ScaleType("ue8m0", "float8_e8m0fnu", 8, 0, 2.0**127, has_sign_bit=False),
    )
}
