"""Reads and writes regions of stored tensors."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from quantmill.backends.layout import get_row_major_strides
from quantmill.checkpoint.storage.chunking import Region, get_full_region
from quantmill.checkpoint.storage.descriptor_pool import DescriptorPool
from quantmill.formats.geometry import Shape
from quantmill.ops.files.file_io import read_at_offset, translate_file_errors, view_as_bytes, write_at_offset
from quantmill.ops.files.safetensors_header import TensorSpec


@dataclass(frozen=True)
class TensorLocation(TensorSpec):
    path: Path
    offset: int
    # In elements, for a view that torch saved. None means row-major.
    strides: Shape | None = None


class TensorFiles(ExitStack):
    """Shares open files between threads. Files are not memory-mapped, so memory use is independent of their size."""

    def __init__(self) -> None:
        super().__init__()
        self._descriptors = DescriptorPool()
        self.callback(self._descriptors.close)

    def read_region(self, stored: TensorLocation, region: Region, target: Tensor) -> Tensor:
        if stored.strides is None:
            return self._read_ranges(stored, region, target)
        order, stored, region = _permute_to_file_order(stored, region)
        target.permute(order).copy_(self._read_ranges(stored, region, target.new_empty(region.size)))
        return target

    def write_region(self, stored: TensorLocation, region: Region, source: Tensor) -> None:
        """Lets an OSError propagate, so that the caller can report it under the output's final path."""
        with self._descriptors.open(stored.path, os.O_WRONLY) as descriptor:
            for offset, range_memory in _iter_contiguous_ranges(stored, region, view_as_bytes(source)):
                write_at_offset(descriptor, offset, range_memory)

    def _read_ranges(self, stored: TensorLocation, region: Region, target: Tensor) -> Tensor:
        with translate_file_errors("read", stored.path), self._descriptors.open(stored.path, os.O_RDONLY) as descriptor:
            for offset, range_memory in _iter_contiguous_ranges(stored, region, view_as_bytes(target)):
                read_at_offset(descriptor, offset, range_memory)
        return target


def read_tensor(stored: TensorLocation) -> Tensor:
    """Reads a small tensor in one call."""
    with TensorFiles() as files:
        return files.read_region(stored, get_full_region(stored.shape), torch.empty(stored.shape, dtype=stored.dtype))


def _get_strides(stored: TensorLocation) -> Shape:
    return stored.strides or get_row_major_strides(stored.shape)


def _permute_to_file_order(stored: TensorLocation, region: Region) -> tuple[list[int], TensorLocation, Region]:
    """Returns the axes by descending stride, and `stored` and `region` permuted into that order."""
    strides = _get_strides(stored)
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    shape, strides, start, size = (tuple(values[axis] for axis in order) for values in (stored.shape, strides, *region))
    return order, replace(stored, shape=shape, strides=strides), Region(start, size)


def _iter_contiguous_ranges(
    stored: TensorLocation, region: Region, memory: memoryview
) -> Iterator[tuple[int, memoryview]]:
    """Yields the file offset and the slice of `memory` for each part of `region` that is contiguous in the file."""
    strides = [stride * stored.dtype.itemsize for stride in _get_strides(stored)]
    outer_axis_count, length = len(strides), stored.dtype.itemsize
    while outer_axis_count and (strides[outer_axis_count - 1] == length or region.size[outer_axis_count - 1] == 1):
        outer_axis_count -= 1
        length *= region.size[outer_axis_count]
    base_offset = stored.offset + sum(map(int.__mul__, region.start, strides))
    offsets_by_axis = [
        [index * strides[axis] for index in range(region.size[axis])] for axis in range(outer_axis_count)
    ]
    for range_index, offsets in enumerate(itertools.product(*offsets_by_axis)):
        yield base_offset + sum(offsets), memory[range_index * length : (range_index + 1) * length]
