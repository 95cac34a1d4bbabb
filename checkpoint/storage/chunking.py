"""Splits a tensor into chunks of bounded size that can be converted independently.

An aligned region consists of whole blocks and words. It is usually a few rows, and one chunk. If a block is larger than
a chunk (a per-tensor or per-column scale), the region is read twice in chunks: for the amax, then for the codes.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from quantmill.backends.layout import get_row_major_strides
from quantmill.formats.errors import SchemeError
from quantmill.formats.geometry import Geometry, Shape, ceil_div, compute_geometry, get_max_aligned_extent
from quantmill.formats.scheme import Scheme

# A chunk stays in the CPU cache from read to write, and Python overhead is about 10% of its time.
CHUNK_ELEMENTS = 1 << 20
# GPU kernels take microseconds, so a chunk must be larger to amortize the overhead of transfers and launches.
GPU_CHUNK_ELEMENTS = 1 << 23
# Shorter reads are dominated by system call overhead.
_MIN_CONTIGUOUS_ELEMENTS = 2048
_MAX_CHUNK_FACTOR = 4


class Region(NamedTuple):
    start: Shape
    size: Shape

    @property
    def element_count(self) -> int:
        return math.prod(self.size)

    def get_slices(self, origin: Shape | None = None) -> tuple[slice, ...]:
        """Returns the index of this region in a tensor whose first element is at `origin`, by default zero."""
        starts = self.start if origin is None else map(int.__sub__, self.start, origin)
        return tuple(slice(start, start + size) for start, size in zip(starts, self.size, strict=True))


def split_region(region: Region, max_size: Shape) -> Iterator[Region]:
    """Yields subregions of at most `max_size`, in row-major order."""
    ends = [start + length for start, length in zip(*region, strict=True)]
    for origin in itertools.product(*map(range, region.start, ends, max_size)):
        size = tuple(min(stride, end - offset) for offset, end, stride in zip(origin, ends, max_size, strict=True))
        yield Region(origin, size)


def get_full_region(shape: Shape) -> Region:
    return Region((0,) * len(shape), shape)


def iter_chunks(shape: Shape, transposed: bool = False) -> Iterator[Region]:
    """Yields row-major chunks of at most `CHUNK_ELEMENTS`, or square ones for a `transposed` matrix."""
    if transposed:
        return split_region(get_full_region(shape), (math.isqrt(CHUNK_ELEMENTS),) * 2)
    size = [CHUNK_ELEMENTS // max(1, stride) for stride in get_row_major_strides(shape)]
    return split_region(get_full_region(shape), tuple(max(1, length) for length in size))


def split_at_blocks(region: Region, extents: Shape) -> Iterator[Region]:
    """Yields subregions that, along each axis, either start at a block boundary or stay inside one block."""
    ranges_by_axis = []
    for start, size, extent in zip(*region, extents, strict=True):
        head_size = min(size, -start % extent)
        head_and_tail = (start, head_size), (start + head_size, size - head_size)
        ranges_by_axis.append([(offset, length) for offset, length in head_and_tail if length])
    return (Region(*zip(*ranges, strict=True)) for ranges in itertools.product(*ranges_by_axis))


@dataclass(frozen=True)
class ChunkLayout:
    scheme: Scheme
    geometry: Geometry
    aligned_region_shape: Shape
    chunk_shape: Shape

    def iter_chunks(self, shape: Shape) -> Iterator[Region]:
        for aligned_region in split_region(get_full_region(shape), self.aligned_region_shape):
            yield from split_region(aligned_region, self.chunk_shape)

    def get_data_region(self, chunk: Region) -> Region:
        start = list(chunk.start)
        start[self.geometry.packed_axis] //= self.scheme.codes_per_word
        return Region(tuple(start), compute_geometry(self.scheme, chunk.size).data_shape)

    def get_scales_region(self, chunk: Region) -> Region:
        start = tuple(offset // extent for offset, extent in zip(chunk.start, self.geometry.extents, strict=True))
        return Region(start, compute_geometry(self.scheme, chunk.size).scales_shape)


@lru_cache(maxsize=4096)
def get_chunk_layout(
    scheme: Scheme, shape: Shape, transposed: bool = False, max_elements: int = CHUNK_ELEMENTS
) -> ChunkLayout:
    """A `transposed` matrix gets tall chunks, because its columns are contiguous in the file."""
    geometry = compute_geometry(scheme, shape)
    shape = tuple(max(size, 1) for size in shape)
    alignments = list(map(min, shape, geometry.alignments))

    region_shape, contiguous_elements = list(alignments), 1
    for axis in reversed(range(len(shape))):
        multiple = ceil_div(min(_MIN_CONTIGUOUS_ELEMENTS, max_elements), contiguous_elements * alignments[axis])
        region_shape[axis] = min(shape[axis], multiple * alignments[axis])
        contiguous_elements *= region_shape[axis]
        if region_shape[axis] < shape[axis]:
            break
    for axis in sorted(range(len(shape)), reverse=not transposed):
        max_extent = get_max_aligned_extent(region_shape, axis, alignments[axis], max_elements)
        region_shape[axis] = min(shape[axis], max(region_shape[axis], max_extent))

    chunk_shape = list(region_shape)
    for axis in range(len(shape)):
        # An axis that holds a single block can be split anywhere between words.
        if region_shape[axis] <= geometry.extents[axis]:
            max_extent = get_max_aligned_extent(chunk_shape, axis, geometry.word_extents[axis], max_elements)
            chunk_shape[axis] = min(chunk_shape[axis], max_extent)
    if math.prod(chunk_shape) > _MAX_CHUNK_FACTOR * max(max_elements, CHUNK_ELEMENTS):
        raise SchemeError(
            f"a block of extents {list(geometry.extents)} exceeds the chunk size, so its extent on the packed axis "
            f"must be a multiple of {scheme.codes_per_word}, got {geometry.extents[geometry.packed_axis]}"
        )
    return ChunkLayout(scheme, geometry, tuple(region_shape), tuple(chunk_shape))
