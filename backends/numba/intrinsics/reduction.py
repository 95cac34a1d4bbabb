"""Reduces each block of a tile to one unsigned integer, by maximum or by sum."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from quantmill.backends.numba.codegen.control_flow import Variable, emit_if, emit_if_else, emit_loop, emit_vector_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import allocate_stack, clear_bytes, load_value, store_value
from quantmill.backends.numba.codegen.vectors import (
    I16,
    ScalarType,
    Value,
    clamp_max,
    make_constant,
    select_where,
    to_value,
)
from quantmill.backends.numba.intrinsics.row_codec import get_block_range, iter_blocks
from quantmill.backends.numba.tiling import Tile, TileGrid

# This many error terms of the search can be summed without overflowing 32 bits.
_MAX_TERMS = 4096


class Reduction(NamedTuple):
    # `result_type` may be wider than `lane_type`.
    lane_type: ScalarType
    result_type: ScalarType
    combine: Callable[[Value, Value], Value]
    reduce_lanes: Callable[[Value], Value]
    # Maps (row, column, block, count) to one vector of terms. Lanes from `count` on are zero.
    compute_terms: Callable[[Value, Value, Value, Value | None], Value]


def reduce_blocks(config: KernelConfig, grid: TileGrid, tile: Tile, reduction: Reduction, results: Value) -> None:
    """Fills `results` with one value per block, followed by LANES zeros."""
    clear_bytes(results, (tile.block_count + LANES) * reduction.result_type.size)
    for is_short in emit_if_else(to_value(grid.block_cols) < LANES) if config.unaligned_blocks else [False]:
        reduce_each_block = _reduce_unaligned_blocks if is_short else _reduce_large_blocks
        reduce_row = _reduce_small_blocks if config.small_block_cols else reduce_each_block
        for row in emit_loop(tile.first_row, tile.end_row):
            reduce_row(config, grid, tile, reduction, row, results)


def _reduce_small_blocks(
    config: KernelConfig, _: TileGrid, tile: Tile, reduction: Reduction, row: Value, results: Value
) -> None:
    """Reduces LANES blocks per iteration, so that their results form one vector."""
    width, size = config.small_block_cols, LANES * reduction.lane_type.size
    staged = allocate_stack(width * size)
    for start, length in emit_vector_loop(0, tile.cols, LANES * width):
        if length is not None:
            clear_bytes(staged, width * size)
        for offset, count in emit_vector_loop(0, LANES * width if length is None else length, LANES):
            col = start + offset
            store_value(
                staged + offset * reduction.lane_type.size, reduction.compute_terms(row, col, col // width, count)
            )
        address = results + start // width * reduction.result_type.size
        _merge_results(reduction, address, _fold_vectors(reduction, width, staged, width))


def _reduce_unaligned_blocks(
    _: KernelConfig, grid: TileGrid, tile: Tile, reduction: Reduction, row: Value, results: Value
) -> None:
    """Reduces unaligned blocks shorter than LANES. Each is loaded as one vector, and LANES vectors are folded."""
    size = LANES * reduction.lane_type.size
    staged = allocate_stack(LANES * size)
    for first in emit_loop(0, tile.block_count, LANES):
        count = clamp_max(to_value(tile.block_count) - first, LANES)
        with emit_if(count < LANES):
            clear_bytes(staged, LANES * size)
        for index in emit_loop(0, count):
            start, stop = get_block_range(grid, tile, first + index)
            for terms in _emit_terms(tile, reduction, row, start, first + index, stop - start):
                store_value(staged + index * size, terms)
        address = results + first * reduction.result_type.size
        _merge_results(reduction, address, _fold_vectors(reduction, LANES, staged, LANES))


def _emit_terms(
    tile: Tile, reduction: Reduction, row: Value, col: Value, block: Value, count: Value | None
) -> Iterator[Value]:
    """Yields one vector of terms in each emitted branch: an unmasked load, or a padded load at the tile's end."""
    if count is None:
        yield reduction.compute_terms(row, col, block, None)
        return
    # Loading past the end of the block and masking is much cheaper than a padded copy.
    for readable in emit_if_else(col + LANES <= to_value(tile.cols)):
        terms = reduction.compute_terms(row, col, block, None if readable else count)
        yield select_where(make_constant(list(range(LANES)), I16) < count, terms, 0)


def _fold_vectors(reduction: Reduction, width: int, address: Value, vector_count: int) -> Value:
    """Combines `vector_count` vectors into one, in which each block has `width // vector_count` lanes."""
    if vector_count == 1:
        return load_value(address, reduction.lane_type, LANES)
    half, lanes_per_block = vector_count // 2, width // vector_count
    first, second = (
        _fold_vectors(reduction, width, address + index * LANES * reduction.lane_type.size, half) for index in (0, half)
    )
    low = [lane for lane in range(2 * LANES) if lane // lanes_per_block % 2 == 0]
    return reduction.combine(
        first.shuffle_lanes(low, second), first.shuffle_lanes((lane + lanes_per_block for lane in low), second)
    )


def _reduce_large_blocks(
    _: KernelConfig, grid: TileGrid, tile: Tile, reduction: Reduction, row: Value, results: Value
) -> None:
    for block, first, end in iter_blocks(grid, tile):
        for start in emit_loop(first, end, _MAX_TERMS):
            accumulator = Variable(make_constant([0] * LANES, reduction.lane_type))
            for col, count in emit_vector_loop(start, clamp_max(start + _MAX_TERMS, end), LANES):
                for terms in _emit_terms(tile, reduction, row, col, block, count):
                    accumulator.value = reduction.combine(accumulator.value, terms)
            address = results + block * reduction.result_type.size
            _merge_results(reduction, address, reduction.reduce_lanes(accumulator.value))


def _merge_results(reduction: Reduction, address: Value, values: Value) -> None:
    dtype = reduction.result_type
    store_value(address, reduction.combine(values.to(dtype), load_value(address, dtype, values.lanes)))
