"""The canonical problem: a scheme, a shape and a dtype, with the cached values that kernels derive from them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch

from quantmill.backends.constants import VECTOR_WIDTH
from quantmill.backends.dtypes import get_torch_dtype
from quantmill.backends.layout import (
    MAX_ROW_ELEMENTS,
    MAX_TILE_ELEMENTS,
    MIN_HALF_MATMUL_ROWS,
    Layout,
    round_up_to_power_of_two,
)
from quantmill.formats.geometry import Geometry, Shape, compute_geometry, get_declared_extents
from quantmill.formats.scheme import Scheme


@dataclass(frozen=True)
class BatchedMatrixLayout:
    """A row-major tensor that is packed along its last axis, as a batch of matrices tiled by blocks."""

    # The leading axes and their block extents. If an extent is greater than 1, several matrices share their scales.
    batch_shape: Shape
    batch_extents: Shape
    rows: int
    cols: int
    block_rows: int
    block_cols: int
    data_row_bytes: int

    def flatten_rows(self, codes_per_word: int) -> "BatchedMatrixLayout":
        """Reshapes each matrix to one row if its rows have no padding and each block is contiguous."""
        has_contiguous_blocks = self.block_rows == 1 or self.block_cols == self.cols
        if self.cols % codes_per_word or self.cols % self.block_cols or not has_contiguous_blocks:
            return self
        cols, block_cols = self.rows * self.cols, self.block_rows * self.block_cols
        row_bytes = self.rows * self.data_row_bytes
        return replace(self, rows=1, cols=cols, block_rows=1, block_cols=block_cols, data_row_bytes=row_bytes)


# Hashed by identity: `get_problem` returns one cached instance for each key, and backends key their launchers by it.
@dataclass(frozen=True, eq=False)
class QuantizationProblem:
    scheme: Scheme
    shape: Shape
    # The dtype of the unquantized tensor, which is the input of quantize or the output of dequantize.
    dtype: torch.dtype
    geometry: Geometry
    data_dtype: torch.dtype
    scales_dtype: torch.dtype

    @cached_property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def torch_size(self) -> torch.Size:
        return torch.Size(self.shape)

    @cached_property
    def row_bits(self) -> int:
        return self.shape[-1] * self.scheme.value_type.bits

    @cached_property
    def buffer_specs(self) -> tuple[tuple[str, Shape, torch.dtype], ...]:
        """The name, shape and dtype of each field of QuantizedBuffers that the scheme uses."""
        specs = (
            ("data", self.geometry.data_shape, self.data_dtype),
            ("scales", self.geometry.scales_shape, self.scales_dtype),
        )
        return (*specs, ("global_scale", (), torch.float32)) if self.scheme.two_level else specs

    @cached_property
    def per_tensor_problem(self) -> "QuantizationProblem":
        """The same shape as a single block, for computing the tensor's amax."""
        return get_problem(Scheme("q8s", store="native"), self.shape, self.dtype)

    @cached_property
    def layout(self) -> int:
        """The Layout flags that depend only on the scheme and the shape."""
        if self.scheme.packed_dim or not self.element_count:
            return int(Layout.OUTER_PACKED if self.scheme.packed_dim else Layout.RAGGED)
        matrix = self.matrix_layout
        tile_size = round_up_to_power_of_two(matrix.block_rows) * round_up_to_power_of_two(matrix.block_cols)
        has_large_tiles = matrix.block_rows > 1 and matrix.block_cols < matrix.cols and tile_size > MAX_TILE_ELEMENTS
        flags = Layout.RAGGED if matrix.cols % VECTOR_WIDTH or matrix.block_cols % VECTOR_WIDTH else 0
        return int(flags | (Layout.MULTI_TILE_BLOCKS if has_large_tiles or math.prod(matrix.batch_shape) > 1 else 0))

    @cached_property
    def matmul_flags(self) -> int:
        """The Layout flags that describe the problem as the weight of a matmul."""
        block_cols = self.geometry.extents[-1]
        is_gemv_block = block_cols == self.shape[-1] or (block_cols >= VECTOR_WIDTH and block_cols.bit_count() == 1)
        flags = (0 if self.row_bits % 128 else Layout.VECTOR_ROWS) | (Layout.GEMV_BLOCKS if is_gemv_block else 0)
        return int(flags | (Layout.MANY_ROWS if self.shape[0] >= MIN_HALF_MATMUL_ROWS else 0))

    @cached_property
    def block_width_bucket(self) -> int:
        """The block width rounded up to a bounded power of two if the shape determines it, otherwise 0."""
        block = self.scheme.block
        if block and 0 < block[-1] <= min(self.shape[-1], MAX_TILE_ELEMENTS):
            return 0
        width = max(VECTOR_WIDTH, self.shape[-1] if block else self.element_count)
        return round_up_to_power_of_two(min(width, 2 * MAX_ROW_ELEMENTS))

    @cached_property
    def repack_problem(self) -> "QuantizationProblem":
        """The same codes packed along the last axis, with one block for each word of the current packing."""
        block = (self.scheme.codes_per_word,) + (1,) * self.scheme.packed_dim
        return get_problem(replace(self.scheme, block=block, packed_dim=0), self.shape, self.dtype)

    def replace_block(self, block: Shape) -> "QuantizationProblem":
        return get_problem(replace(self.scheme, block=block), self.shape, self.dtype)

    def permute_axes(self, order: Shape) -> "QuantizationProblem":
        """Permutes the shape, the block extents and the packed axis by `order`."""
        extents = get_declared_extents(self.scheme, len(order))
        block = self.scheme.block and tuple(extents[axis] for axis in order)
        scheme = replace(self.scheme, block=block, packed_dim=order[::-1].index(self.geometry.packed_axis))
        return get_problem(scheme, tuple(self.shape[axis] for axis in order), self.dtype)

    @cached_property
    def unpacked_problem(self) -> "QuantizationProblem":
        """The same blocks with unpacked 8-bit codes. A block's amax does not depend on the value type."""
        return get_problem(Scheme("q8s", self.scheme.block, store="native"), self.shape, self.dtype)

    @cached_property
    def matrix_layout(self) -> BatchedMatrixLayout:
        """Defined for a non-empty problem that is packed along its last axis."""
        *batch_shape, rows, cols = (1, *self.shape)
        *batch_extents, block_rows, block_cols = (1, *self.geometry.extents)
        # A leading axis is merged into the rows if the blocks still divide the merged rows evenly.
        while batch_shape and rows % block_rows == 0 and (batch_extents[-1] == 1 or block_rows == rows):
            rows *= batch_shape.pop()
            block_rows *= batch_extents.pop()
        row_bytes = self.geometry.data_shape[-1] * self.data_dtype.itemsize
        return BatchedMatrixLayout(
            tuple(batch_shape), tuple(batch_extents), rows, cols, block_rows, block_cols, row_bytes
        )


@lru_cache(maxsize=4096)
def get_problem(scheme: Scheme, shape: Shape, dtype: torch.dtype) -> QuantizationProblem:
    shape = tuple(shape)
    data_dtype, scales_dtype = get_torch_dtype(scheme.word_dtype), get_torch_dtype(scheme.scale_type.torch_dtype)
    return QuantizationProblem(scheme, shape, dtype, compute_geometry(scheme, shape), data_dtype, scales_dtype)
