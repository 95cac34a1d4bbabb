"""Step 6, cross-layer equalization: scales a layer's columns, and folds the reciprocals into their producer.

A column shares its block's scale, so scaling it up makes its own rounding finer and that of the other columns coarser.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from quantmill.checkpoint.calibration.execution.streamed_linear import StreamedLinear
from quantmill.checkpoint.calibration.execution.wiring import ScaleFold
from quantmill.ops.tensor import QuantizedTensor

_MAX_SCALE, _ITERATION_COUNT = 4.0, 4
# A block's scale is modeled as the p-norm of its weights, which is a smooth approximation of their amax.
_NORM_ORDER = 6


def can_absorb_row_scales(layer: StreamedLinear) -> bool:
    """Whether each row has its own stored scales, in a type that is precise enough to be divided after rounding."""
    return layer.problem.scheme.scale in ("bf16", "f32") and layer.problem.geometry.extents[0] == 1


def divide_rows(quantized: QuantizedTensor, row_scales: Tensor) -> QuantizedTensor:
    scales = (quantized.scales / row_scales[:, None]).clamp_(min=quantized.scheme.scale_floor)
    return replace(quantized, scales=scales.to(quantized.scales.dtype))


def compute_column_scales(weight: Tensor, row_costs: Tensor, column_costs: Tensor, block_size: int) -> Tensor:
    """Minimizes the expected rounding loss by fixed-point iteration.

    A block of one row contributes `row_cost * amax(weight * scales)² * sum(column_costs / scales²)`. At the minimum,
    each column has the same fraction of both factors.
    """

    def split_blocks(values: Tensor) -> Tensor:
        return torch.unflatten(nn.functional.pad(values, (0, -values.shape[-1] % block_size)), -1, (-1, block_size))

    is_column, costs = split_blocks(torch.ones_like(column_costs)), split_blocks(column_costs / column_costs.max())
    magnitudes, tiny = split_blocks(weight).abs(), torch.finfo().tiny
    block_amax = magnitudes.amax(dim=-1, keepdim=True).clamp_(min=tiny)
    powers = magnitudes.div_(block_amax).clamp_(min=1e-3).pow_(_NORM_ORDER).mul_(is_column)
    block_costs = (block_amax[..., 0] / block_amax.max()).square() * (row_costs / row_costs.max())[:, None]
    scales = torch.ones_like(costs)
    for _ in range(_ITERATION_COUNT):
        power_sums = torch.einsum("rbc,bc->rb", powers, scales**_NORM_ORDER)
        row_factors = block_costs * power_sums ** (2 / _NORM_ORDER - 1)
        amax_terms = torch.einsum("rbc,rb->bc", powers, row_factors)
        logarithms = (costs.clamp(min=tiny).log() - amax_terms.clamp(min=tiny).log()) * is_column / (_NORM_ORDER + 2)
        logarithms -= logarithms.sum(dim=1, keepdim=True) / is_column.sum(dim=1, keepdim=True)
        scales = logarithms.exp().clamp_(1 / _MAX_SCALE, _MAX_SCALE)
    return scales.flatten()[: weight.shape[1]]


def fit_scales_to_producer(
    column_scales: Tensor, max_scales: Tensor, fold: ScaleFold, stored_dtype: torch.dtype | None
) -> Tensor:
    """Returns one scale for each output of the producer. `stored_dtype` is that of a norm's weight, or None."""

    def reduce_columns(values: Tensor, reduction: str) -> Tensor:
        empty = values.new_empty(fold.scale_count)
        return empty.scatter_reduce(0, fold.scale_indices, values, reduction, include_self=False)

    scales = reduce_columns(column_scales.log(), "mean").exp().minimum(reduce_columns(max_scales, "amin"))
    if stored_dtype is None:
        return scales
    # With these scales, dividing the norm's weight causes no rounding error.
    original = fold.vectors[0].float()
    exact_scales = original / (original / scales).to(stored_dtype).float()
    return torch.where(exact_scales.isfinite() & (exact_scales > 0), exact_scales, 1.0)
