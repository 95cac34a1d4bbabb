"""Copies a matrix with arbitrary source and target strides."""

from typing import NamedTuple

from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.control_flow import emit_if, emit_if_else, emit_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import CACHE_LINE, copy_bytes, load_value, prefetch_range, store_value
from quantmill.backends.numba.codegen.vectors import ScalarType, Value, clamp_max, to_value


class CopyLayout(NamedTuple):
    """Strides are in bytes. Columns are the target's fastest axis."""

    rows: int
    cols: int
    source_row_stride: int
    source_col_stride: int
    target_row_stride: int
    target_col_stride: int


@define_intrinsic()
def copy_matrix(config: KernelConfig, layout: CopyLayout, source: Value, target: Value) -> None:
    dtype = ScalarType("u", 8 * config.item_bytes)
    tile_size = min(LANES, CACHE_LINE // dtype.size)
    rows, cols, source_row_stride, source_col_stride, _, target_col_stride = map(to_value, layout)
    has_contiguous_rows = target_col_stride.is_equal(dtype.size) & source_col_stride.is_equal(dtype.size)
    is_transposed = (
        target_col_stride.is_equal(dtype.size)
        & source_row_stride.is_equal(dtype.size)
        & (rows > tile_size - 1)
        & (cols > tile_size - 1)
    )
    for is_vectorized in emit_if_else(has_contiguous_rows | is_transposed):
        if is_vectorized:
            with emit_if(has_contiguous_rows):
                _copy_rows(layout, dtype, source, target)
            with emit_if(has_contiguous_rows.is_equal(0)):
                _copy_transposed(layout, dtype, tile_size, source, target)
        else:
            for row in emit_loop(0, rows):
                for col in emit_loop(0, cols):
                    element = load_value(source + row * source_row_stride + col * source_col_stride, dtype)
                    store_value(target + row * layout.target_row_stride + col * target_col_stride, element)


def _copy_rows(layout: CopyLayout, dtype: ScalarType, source: Value, target: Value) -> None:
    for row in emit_loop(0, layout.rows):
        target_row, source_row = target + row * layout.target_row_stride, source + row * layout.source_row_stride
        copy_bytes(target_row, source_row, to_value(layout.cols) * dtype.size)


def _copy_transposed(layout: CopyLayout, dtype: ScalarType, tile_size: int, source: Value, target: Value) -> None:
    """Transposes square tiles in registers. The last tile on each axis overlaps the previous one."""
    for tile_col in emit_loop(0, layout.cols, tile_size):
        col = clamp_max(tile_col, to_value(layout.cols) - tile_size)
        for tile_row in emit_loop(0, layout.rows, tile_size):
            row = clamp_max(tile_row, to_value(layout.rows) - tile_size)
            starts = [
                source + (col + index) * layout.source_col_stride + row * dtype.size for index in range(tile_size)
            ]
            for index, start in enumerate(starts):
                # The hardware prefetcher cannot track this many streams.
                prefetch_range(start + 4 * CACHE_LINE, CACHE_LINE)
                prefetch_range(
                    target + (row + tile_size + index) * layout.target_row_stride + col * dtype.size, CACHE_LINE
                )
            vectors = _transpose_vectors([load_value(start, dtype, tile_size) for start in starts])
            for index, vector in enumerate(vectors):
                store_value(target + (row + index) * layout.target_row_stride + col * dtype.size, vector)


def _transpose_vectors(vectors: list[Value]) -> list[Value]:
    """Transposes a square matrix by swapping off-diagonal sub-blocks of decreasing size."""
    tile_size = len(vectors)
    for shift in reversed(range(tile_size.bit_length() - 1)):
        half = 1 << shift
        upper = [lane + tile_size - half if lane & half else lane for lane in range(tile_size)]
        for index in (index for index in range(tile_size) if not index & half):
            first, second = vectors[index], vectors[index + half]
            vectors[index] = first.shuffle_lanes(upper, second)
            vectors[index + half] = first.shuffle_lanes((lane + half for lane in upper), second)
    return vectors
