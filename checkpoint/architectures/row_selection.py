"""A `TensorReader` for a parameter that transformers' loader assembles from rows of stored tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantmill.checkpoint.architectures.structure import RowRange
from quantmill.checkpoint.storage.chunking import Region, iter_chunks
from quantmill.checkpoint.storage.tensor_reader import ReadContext, TensorReader
from quantmill.formats.geometry import Shape


@dataclass(frozen=True)
class RowSelection:
    sources: dict[str, TensorReader]
    ranges: list[RowRange]
    is_transposed = False

    @property
    def shape(self) -> Shape:
        return sum(rows.row_count for rows in self.ranges), *next(iter(self.sources.values())).shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.sources.values())).dtype

    @property
    def nbytes(self) -> int:
        sources = ((self.sources[rows.tensor_name], rows.row_count) for rows in self.ranges)
        return sum(source.nbytes * row_count // source.shape[0] for source, row_count in sources)

    def iter_chunks(self, context: ReadContext, transposed: bool) -> Iterator[Region]:
        return iter_chunks(self.shape, transposed)

    def read_region(self, context: ReadContext, region: Region, dtype: torch.dtype) -> Tensor:
        values = context.buffers.get_buffer("row selection", region.size, self.dtype)
        # The row of `values` at which the range starts.
        offset = -region.start[0]
        for name, start, row_count in self.ranges:
            first, end = max(offset, 0), min(offset + row_count, len(values))
            if first < end:
                rows = Region((start + first - offset, *region.start[1:]), (end - first, *region.size[1:]))
                values[first:end] = context.read_values(self.sources[name], rows)
            offset += row_count
        return values


def assemble_parameters(
    tensors: Mapping[str, TensorReader], row_sources: Mapping[str, list[RowRange]]
) -> dict[str, TensorReader]:
    """Replaces the tensors that the loader would split or concatenate with the resulting parameters."""
    consumed_names = {rows.tensor_name for ranges in row_sources.values() for rows in ranges}
    return {name: tensor for name, tensor in tensors.items() if name not in consumed_names} | {
        name: RowSelection({rows.tensor_name: tensors[rows.tensor_name] for rows in ranges}, ranges)
        for name, ranges in row_sources.items()
    }
