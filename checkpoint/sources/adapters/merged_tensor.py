"""The `TensorReader` that adds low-rank updates to another reader's values."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quantmill.checkpoint.storage.chunking import Region
from quantmill.checkpoint.storage.stored_tensors import StoredTensor
from quantmill.checkpoint.storage.tensor_reader import ReadContext, TensorReader
from quantmill.formats.geometry import Shape

_FLOAT64_PRECISION = 53


@dataclass(frozen=True)
class LowRankUpdate:
    """`scaling * lora_b @ lora_a`, or a range of its rows, added to `region` of a tensor."""

    # [expert_count * rank, in_features], followed by the kernel size for a convolution.
    lora_a: StoredTensor
    # [out_features, rank * expert_count].
    lora_b: StoredTensor
    scaling: float
    # In fused experts, it has a leading axis of size 1.
    region: Region
    # Whether the tensor has the input axis before the output axis.
    is_transposed: bool = False
    first_output: int = 0
    expert_index: int = 0
    expert_count: int = 1

    def compute_delta(self, context: ReadContext, region: Region) -> Tensor:
        """Returns the float32 update of `region`, which is inside `self.region`."""
        axis_count, order = len(self.lora_a.shape), -1 if self.is_transposed else 1
        offsets = tuple(map(int.__sub__, region.start, self.region.start))
        (row, *input_start), (row_count, *input_size) = (axes[-axis_count:][::order] for axes in (offsets, region.size))
        rank = self.lora_a.shape[0] // self.expert_count
        a_region = Region((self.expert_index * rank, *input_start), (rank, *input_size))
        b_region = Region((self.first_output + row, *[0] * (axis_count - 1)), (row_count, *self.lora_b.shape[1:]))
        lora_a = _read_matrix(context, self.lora_a, a_region).T
        lora_b = _read_matrix(context, self.lora_b, b_region)[:, self.expert_index :: self.expert_count]
        left, right = map(_round_to_fixed_point, (lora_b, lora_a)[::order])
        # Adding 0.0 removes negative zeros, whose sign depends on the matmul kernel.
        return (left @ right.T).float().mul_(self.scaling).add_(0.0).view(region.size)


@dataclass(frozen=True)
class MergedTensor:
    """`base`, converted to `dtype`, plus `updates`. It is computed on the CPU, so every device gets the same values."""

    base: TensorReader
    dtype: torch.dtype
    updates: tuple[LowRankUpdate, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def nbytes(self) -> int:
        return self.base.nbytes

    @property
    def is_transposed(self) -> bool:
        return self.base.is_transposed

    def iter_chunks(self, context: ReadContext, transposed: bool) -> Iterator[Region]:
        return self.base.iter_chunks(context, transposed)

    def read_region(self, context: ReadContext, region: Region, dtype: torch.dtype) -> Tensor:
        values = context.read_values(self.base, region).to(self.dtype)
        for update in self.updates:
            if overlap := _intersect_regions(region, update.region):
                view = values[overlap.get_slices(region.start)]
                view.copy_(update.compute_delta(context, overlap).add_(view))
        return values


def _read_matrix(context: ReadContext, stored: StoredTensor, region: Region) -> Tensor:
    return context.files.read_region(stored, region, torch.empty(region.size, dtype=stored.dtype)).flatten(1)


def _round_to_fixed_point(factor: Tensor) -> Tensor:
    """Rounds each row to so few bits below its amax that a float64 dot product of two such rows is exact.

    An exact sum does not depend on its order, and so neither on the chunk's shape, the thread count nor the BLAS.
    Rank 32 keeps 24 bits, as float32 does.
    """
    bit_count = (_FLOAT64_PRECISION - (factor.shape[1] - 1).bit_length()) // 2
    factor = factor.double()
    exponents = torch.frexp(factor.abs().amax(1, keepdim=True)).exponent.long() - bit_count
    # The power of two is built from its bits, because `pow` is not exact on every platform.
    step = ((exponents.clamp(min=-1022) + 1023) << 52).view(torch.float64)
    return (factor / step).round_().mul_(step)


def _intersect_regions(first: Region, second: Region) -> Region | None:
    start = tuple(map(max, first.start, second.start))
    ends = map(min, map(int.__add__, *first), map(int.__add__, *second))
    size = tuple(map(int.__sub__, ends, start))
    return Region(start, size) if min(size) > 0 else None
