"""YAQA: rounds a weight so that its error E minimizes tr(Eᵀ G E H), with error feedback along both axes.

H is the covariance of the layer's inputs, and G that of the gradients at its outputs. Factoring each as U D Uᵀ, with U
unit upper triangular, turns the loss into a weighted sum of squares, which `backends.feedback` minimizes greedily.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantmill.backends.feedback import (
    FeedbackBuffers,
    FeedbackProblem,
    get_block_cols,
    has_searched_scales,
    run_wavefront,
)
from quantmill.backends.problem import get_problem
from quantmill.backends.scaling import compute_global_scale
from quantmill.backends.subnormals import preserve_subnormals
from quantmill.formats.errors import TensorError
from quantmill.formats.geometry import ceil_div
from quantmill.formats.scheme import Scheme
from quantmill.formats.search import MAX_FEEDBACK_TILE_EDGE
from quantmill.ops.quantization import quantize
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.selection import REGISTRY


class _ColumnFactorization(NamedTuple):
    # The columns in rounding order, including those that pad the last block.
    order: Tensor
    factor: Tensor
    importance: Tensor


class FactoredHessian:
    """A damped Hessian that keeps its latest factorization, for the layers that share an input."""

    def __init__(self, hessian: Tensor) -> None:
        self.hessian = hessian
        self._cache: dict[tuple[int, bool], _ColumnFactorization] = {}

    def get_factorization(self, scheme: Scheme) -> _ColumnFactorization:
        key = (get_block_cols(scheme), has_searched_scales(scheme))
        if key not in self._cache:
            self._cache.clear()
            self._cache[key] = _factor_columns(self.hessian, *key)
        return self._cache[key]


@preserve_subnormals
@torch.no_grad()
def quantize_with_feedback(
    weight: Tensor,
    hessian: Tensor | FactoredHessian,
    gradient_covariance: Tensor | None,
    scheme: Scheme,
    global_scale: float | None,
    backend: str | None,
) -> QuantizedTensor:
    """Quantizes the float32 `weight` [out_features, in_features]. Its zeros stay zero, so sparsity is preserved.

    `hessian` and `gradient_covariance` are float32 and damped. The latter is [out_features, out_features], None for the
    identity, or [blocks, size, size] for the blocks along its diagonal, of which the last may be padded.
    Raises torch.linalg.LinAlgError if either is not finite and positive definite.
    """
    hessian = hessian if isinstance(hessian, FactoredHessian) else FactoredHessian(hessian)
    _validate_shapes(weight, hessian.hessian, gradient_covariance)
    (out_features, in_features), is_searched = weight.shape, has_searched_scales(scheme)
    column_order, column_factor, importance = hessian.get_factorization(scheme)
    row_order, row_factor = _factor_rows(gradient_covariance, weight)
    if scheme.two_level and global_scale is None:
        global_scale = compute_global_scale(weight.nan_to_num().abs().max().item(), scheme, "search")
    # This also rejects a weight that is not finite or exceeds the range of the scales.
    initial = (
        quantize(weight, scheme, global_scale=global_scale, backend=backend)
        if is_searched
        else quantize(
            weight, scheme, "search", importance=hessian.hessian.diagonal(), global_scale=global_scale, backend=backend
        )
    )
    stored_global_scale = weight.new_ones(1) if initial.global_scale is None else initial.global_scale.reshape(1)
    problem = _plan_tiles(scheme, len(row_factor), row_factor.shape[1], len(column_order))
    shape = (problem.group_count, problem.row_count, problem.col_count)

    padding = (0, len(column_order) - in_features, 0, len(row_order) - out_features)
    errors = _select_entries(pad(weight, padding) if any(padding) else weight, row_order, column_order).view(shape)
    if is_searched:
        scales = weight.new_empty((*shape[:2], problem.col_count // problem.block_cols))
    else:
        block_rows, block_cols = get_problem(scheme, weight.shape, weight.dtype).geometry.extents
        scale_rows = row_order.clamp(max=out_features - 1) // block_rows
        scale_cols = column_order.clamp(max=in_features - 1) // block_cols
        scales = _select_entries(initial.scales.float() * stored_global_scale, scale_rows, scale_cols).view(shape)
    values = torch.zeros_like(errors)
    buffers = FeedbackBuffers(
        errors, errors.clone(), values, scales, stored_global_scale, row_factor, column_factor, importance
    )
    run_wavefront(REGISTRY.select_feedback_kernel(scheme, weight.device, backend), problem, buffers)
    del errors, buffers

    row_indices = row_order.argsort()[:out_features]
    # Adding zero clears the sign of a negative zero, which depends on the kernel.
    rounded = _select_entries(values.flatten(0, 1), row_indices, column_order.argsort()[:in_features]).add_(0.0)
    if is_searched:
        scales = _select_entries(scales.flatten(0, 1), row_indices, column_order[:: problem.block_cols].argsort())
    return quantize(
        rounded, scheme, scales=scales if is_searched else initial.scales, global_scale=global_scale, backend=backend
    )


def _validate_shapes(weight: Tensor, hessian: Tensor, gradient_covariance: Tensor | None) -> None:
    out_features, in_features = weight.shape
    if hessian.shape != (in_features, in_features):
        raise TensorError(f"hessian has the shape {list(hessian.shape)}, but the weight has {in_features} columns")
    if gradient_covariance is not None:
        size = gradient_covariance.shape[-1]
        if gradient_covariance.shape not in ((out_features, out_features), (ceil_div(out_features, size), size, size)):
            raise TensorError(
                f"gradient_covariance has the shape {list(gradient_covariance.shape)}, "
                f"but the weight has {out_features} rows"
            )


def _plan_tiles(scheme: Scheme, group_count: int, row_count: int, col_count: int) -> FeedbackProblem:
    block_cols = get_block_cols(scheme)
    tile_cols = MAX_FEEDBACK_TILE_EDGE // block_cols * block_cols
    return FeedbackProblem(scheme, group_count, row_count, col_count, min(row_count, MAX_FEEDBACK_TILE_EDGE), tile_cols)


def _factor_columns(hessian: Tensor, block_cols: int, keeps_blocks_contiguous: bool) -> _ColumnFactorization:
    """Orders the blocks, and the columns within each, by descending diagonal: later ones compensate earlier ones."""
    in_features, col_count = len(hessian), ceil_div(len(hessian), block_cols) * block_cols
    diagonal = pad(hessian.diagonal(), (0, col_count - in_features))
    blocks = diagonal.view(-1, block_cols if keeps_blocks_contiguous else 1)
    block_order = blocks.sum(dim=1).argsort(descending=True, stable=True)
    order = blocks[block_order].argsort(dim=1, descending=True, stable=True) + block_order[:, None] * blocks.shape[1]
    lower, pivots = _factor_in_order(_pad_covariance(hessian[None], in_features, col_count), order.view(1, -1))
    # Row block b of Uᵀ has the coefficients of block b. See FeedbackBuffers.column_factor.
    block_rows = lower.view(-1, block_cols, col_count)
    diagonal_blocks = _get_diagonal_blocks(block_rows)
    identity = torch.eye(block_cols, dtype=hessian.dtype, device=hessian.device)
    decoupled = torch.linalg.solve_triangular(diagonal_blocks, identity, upper=False, unitriangular=True) @ block_rows
    _get_diagonal_blocks(decoupled).copy_(diagonal_blocks)
    importance = (pivots[0] / pivots.max()).square_().clamp_(min=torch.finfo(pivots.dtype).tiny)
    return _ColumnFactorization(order.flatten(), decoupled.view(col_count, col_count).T.contiguous(), importance)


def _factor_rows(covariance: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows in rounding order, including those that pad the last group, and each group's Uᵀ."""
    out_features = len(weight)
    if covariance is None:
        group_count = ceil_div(out_features, MAX_FEEDBACK_TILE_EDGE)
        size = ceil_div(out_features, group_count)
        return torch.arange(group_count * size, device=weight.device), weight.new_zeros((group_count, size, size))
    size = covariance.shape[-1]
    groups = _pad_covariance(covariance.reshape(-1, size, size), out_features, size)
    order = groups.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    return _flatten_order(order), _factor_in_order(groups, order)[0]


def _flatten_order(order: Tensor) -> Tensor:
    """Converts indices within each group, as [groups, size], to indices into the concatenated groups."""
    return (order + torch.arange(len(order), device=order.device)[:, None] * order.shape[1]).flatten()


def _pad_covariance(groups: Tensor, feature_count: int, size: int) -> Tensor:
    """Returns [groups, size, size], in which the features from `feature_count` on are independent of all others."""
    if len(groups) * size == feature_count:
        return groups
    padded, last_size = pad(groups, (0, size - groups.shape[-1]) * 2), feature_count - (len(groups) - 1) * size
    padded[-1, last_size:] = padded[-1, :, last_size:] = 0
    padded[-1].diagonal()[last_size:] = groups[-1].diagonal()[:last_size].min()
    return padded


def _factor_in_order(covariances: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the row-major Uᵀ and the square root of D for each of `covariances`, permuted by its row of `order`."""
    # The Cholesky factor in reverse order is U √D, so no matrix is inverted.
    reverse_order, shape = order.flip(1), covariances.shape
    permuted = covariances.flatten(0, 1).index_select(0, _flatten_order(reverse_order)).view(shape)
    permuted = permuted.gather(2, reverse_order[:, None].expand(shape))
    factor = torch.linalg.cholesky(permuted)
    del permuted
    lower = factor.mT.flip(1, 2).contiguous()
    pivots = lower.diagonal(dim1=1, dim2=2).clone()
    if not pivots.isfinite().all():
        raise torch.linalg.LinAlgError("the covariance is not finite")  # type: ignore[attr-defined]
    return lower.div_(pivots[:, :, None]), pivots


def _get_diagonal_blocks(block_rows: Tensor) -> Tensor:
    """Returns a view of the diagonal blocks of a square matrix that has the shape [blocks, block_cols, cols]."""
    return torch.unflatten(block_rows, 2, block_rows.shape[:2]).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _select_entries(matrix: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """Returns `matrix[rows][:, cols]`, in a fraction of the time of advanced indexing."""
    return matrix.index_select(0, rows).gather(1, cols.expand(len(rows), -1))
