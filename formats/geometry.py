"""Computes the block extents and buffer shapes of a scheme for a tensor shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from quantmill.formats.errors import SchemeError, TensorError
from quantmill.formats.scheme import Scheme
from quantmill.formats.scheme_text import FULL_AXIS, format_block

Shape = tuple[int, ...]
# The reference backend splits an axis in two, and NumPy allows 64 axes.
MAX_RANK = 32


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class Geometry:
    # Block extent per axis: at least 1, and at most the axis size unless the axis is empty.
    extents: Shape
    packed_axis: int
    data_shape: Shape
    scales_shape: Shape
    # Codes per word along each axis: 1 except on the packed axis.
    word_extents: Shape

    @property
    def alignments(self) -> Shape:
        """Per axis, the smallest extent that consists of complete blocks and complete words."""
        return tuple(map(math.lcm, self.extents, self.word_extents))


def get_max_aligned_extent(region_shape: Sequence[int], axis: int, alignment: int, max_elements: int) -> int:
    """Returns the largest multiple of `alignment` on `axis` that keeps the region within `max_elements`.

    The result is at least `alignment`.
    """
    return max(1, max_elements * region_shape[axis] // math.prod(region_shape) // alignment) * alignment


def get_declared_extents(scheme: Scheme, rank: int) -> Shape:
    """Returns `scheme.block` padded with leading ones to `rank` extents. FULL_AXIS entries are not resolved."""
    if scheme.block is None:
        return (FULL_AXIS,) * rank
    return (1,) * (rank - len(scheme.block)) + scheme.block


@lru_cache(maxsize=4096)
def compute_geometry(scheme: Scheme, shape: Shape) -> Geometry:
    rank = len(shape)
    if not 1 <= rank <= MAX_RANK:
        raise TensorError(f"the tensor must have 1 to {MAX_RANK} axes, but has {rank}; reshape it")
    if scheme.block is not None and len(scheme.block) > rank:
        raise SchemeError(
            f"block={format_block(scheme.block)} has more extents than the shape {list(shape)} has axes; "
            "use a block with fewer extents"
        )
    if scheme.packed_dim >= rank:
        raise SchemeError(
            f"packed_dim={scheme.packed_dim} is out of range for shape {list(shape)}; use 0 to {rank - 1}"
        )
    axes = list(zip(shape, get_declared_extents(scheme, rank), strict=True))
    packed_axis = rank - 1 - scheme.packed_dim
    word_count = ceil_div(shape[packed_axis], scheme.codes_per_word)
    return Geometry(
        extents=tuple(max(1, size if extent == FULL_AXIS else min(size, extent)) for size, extent in axes),
        packed_axis=packed_axis,
        data_shape=(*shape[:packed_axis], word_count, *shape[packed_axis + 1 :]),
        scales_shape=tuple(1 if extent == FULL_AXIS else ceil_div(size, extent) for size, extent in axes),
        word_extents=tuple(scheme.codes_per_word if axis == packed_axis else 1 for axis in range(rank)),
    )
