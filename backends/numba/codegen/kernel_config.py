"""The compile-time parameters of a kernel. All other properties of a scheme are run-time arguments."""

from dataclasses import dataclass

from quantmill.backends.numba.codegen.vectors import ScalarType
from quantmill.formats.floats import FLOATS, FloatType

# Elements per vector: one cache line of 16-bit floats, and a multiple of the codes per word for every code width.
LANES = 32


@dataclass(frozen=True)
class KernelConfig:
    float_name: str = "f32"
    # The block width if it divides LANES, so that each vector contains complete blocks. Otherwise 0.
    small_block_cols: int = 0
    # For other widths, whether block boundaries fall inside vectors, which requires one scale per column.
    unaligned_blocks: bool = False
    code_bits: int = 0
    float_codes: bool = False
    # Whether each code is stored in its own byte, to be packed by a separate kernel.
    byte_per_code: bool = False
    # The element size for a copy, or the word size for packing across rows.
    item_bytes: int = 0
    # Whether the search weights each column by its importance.
    weighted: bool = False
    # Whether rounding with feedback reads a scale for each element, instead of searching one for each block.
    precomputed_scales: bool = False
    # For GEMV: the vector register size, and the tokens and weight rows per iteration.
    vector_bytes: int = 0
    tokens_per_group: int = 0
    rows_per_group: int = 0

    @property
    def float_type(self) -> FloatType:
        return FLOATS[self.float_name]

    @property
    def element_type(self) -> ScalarType:
        """The unsigned type of an element's raw bits, which order like magnitudes, with infinity and NaN highest."""
        return ScalarType("u", self.float_type.bits)

    @property
    def stored_bits(self) -> int:
        return 8 if self.byte_per_code else self.code_bits

    def __str__(self) -> str:
        codes = f"_{'float' if self.float_codes else 'int'}{self.code_bits}" if self.code_bits else ""
        blocks = (
            f"small{self.small_block_cols}"
            if self.small_block_cols
            else "unaligned"
            if self.unaligned_blocks
            else "large"
        )
        return f"{self.float_name}{codes}_{blocks}"
