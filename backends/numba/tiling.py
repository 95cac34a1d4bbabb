"""Splits a problem into cache-sized tiles. Each tile is a range of rows and columns within one block row."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.backends.numba.codegen.compilation import define_inline_function
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.problem import BatchedMatrixLayout, QuantizationProblem
from quantmill.formats.geometry import ceil_div

# Capacity of the kernels' stack buffers, which hold one scale per block, or per column if blocks are unaligned.
MAX_SCALES = 16384
# A one-row tile fits in the L1 cache for its second pass, and is long enough to amortize `locate_tile`.
_TILE_COLS = 8192
# A multi-row tile fits in the L2 cache for its second pass.
_TILE_ELEMENTS = 1 << 17
# Narrower tiles waste memory bandwidth, so blocks too tall for this width get a separate amax pass.
_MIN_TILE_COLS = 256
# Rows up to this length are faster as unaligned blocks of one joined row than as separate rows.
_MAX_SHORT_ROW_COLS = 1024


class TileGrid(NamedTuple):
    """The tile layout of one matrix. Each of the `scale_rows` block rows is split into `row_tile_count` tiles."""

    rows: int
    cols: int
    block_rows: int
    block_cols: int
    data_row_bytes: int
    scale_rows: int
    scale_cols: int
    tile_rows: int
    tile_cols: int
    row_tile_count: int
    column_tile_count: int


class Tile(NamedTuple):
    first_row: int
    end_row: int
    first_col: int
    cols: int
    # Index of the tile's first scale, its block count, and the first block's column relative to the tile (<= 0).
    first_scale: int
    block_count: int
    block_origin: int


class TilingPlan(NamedTuple):
    config: KernelConfig
    grid: TileGrid
    tile_count: int
    # Maps each matrix index to the index of its matrix of scales.
    scale_matrix_map: NDArray[np.int64]
    # Whether no block spans multiple tiles, so that a single pass can compute its amax and encode it.
    blocks_fit_tile: bool


def plan_tiling(problem: QuantizationProblem, reads_twice: bool, join_rows: bool = True) -> TilingPlan:
    """Unless the kernel `reads_twice`, tiles are wide regardless of the block height."""
    layout, codes_per_word = problem.matrix_layout, problem.scheme.codes_per_word
    joined = layout.flatten_rows(codes_per_word) if join_rows else layout
    # Long rows whose length is not a multiple of LANES are faster when they are not joined.
    if not (
        layout.block_cols == layout.cols
        and joined.block_cols % LANES
        and _MAX_SHORT_ROW_COLS < joined.block_cols < joined.cols
    ):
        layout = joined
    rows, cols, row_bytes = layout.rows, layout.cols, layout.data_row_bytes
    block_rows, block_cols = layout.block_rows, layout.block_cols

    small_block_cols = block_cols if LANES % block_cols == 0 else 0
    unaligned_blocks = not small_block_cols and block_cols % LANES != 0 and block_cols < cols
    # A tile's column range is aligned to blocks and to words.
    alignment = min(cols, LANES * small_block_cols or math.lcm(block_cols, codes_per_word))
    tile_cols = min(cols, max(alignment, min(_TILE_COLS, _TILE_ELEMENTS // block_rows) // alignment * alignment))
    tile_rows = block_rows
    blocks_fit_tile = (
        (reads_twice or block_rows == 1)
        and tile_rows * max(tile_cols, min(cols, _MIN_TILE_COLS)) <= 2 * _TILE_ELEMENTS
        and not (unaligned_blocks and tile_cols > MAX_SCALES)
        and math.prod(layout.batch_extents) == 1
    )
    if not blocks_fit_tile:
        tile_cols = min(cols, _TILE_COLS)
        tile_rows = min(block_rows, _TILE_ELEMENTS // tile_cols)

    scale_shape = (ceil_div(rows, block_rows), ceil_div(cols, block_cols))
    tile_counts = (ceil_div(block_rows, tile_rows), ceil_div(cols, tile_cols))
    grid = TileGrid(rows, cols, block_rows, block_cols, row_bytes, *scale_shape, tile_rows, tile_cols, *tile_counts)
    config = KernelConfig(FLOAT_TYPES[problem.dtype].name, small_block_cols, unaligned_blocks)
    scale_matrix_map = _build_scale_matrix_map(layout)
    tile_count = len(scale_matrix_map) * grid.scale_rows * math.prod(tile_counts)
    return TilingPlan(config, grid, tile_count, scale_matrix_map, blocks_fit_tile)


@define_inline_function
def locate_tile(grid: TileGrid, scale_matrix_map: NDArray[np.int64], index: int) -> Tile:
    index, column_tile = divmod(index, grid.column_tile_count)
    index, row_tile = divmod(index, grid.row_tile_count)
    matrix, block_row = divmod(index, grid.scale_rows)
    row = block_row * grid.block_rows + row_tile * grid.tile_rows
    end_row = min(row + grid.tile_rows, (block_row + 1) * grid.block_rows, grid.rows)
    col = column_tile * grid.tile_cols
    cols = min(grid.tile_cols, grid.cols - col)
    block, offset_in_block = divmod(col, grid.block_cols)
    first_scale = (scale_matrix_map[matrix] * grid.scale_rows + block_row) * grid.scale_cols + block
    block_count = (offset_in_block + cols - 1) // grid.block_cols + 1
    return Tile(
        matrix * grid.rows + row, matrix * grid.rows + end_row, col, cols, first_scale, block_count, -offset_in_block
    )


def _build_scale_matrix_map(layout: BatchedMatrixLayout) -> NDArray[np.int64]:
    table = np.zeros(1, np.int64)
    for size, extent in zip(layout.batch_shape, layout.batch_extents, strict=True):
        table = np.add.outer(table * ceil_div(size, extent), np.arange(size) // extent).ravel()
    return table
