"""The error sums and the candidate selection of the scale search."""

import triton.language as tl

from quantmill.backends.triton.arithmetic import (
    compute_raw_scale,
    round_scale,
    round_to_code_values,
    to_float32,
)
from quantmill.backends.triton.decorators import jit
from quantmill.formats import search as constants

ROUNDING_BIAS = tl.constexpr(constants.ROUNDING_BIAS)
COST_MARGIN = tl.constexpr(constants.COST_MARGIN)
MIN_SEARCHED_SCALE = tl.constexpr(constants.MIN_SEARCHED_SCALE)
MAX_SEARCHED_SCALE = tl.constexpr(constants.MAX_SEARCHED_SCALE)


@jit
def compute_error_terms(
    quotients: tl.tensor, importance: tl.tensor, rounding_bias: tl.tensor, code_format: tl.tuple, CONFIG: tl.constexpr
) -> tl.tensor:
    if CONFIG.float_codes:
        quotients = tl.abs(quotients)
    error = quotients - round_to_code_values(quotients, code_format, CONFIG)
    return (error * error * importance + to_float32(rounding_bias)).to(tl.int32)


@jit
def evaluate_candidate(
    slices: tl.tuple, importance: tl.tuple, block_amax: tl.tensor, target: tl.tensor, rounding_bias: tl.tensor,
    global_scale: tl.tensor, code_format: tl.tuple, scale_format: tl.tuple, CONFIG: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Returns a candidate's effective scale, its code, its reciprocal, and each tile's error sum."""
    raw_scale = compute_raw_scale(block_amax, to_float32(target), global_scale, CONFIG)
    scale, code = round_scale(raw_scale, global_scale, scale_format)
    reciprocal = tl.div_rn(to_float32(1.0), scale)
    terms = compute_error_terms(slices[0] * reciprocal, importance[0], rounding_bias, code_format, CONFIG)
    for index in tl.static_range(1, len(slices)):
        terms += compute_error_terms(slices[index] * reciprocal, importance[index], rounding_bias, code_format, CONFIG)
    # The sum of a larger tile may overflow int32.
    sums = tl.sum(terms.to(tl.int64 if CONFIG.height * CONFIG.width > 2048 else tl.int32), axis=1, keep_dims=True)
    return scale, code, reciprocal, sums.to(tl.float32)


@jit
def find_best_scale(
    slices: tl.tuple, importance: tl.tuple, block_amax: tl.tensor, search_format: tl.tuple,
    global_scale: tl.tensor, code_format: tl.tuple, scale_format: tl.tuple, CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    best_scale, best_code, inverse_absmax_scale, min_cost = evaluate_candidate(
        slices, importance, block_amax, code_format.half_range, 0.0, global_scale, code_format, scale_format, CONFIG
    )
    min_cost = tl.where((best_scale > MIN_SEARCHED_SCALE) & (best_scale < MAX_SEARCHED_SCALE), min_cost, float("-inf"))
    target, remaining_count = to_float32(search_format.first_target), tl.full((), search_format.target_count, tl.int32)
    while remaining_count > 0:
        scale, code, _, sums = evaluate_candidate(
            slices, importance, block_amax, target, ROUNDING_BIAS, global_scale, code_format, scale_format, CONFIG
        )
        ratio = scale * inverse_absmax_scale
        cost = sums * (ratio * ratio * COST_MARGIN)
        is_better = cost < min_cost
        best_scale, best_code = tl.where(is_better, scale, best_scale), tl.where(is_better, code, best_code)
        min_cost = tl.where(is_better, cost, min_cost)
        target += to_float32(search_format.target_step)
        remaining_count -= 1
    return best_scale, best_code
