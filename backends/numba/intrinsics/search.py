"""Evaluates the candidate scales of `method="search"` on a tile while it is in the cache."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from quantmill.backends.constants import CodeFormat, ScaleFormat
from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.control_flow import emit_if, emit_if_else, emit_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import copy_bytes, fetch_and_add, load_value, store_value
from quantmill.backends.numba.codegen.vectors import (
    F32,
    I32,
    I64,
    U32,
    Value,
    clamp_max,
    make_constant,
    select_where,
    to_value,
)
from quantmill.backends.numba.intrinsics.codes import compute_rounding_error
from quantmill.backends.numba.intrinsics.floats import upcast_elements
from quantmill.backends.numba.intrinsics.reduction import Reduction, reduce_blocks
from quantmill.backends.numba.intrinsics.row_codec import allocate_tile_buffer, get_row_address
from quantmill.backends.numba.intrinsics.scales import round_up_scales
from quantmill.backends.numba.tiling import Tile, TileGrid
from quantmill.formats.floats import F32_MAX
from quantmill.formats.search import COST_MARGIN, MAX_SEARCHED_SCALE, MIN_SEARCHED_SCALE, ROUNDING_BIAS, SearchFormat


class ErrorWeights(NamedTuple):
    """The multiplier of a squared error: `fixed_point_scale`, or a float32 at address `importance` if weighted."""

    fixed_point_scale: float
    importance: int
    # Row stride of `importance`. Zero if all rows share one importance vector.
    row_bytes: int


@define_intrinsic(returns=int)
def search_tile_scales(
    config: KernelConfig,
    grid: TileGrid,
    tile: Tile,
    formats: tuple[CodeFormat, ScaleFormat, SearchFormat],
    error_weights: ErrorWeights,
    x: Value,
    block_amax: Value,
    global_scale: Value,
) -> Value:
    """Returns the address of the best stored scales, as float32."""
    code_format, scale_format, search_format = formats
    best, min_costs, amax_reciprocals, candidate, reciprocals = (allocate_tile_buffer(F32) for _ in range(5))
    errors, dtype = allocate_tile_buffer(I64), config.element_type
    for is_amax_scale, target in _iter_targets(code_format, search_format):
        for block in emit_loop(0, tile.block_count, LANES):
            amax = upcast_elements(config, load_value(block_amax + block * dtype.size, dtype, LANES))
            stored, _ = round_up_scales(scale_format, amax / target / global_scale)
            store_value(candidate + block * F32.size, stored)
            store_value(
                reciprocals + block * F32.size, make_constant(1.0, F32) / clamp_max(stored * global_scale, F32_MAX)
            )
        rounding_bias = select_where(is_amax_scale, make_constant(0.0, F32), ROUNDING_BIAS)
        _sum_errors(config, grid, tile, code_format, error_weights, x, reciprocals, rounding_bias, errors)
        for is_first in emit_if_else(is_amax_scale):
            for block in emit_loop(0, tile.block_count, LANES):
                offset = block * F32.size
                stored = load_value(candidate + offset, F32, LANES)
                cost = load_value(errors + block * I64.size, I64, LANES).to(F32)
                effective = clamp_max(stored * global_scale, F32_MAX)
                if is_first:
                    store_value(amax_reciprocals + offset, load_value(reciprocals + offset, F32, LANES))
                    cost = select_where((effective > MIN_SEARCHED_SCALE) & (effective < MAX_SEARCHED_SCALE), cost, 0.0)
                else:
                    ratio = effective * load_value(amax_reciprocals + offset, F32, LANES)
                    min_cost = load_value(min_costs + offset, F32, LANES)
                    cost *= ratio * ratio * COST_MARGIN
                    stored = select_where(cost < min_cost, stored, load_value(best + offset, F32, LANES))
                    cost = select_where(cost < min_cost, cost, min_cost)
                store_value(best + offset, stored)
                store_value(min_costs + offset, cost)
    return best


@define_intrinsic()
def accumulate_errors(
    config: KernelConfig,
    grid: TileGrid,
    tile: Tile,
    code_format: CodeFormat,
    error_weights: ErrorWeights,
    x: Value,
    input_reciprocals: Value,
    rounding_bias: Value,
    shared_errors: Value,
) -> None:
    """Atomically adds each block's error to `shared_errors`. `input_reciprocals` holds 1 / scale for each block."""
    reciprocals, errors = allocate_tile_buffer(F32), allocate_tile_buffer(I64)
    store_value(reciprocals + tile.block_count * F32.size, make_constant([1.0] * LANES, F32))
    copy_bytes(reciprocals, input_reciprocals, to_value(tile.block_count) * F32.size)
    _sum_errors(config, grid, tile, code_format, error_weights, x, reciprocals, rounding_bias, errors)
    for block in emit_loop(0, tile.block_count):
        fetch_and_add(shared_errors + block * I64.size, load_value(errors + block * I64.size, I64))


def _iter_targets(code_format: CodeFormat, search_format: SearchFormat) -> Iterator[tuple[Value, Value]]:
    """Yields (is_amax_scale, target), starting with the amax scale. A duplicate of that target is skipped."""
    for index in emit_loop(-1, search_format.target_count):
        is_amax_scale = index < 0
        candidate_target = index.to(F32) * search_format.target_step + search_format.first_target
        target = select_where(is_amax_scale, code_format.half_range, candidate_target)
        with emit_if(is_amax_scale | target.is_equal(code_format.half_range).is_equal(0)):
            yield is_amax_scale, target


def _sum_errors(
    config: KernelConfig,
    grid: TileGrid,
    tile: Tile,
    code_format: CodeFormat,
    error_weights: ErrorWeights,
    x: Value,
    reciprocals: Value,
    rounding_bias: Value,
    errors: Value,
) -> None:
    dtype, width = config.element_type, config.small_block_cols or LANES

    def compute_terms(row: Value, col: Value, block: Value, count: Value | None) -> Value:
        address = get_row_address(config, grid, tile, x, row) + col * dtype.size
        reciprocal = load_value(reciprocals + block * F32.size, F32, LANES // width).repeat_lanes(width)
        values = upcast_elements(config, load_value(address, dtype, LANES, count))
        error = compute_rounding_error(config, code_format, values * reciprocal)
        importance = error_weights.importance + row * error_weights.row_bytes + (col + tile.first_col) * F32.size
        weight = load_value(importance, F32, LANES, count) if config.weighted else error_weights.fixed_point_scale
        term: Value = error * error * weight + rounding_bias
        return term.to(I32).view(U32)

    reduce_blocks(config, grid, tile, Reduction(U32, I64, operator.add, Value.reduce_sum, compute_terms), errors)
