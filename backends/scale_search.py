"""The multi-pass scale search for blocks too large for a fused kernel: one pass over the tensor for each candidate."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from quantmill.backends.dtypes import from_numpy, to_numpy
from quantmill.backends.scaling import round_scales_up
from quantmill.formats.floats import F32_MAX
from quantmill.formats.scheme import Scheme
from quantmill.formats.search import (
    COST_MARGIN,
    MAX_SEARCHED_SCALE,
    MIN_SEARCHED_SCALE,
    ROUNDING_BIAS,
    get_search_format,
)


@np.errstate(all="ignore")
def find_best_scales(
    block_amax: Tensor,
    scheme: Scheme,
    global_scale: float,
    compute_errors: Callable[[Tensor, float], Tensor],
    is_weighted: bool,
) -> Tensor:
    """`compute_errors(reciprocal_scales, rounding_bias)` returns each block's error. Ties select the first."""
    search, f32 = get_search_format(scheme, is_weighted), np.float32

    def evaluate_candidate(target: float, rounding_bias: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        raw_scales = to_numpy(block_amax) / f32(target) / f32(global_scale)
        stored = round_scales_up(raw_scales, scheme)
        effective = np.minimum(stored * f32(global_scale), f32(F32_MAX))
        reciprocals = from_numpy(f32(1) / effective).to(block_amax.device)
        return stored, effective, to_numpy(compute_errors(reciprocals, rounding_bias)).astype(f32)

    best_scales, absmax_scale, min_cost = evaluate_candidate(scheme.value_type.half_range, 0.0)
    is_searched = (absmax_scale > MIN_SEARCHED_SCALE) & (absmax_scale < MAX_SEARCHED_SCALE)
    min_cost = np.where(is_searched, min_cost, f32(-np.inf))
    inverse_absmax_scale = f32(1) / absmax_scale
    for index in range(search.target_count):
        stored, effective, errors = evaluate_candidate(search.first_target + index * search.target_step, ROUNDING_BIAS)
        ratio = effective * inverse_absmax_scale
        cost = errors * (ratio * ratio * f32(COST_MARGIN))
        is_better = cost < min_cost
        best_scales, min_cost = np.where(is_better, stored, best_scales), np.where(is_better, cost, min_cost)
    return from_numpy(best_scales).to(block_amax.device)


def normalize_importance(importance: Tensor, block_cols: int, scheme: Scheme) -> Tensor:
    """Returns each column's importance as a fraction of its block's maximum, times the fixed-point scale."""
    values = to_numpy(importance)
    block_max = np.repeat(np.maximum.reduceat(values, np.arange(0, len(values), block_cols)), block_cols)[: len(values)]
    with np.errstate(all="ignore"):
        fractions = np.where(block_max > 0, values / block_max, np.float32(0))
    fixed_point_scale = np.float32(get_search_format(scheme, weighted=True).fixed_point_scale)
    return from_numpy(fractions * fixed_point_scale).to(importance.device)
