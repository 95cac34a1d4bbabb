"""A transform that multiplies a tensor by one factor for each index of an axis."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quantmill.checkpoint.storage.chunking import Region
from quantmill.checkpoint.storage.tensor_reader import ReadContext, TensorReader
from quantmill.formats.geometry import Shape


@dataclass(frozen=True, eq=False)
class ScaledTensor:
    source: TensorReader
    axis: int
    # float32, on the CPU.
    factors: Tensor

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    @property
    def is_transposed(self) -> bool:
        return self.source.is_transposed

    def iter_chunks(self, context: ReadContext, transposed: bool) -> Iterator[Region]:
        return self.source.iter_chunks(context, transposed)

    def read_region(self, context: ReadContext, region: Region, dtype: torch.dtype) -> Tensor:
        values = self.source.read_region(context, region, dtype)
        factors = self.factors[region.get_slices()[self.axis]].to(values.device)
        return (values * factors.view(-1, *(1,) * (values.ndim - 1 - self.axis))).to(values.dtype)
