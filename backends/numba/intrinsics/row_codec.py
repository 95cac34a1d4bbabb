"""Encodes and decodes the rows of a tile, given its effective scales."""

from collections.abc import Iterator

from quantmill.backends.constants import CodeFormat
from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.control_flow import emit_if_else, emit_loop, emit_vector_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import allocate_stack, load_value, prefetch_range, store_value
from quantmill.backends.numba.codegen.vectors import (
    F32,
    ScalarType,
    Value,
    clamp_max,
    clamp_min,
    make_constant,
    select_where,
    to_value,
)
from quantmill.backends.numba.intrinsics.codes import load_codes, store_codes
from quantmill.backends.numba.intrinsics.floats import downcast_saturating, upcast_elements
from quantmill.backends.numba.tiling import MAX_SCALES, Tile, TileGrid

# A block up to this width is covered by one store of a single register.
_MAX_SHORT_BLOCK_COLS = 8


@define_intrinsic(returns=int)
def allocate_scratch(_: KernelConfig) -> Value:
    return allocate_tile_buffer(F32)


@define_intrinsic()
def encode_tile(
    config: KernelConfig,
    grid: TileGrid,
    code_format: CodeFormat,
    tile: Tile,
    x: Value,
    effective_scales: Value,
    data: Value,
) -> None:
    dtype, is_last_column_tile = config.element_type, to_value(grid.cols) <= tile.first_col + tile.cols
    next_tile_offset = select_where(
        is_last_column_tile, (tile.end_row - tile.first_row) * grid.cols - tile.first_col, tile.cols
    )
    for elements, codes, count, scales in _iter_vectors(config, grid, tile, x, data, effective_scales):
        # Prefetch the next tile while this one is processed from the cache.
        prefetch_range(elements + next_tile_offset * dtype.size, LANES * dtype.size)
        values = upcast_elements(config, load_value(elements, dtype, LANES, count))
        store_codes(config, code_format, codes, values / scales, count)


@define_intrinsic()
def decode_tile(
    config: KernelConfig,
    grid: TileGrid,
    code_format: CodeFormat,
    tile: Tile,
    data: Value,
    effective_scales: Value,
    out: Value,
) -> None:
    for elements, codes, count, scales in _iter_vectors(config, grid, tile, out, data, effective_scales):
        values = load_codes(config, code_format, codes, count) * scales
        store_value(elements, downcast_saturating(config, values), count)


def get_row_address(config: KernelConfig, grid: TileGrid, tile: Tile, tensor: Value, row: Value) -> Value:
    """Returns the address of the tile's first element in `row`."""
    return tensor + (row * grid.cols + tile.first_col) * config.element_type.size


def iter_blocks(grid: TileGrid, tile: Tile) -> Iterator[tuple[Value, Value, Value]]:
    """Yields each block's index and its start and stop columns, relative to the tile."""
    for block in emit_loop(0, tile.block_count):
        yield block, *get_block_range(grid, tile, block)


def get_block_range(grid: TileGrid, tile: Tile, block: Value) -> tuple[Value, Value]:
    start = block * grid.block_cols + tile.block_origin
    return clamp_min(start, 0), clamp_max(start + grid.block_cols, tile.cols)


def _iter_vectors(
    config: KernelConfig, grid: TileGrid, tile: Tile, tensor: Value, data: Value, effective_scales: Value
) -> Iterator[tuple[Value, Value, Value | None, Value]]:
    """Yields (element address, code address, remainder count or None, scales) for each vector of the tile."""
    if config.unaligned_blocks:
        effective_scales = _expand_scales_to_columns(grid, tile, effective_scales)
    codes_per_byte = 8 // config.stored_bits
    for row in emit_loop(tile.first_row, tile.end_row):
        elements = get_row_address(config, grid, tile, tensor, row)
        codes = data + row * grid.data_row_bytes + tile.first_col // codes_per_byte
        for col, count, scales in _iter_column_scales(config, grid, tile, effective_scales):
            yield elements + col * config.element_type.size, codes + col // codes_per_byte, count, scales


def _iter_column_scales(
    config: KernelConfig, grid: TileGrid, tile: Tile, effective_scales: Value
) -> Iterator[tuple[Value, Value | None, Value]]:
    if width := config.small_block_cols or int(config.unaligned_blocks):
        for col, count in emit_vector_loop(0, tile.cols, LANES):
            yield (
                col,
                count,
                load_value(effective_scales + col // width * F32.size, F32, LANES // width).repeat_lanes(width),
            )
        return
    for block, start, stop in iter_blocks(grid, tile):
        scale = load_value(effective_scales + block * F32.size, F32)
        for col, count in emit_vector_loop(start, stop, LANES):
            yield col, count, scale


def _expand_scales_to_columns(grid: TileGrid, tile: Tile, effective_scales: Value) -> Value:
    """Returns a buffer with one scale per column. Stores may overrun into the next block, which overwrites them."""
    column_scales = allocate_tile_buffer(F32)
    # Padding lanes compute 0 / scale, so their scales must be initialized to a nonzero value.
    store_value(column_scales + tile.cols * F32.size, make_constant([1.0] * LANES, F32))
    for is_short in emit_if_else(to_value(grid.block_cols) <= _MAX_SHORT_BLOCK_COLS):
        for block, start, stop in iter_blocks(grid, tile):
            scale = load_value(effective_scales + block * F32.size, F32)
            scales = scale.splat_lanes(_MAX_SHORT_BLOCK_COLS if is_short else LANES)
            for col in [start] if is_short else emit_loop(start, stop, LANES):
                store_value(column_scales + col * F32.size, scales)
    return column_scales


def allocate_tile_buffer(dtype: ScalarType) -> Value:
    """Returns a stack buffer for one value per block or column of a tile, plus LANES values of padding."""
    return allocate_stack((MAX_SCALES + LANES) * dtype.size)
