"""The candidate scales of `method="search"`, and the constants of its fixed-point error sum."""

import math
from functools import lru_cache
from typing import NamedTuple

from quantmill.formats.scheme import Scheme

# With two levels, the largest amax scale is this fraction of the type's maximum, so that larger candidates fit.
SCALE_HEADROOM = 4 / 7
# Upper bound of one error term, so that the sum of 4096 terms fits in 32 bits.
MAX_ERROR_TERM = 1 << 19
# Added to each term before truncation, except for the amax scale, whose sum is therefore an underestimate.
ROUNDING_BIAS = 1 - 2.0**-12
# A candidate's cost is multiplied by this factor, which exceeds the rounding error of the comparison.
COST_MARGIN = 1 + 2.0**-10
# A block keeps its amax scale if that is outside this range, where reciprocals could overflow float32.
MIN_SEARCHED_SCALE, MAX_SEARCHED_SCALE = 2.0**-100, 2.0**100
# Rounding with feedback evaluates one candidate scale in each vector lane, or in each thread of a warp.
FEEDBACK_CANDIDATE_COUNT = 32
# Bounds the rows and the columns that a feedback kernel holds at once, and so the width of a block that it searches.
MAX_FEEDBACK_TILE_EDGE = 128

# The values that a block's amax is mapped to, as (first, step, count). All are exact in float32.
# Larger 4-bit targets would lower the squared error further, but their clipping degrades real models.
_TARGETS = {
    "q8f": (123.5, 1.25, 5),
    "q8s": (123.0, 1.25, 5),
    "q4f": (6.75, 0.25, 5),
    "q4s": (6.25, 0.25, 5),
    "q2f": (0.875, 0.375, 8),
    "q2s": (0.75, 0.1875, 8),
    "e4m3": (344.0, 24.0, 6),
    "e5m2": (44032.0, 3072.0, 6),
    "e2m1": (3.5, 0.375, 12),
}
# Importance weights protect the significant columns, so more clipping is acceptable.
_WEIGHTED_TARGETS = _TARGETS | {"q4f": (6.375, 0.375, 8), "q4s": (6.125, 0.375, 8)}


class SearchFormat(NamedTuple):
    """The candidates map a block's amax to `half_range`, and to `first_target + i * target_step` for each i."""

    first_target: float
    target_step: float
    target_count: int
    # Converts a squared error, in units of the scale, to fixed point.
    fixed_point_scale: float


@lru_cache(maxsize=256)
def get_search_format(scheme: Scheme, weighted: bool) -> SearchFormat:
    value_type = scheme.value_type
    # A power-of-two scale has only two useful candidates: the adjacent powers.
    power_of_two_targets = (value_type.half_range / 2, value_type.half_range * 1.5, 2)
    first, step, count = (
        power_of_two_targets
        if scheme.scale_type.mantissa_bits == 0
        else (_WEIGHTED_TARGETS if weighted else _TARGETS)[value_type.name]
    )
    max_spacing = (
        2.0 ** (math.floor(math.log2(value_type.quant_max)) - value_type.minifloat.mantissa_bits)
        if value_type.minifloat
        else 1.0
    )
    # The amax can exceed its target by 0.1% when the scale saturates.
    max_error = max((first + step * (count - 1)) * 1.002 - value_type.quant_max, max_spacing / 2)
    return SearchFormat(first, step, count, MAX_ERROR_TERM / 2.0 ** math.ceil(math.log2(max_error**2)))


@lru_cache(maxsize=256)
def get_feedback_search_format(scheme: Scheme) -> SearchFormat:
    """Divides the range of the weighted search into finer steps, which are also exact in float32."""
    search = get_search_format(scheme, weighted=True)
    step = search.target_step * (search.target_count - 1) / FEEDBACK_CANDIDATE_COUNT
    return search._replace(target_step=step, target_count=FEEDBACK_CANDIDATE_COUNT - 1)
