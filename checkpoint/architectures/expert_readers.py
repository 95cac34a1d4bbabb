"""`TensorReader`s that present fused experts as separate matrices, and separate matrices as fused experts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quantmill.checkpoint.storage.chunking import Region, iter_chunks
from quantmill.checkpoint.storage.tensor_reader import ReadContext, TensorReader
from quantmill.formats.geometry import Shape


@dataclass(frozen=True)
class ExpertMatrix:
    """One expert's projection, as [out_features, in_features], inside a tensor that holds all experts."""

    fused: TensorReader
    expert_index: int
    output_offset: int
    shape: Shape
    # Whether `fused` is [experts, in_features, out_features].
    is_transposed: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.fused.dtype

    @property
    def nbytes(self) -> int:
        return self.fused.nbytes * math.prod(self.shape) // math.prod(self.fused.shape)

    def iter_chunks(self, context: ReadContext, transposed: bool) -> Iterator[Region]:
        return iter_chunks(self.shape, transposed)

    def read_region(self, context: ReadContext, region: Region, dtype: torch.dtype) -> Tensor:
        order = -1 if self.is_transposed else 1
        start = (self.output_offset + region.start[0], region.start[1])
        fused_region = Region((self.expert_index, *start[::order]), (1, *region.size[::order]))
        values = context.read_values(self.fused, fused_region, dtype)[0]
        if not self.is_transposed:
            return values
        return context.buffers.get_buffer("expert matrix", region.size, values.dtype).copy_(values.T)


@dataclass(frozen=True)
class ExpertStack:
    """Separate projections as one 3-D tensor. A region to read must be inside one projection."""

    # For each expert, the projections that are concatenated along `out_features`.
    matrices: list[list[TensorReader]]
    # Whether the shape is [experts, in_features, out_features].
    input_axis_first: bool
    is_transposed = False

    @property
    def shape(self) -> Shape:
        out_features, in_features = self.matrices[0][0].shape
        return len(self.matrices), *self._orient_axes((out_features * len(self.matrices[0]), in_features))

    @property
    def dtype(self) -> torch.dtype:
        return self.matrices[0][0].dtype

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for projections in self.matrices for matrix in projections)

    def iter_chunks(self, context: ReadContext, transposed: bool) -> Iterator[Region]:
        for expert_index, projections in enumerate(self.matrices):
            for index, matrix in enumerate(projections):
                for (row, column), size in matrix.iter_chunks(context, transposed=self.input_axis_first):
                    start = self._orient_axes((index * matrix.shape[0] + row, column))
                    yield Region((expert_index, *start), (1, *self._orient_axes(size)))

    def read_region(self, context: ReadContext, region: Region, dtype: torch.dtype) -> Tensor:
        expert_index, (output_offset, column) = region.start[0], self._orient_axes(region.start[1:])
        index, row = divmod(output_offset, self.matrices[0][0].shape[0])
        matrix_region = Region((row, column), self._orient_axes(region.size[1:]))
        values = context.read_values(self.matrices[expert_index][index], matrix_region, dtype)
        stack = context.buffers.get_buffer("expert stack", region.size, dtype)
        return stack.copy_(values.T if self.input_axis_first else values)

    def _orient_axes(self, pair: Shape) -> Shape:
        """Converts between the axis order of a projection and that of the stack."""
        return pair[::-1] if self.input_axis_first else pair
