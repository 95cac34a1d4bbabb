"""Rounds one tile with feedback along both axes in each program. `backends.feedback` describes the buffers."""

import triton.language as tl

from quantmill.backends.triton.arithmetic import (
    F32_MAX,
    MAGNITUDE_MASK,
    compute_raw_scale,
    decode_scale,
    from_bits,
    load_global_scale,
    round_quotients,
    round_scale,
    to_bits,
    to_float32,
)
from quantmill.backends.triton.decorators import create_kernel_decorator, get_loop_bound, jit
from quantmill.formats import search as constants

CANDIDATE_COUNT = tl.constexpr(constants.FEEDBACK_CANDIDATE_COUNT)
MAX_TILE_EDGE = tl.constexpr(constants.MAX_FEEDBACK_TILE_EDGE)
_SIZES = ["row_count", "col_count", "tile_rows", "tile_cols", "block_cols"]
jit_kernel = create_kernel_decorator([*_SIZES, "diagonal", "first_row_tile", "tiles_per_group"], ["global_scale"])


@jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return from_bits(tl.load(pointers, mask=mask, other=0))


@jit
def add_rows(
    total: tl.tensor, coefficients: tl.tensor, rows: tl.tensor, stride: tl.tensor, count: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Returns `total` plus `count` rows that are `stride` apart, each multiplied by its coefficient, added in order."""
    index = count * 0
    while index < count:
        total += load_floats(rows + index * stride, mask) * from_bits(tl.load(coefficients + index))
        index += 1
    return total


@jit
def round_targets(
    targets: tl.tensor, scales: tl.tensor, is_nonzero: tl.tensor, code_format: tl.tuple, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the rounded values, and their errors in units of the scale."""
    quotients = targets * tl.minimum(tl.div_rn(to_float32(1.0), scales), to_float32(F32_MAX))
    nearest = tl.where(is_nonzero, round_quotients(quotients, code_format, CONFIG), 0.0)
    return nearest * scales, quotients - nearest


@jit
def round_block(
    optimum: tl.tensor, is_nonzero: tl.tensor, pointers: tl.tuple, sizes: tl.tuple, global_scale: tl.tensor,
    code_format: tl.tuple, scale_format: tl.tuple, search_format: tl.tuple, CONFIG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the block's values. Each of `pointers` is at the block's first entry."""
    WIDTH: tl.constexpr = CONFIG.width
    CANDIDATES: tl.constexpr = 1 if CONFIG.has_scale_input else CANDIDATE_COUNT
    weights, factor, importance, scales = pointers
    col_count, block_cols = sizes
    index, candidate = tl.arange(0, WIDTH), tl.arange(0, CANDIDATES)
    if not CONFIG.has_scale_input:
        amax = tl.max(tl.where(is_nonzero, to_bits(optimum) & MAGNITUDE_MASK, 0), axis=0)
        first_target, target_step = to_float32(search_format.first_target), to_float32(search_format.target_step)
        half_range = to_float32(code_format.half_range)
        amax_targets = tl.where(candidate == 0, half_range, (candidate - 1).to(tl.float32) * target_step + first_target)
        raw_scales = compute_raw_scale(amax, amax_targets, global_scale, CONFIG)
        candidate_scales, codes = round_scale(raw_scales, global_scale, scale_format)
    # [columns, candidates]. Rounding a column updates only later ones, so each keeps the target that was rounded.
    targets = tl.broadcast_to(optimum[:, None], (WIDTH, CANDIDATES))
    costs = tl.zeros((CANDIDATES,), tl.float32)
    for col in range(get_loop_bound(block_cols)):
        target = tl.sum(tl.where(index[:, None] == col, targets, 0.0), axis=0)
        scale = from_bits(tl.load(scales + col)) if CONFIG.has_scale_input else candidate_scales
        rounded, residual = round_targets(target, scale, from_bits(tl.load(weights + col)) != 0.0, code_format, CONFIG)
        costs += residual * residual * from_bits(tl.load(importance + col))
        error = tl.sum(tl.where(index == col, optimum, 0.0), axis=0) - rounded
        coefficients = load_floats(factor + col * col_count + index, (index > col) & (index < block_cols))
        targets += error[None, :] * coefficients[:, None]
    if CONFIG.has_scale_input:
        best_targets, best_scale = tl.sum(targets, axis=1), load_floats(scales + index, index < block_cols)
    else:
        ratios = tl.div_rn(candidate_scales, tl.sum(tl.where(candidate == 0, candidate_scales, 0.0), axis=0))
        # Costs are not negative, so their bits have the same order.
        cost_bits = to_bits(costs * (ratios * ratios))
        is_best = candidate == tl.min(tl.where(cost_bits == tl.min(cost_bits, axis=0), candidate, CANDIDATES), axis=0)
        best_targets = tl.sum(tl.where(is_best[None, :], targets, 0.0), axis=1)
        best_scale = tl.sum(tl.where(is_best, candidate_scales, 0.0), axis=0)
        tl.store(scales + candidate * 0, to_bits(decode_scale(codes, scale_format)), mask=is_best)
    best_values, _ = round_targets(best_targets, best_scale, is_nonzero, code_format, CONFIG)
    return best_values


@jit_kernel
def feedback(
    errors: tl.tensor, mixed_errors: tl.tensor, values: tl.tensor, scales: tl.tensor, global_scale: tl.tensor,
    row_factor: tl.tensor, column_factor: tl.tensor, importance: tl.tensor, code_format: tl.tuple,
    scale_format: tl.tuple, search_format: tl.tuple, row_count: tl.tensor, col_count: tl.tensor, tile_rows: tl.tensor,
    tile_cols: tl.tensor, block_cols: tl.tensor, diagonal: tl.tensor, first_row_tile: tl.tensor,
    tiles_per_group: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = CONFIG.width
    tile = tl.program_id(0).to(tl.int64 if CONFIG.use_int64_indices else tl.int32)
    group, row_tile = tile // tiles_per_group, first_row_tile + tile % tiles_per_group
    first_row, first_col = row_tile * tile_rows, (diagonal - row_tile) * tile_cols
    height, width = tl.minimum(tile_rows, row_count - first_row), tl.minimum(tile_cols, col_count - first_col)
    tile_offset = (group * row_count + first_row) * col_count + first_col
    tile_factor = column_factor + first_col * (col_count + 1)
    tile_index, index = tl.arange(0, MAX_TILE_EDGE), tl.arange(0, WIDTH)
    tile_mask, mask = tile_index < width, index < block_cols
    global_scale_value = load_global_scale(global_scale, CONFIG)
    # Threads exchange values through the buffers, so a barrier precedes and follows each group of stores.
    row = height * 0
    while row < height:
        offset = tile_offset + row * col_count
        coefficients = row_factor + (group * row_count + first_row + row) * row_count + first_row
        mixed_row = load_floats(mixed_errors + offset + tile_index, tile_mask)
        mixed_row = add_rows(mixed_row, coefficients, errors + tile_offset + tile_index, col_count, row, tile_mask)
        tl.debug_barrier()
        tl.store(mixed_errors + offset + tile_index, to_bits(mixed_row), mask=tile_mask)
        tl.debug_barrier()
        start = width * 0
        while start < width:
            block = offset + start
            weights, mixed = load_floats(errors + block + index, mask), load_floats(mixed_errors + block + index, mask)
            optimum = mixed + load_floats(values + block + index, mask)
            optimum = add_rows(optimum, mixed_errors + offset, tile_factor + start + index, col_count, start, mask)
            block_scales = scales + (block if CONFIG.has_scale_input else block // block_cols)
            pointers = (
                errors + block,
                tile_factor + start * (col_count + 1),
                importance + first_col + start,
                block_scales,
            )
            rounded = round_block(
                optimum, weights != 0.0, pointers, (col_count, block_cols), global_scale_value,
                code_format, scale_format, search_format, CONFIG,
            )  # fmt: skip
            tl.debug_barrier()
            tl.store(errors + block + index, to_bits(weights - rounded), mask=mask)
            tl.store(mixed_errors + block + index, to_bits(mixed - rounded), mask=mask)
            tl.store(values + block + index, to_bits(rounded), mask=mask)
            tl.debug_barrier()
            start += block_cols
        row += 1
