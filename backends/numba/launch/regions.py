"""Splits a problem into independent regions that are aligned to blocks and words."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.formats.geometry import Shape, ceil_div, get_max_aligned_extent

# A region of this size fits in the cache, and amortizes the Python overhead per region.
_REGION_ELEMENTS = 1 << 20
# Up to this size, regions span full rows, so that the kernels need no staging copy of the tensor.
MAX_REGION_SIZE = 1 << 22
# Minimum region length along the fastest axis of `data`, so that copies use full cache lines.
_MIN_CONTIGUOUS_WORDS = 16
Slices = tuple[slice, ...]


class Subproblem(NamedTuple):
    problem: QuantizationProblem
    elements: Slices
    words: Slices
    blocks: Slices


@lru_cache(maxsize=64)
def split_problem(problem: QuantizationProblem, fastest_axis: int) -> list[Subproblem]:
    """`fastest_axis` is the axis with the smallest stride in the packed data."""
    shape, geometry, alignments = problem.shape, problem.geometry, problem.geometry.alignments
    region_shape = list(map(min, shape, alignments))
    min_length = _MIN_CONTIGUOUS_WORDS * problem.scheme.codes_per_word
    region_shape[fastest_axis] = min(
        shape[fastest_axis], ceil_div(min_length, alignments[fastest_axis]) * alignments[fastest_axis]
    )
    for axis in reversed(range(len(shape))):
        cross_section = math.prod(region_shape) // region_shape[axis]
        if axis == len(shape) - 1 > 0 and cross_section * shape[axis] <= MAX_REGION_SIZE:
            region_shape[axis] = shape[axis]
        max_extent = get_max_aligned_extent(region_shape, axis, alignments[axis], _REGION_ELEMENTS)
        region_shape[axis] = min(shape[axis], max(region_shape[axis], max_extent))
    axis_slices = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, region_shape, strict=True)
    )
    return [
        Subproblem(
            get_problem(
                problem.scheme, tuple(axis_slice.stop - axis_slice.start for axis_slice in region), problem.dtype
            ),
            region,
            _divide_slices(region, geometry.word_extents),
            _divide_slices(region, geometry.extents),
        )
        for region in itertools.product(*axis_slices)
    ]


def _divide_slices(region: Sequence[slice], divisors: Shape) -> Slices:
    return tuple(
        slice(axis_slice.start // divisor, ceil_div(axis_slice.stop, divisor))
        for axis_slice, divisor in zip(region, divisors, strict=True)
    )
