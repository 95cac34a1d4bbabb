"""Step 3: H, the covariance of a layer's inputs in the quantized model."""

from dataclasses import dataclass

import torch
from torch import Tensor

# As fractions of the diagonal's mean, and of each of its entries.
_MEAN_DAMPING, _MIN_ENTRY_DAMPING = 0.01, 0.01
_MIN_QUADRANT_SIZE = 128


class UnusableInputsError(Exception):
    """A layer cannot be calibrated on its input activations. The message is the report's `fell_back` value."""


@dataclass(frozen=True)
class HessianStatistics:
    # The damped sum of `x xᵀ` over the weighted tokens.
    hessian: Tensor
    # For each batch, the [tokens, 1] factors that clip each token's norm to the median.
    token_weights: list[Tensor]
    # The columns by ascending diagonal, and the Cholesky factor of `hessian` in that order.
    column_order: Tensor
    cholesky_factor: Tensor

    @classmethod
    def from_activations(cls, batches: list[Tensor]) -> "HessianStatistics":
        """Each batch is [tokens, in_features]. A first token can be 100 times larger than the others."""
        token_weights, in_features = compute_clipping_factors(batches, 1), batches[0].shape[1]
        hessian = batches[0].new_zeros(in_features, in_features, dtype=torch.float32)
        for x, weights in zip(batches, token_weights, strict=True):
            add_gram_matrix(hessian, x * weights)
        if not (hessian.diagonal().sum().isfinite() and all(weights.all() for weights in token_weights)):
            raise UnusableInputsError("its inputs are not finite")
        if not hessian.diagonal().any():
            raise UnusableInputsError("its inputs are all zero")
        # With few tokens for each feature, most of the measured correlations are noise.
        features_per_token = in_features / sum(map(len, batches))
        add_damping(hessian, max(_MIN_ENTRY_DAMPING, min(2 * features_per_token**2, features_per_token / 2)))
        order = hessian.diagonal().argsort(stable=True)
        factor, error_code = torch.linalg.cholesky_ex(hessian[order][:, order])
        if error_code:
            raise UnusableInputsError("its inputs' covariance is singular")
        return cls(hessian, token_weights, order, factor)

    def get_conditional_variances(self) -> Tensor:
        """Returns the cost of an error in each column, after the less important columns have compensated it."""
        return self.cholesky_factor.diagonal().square()[self.column_order.argsort()]


def compute_clipping_factors(batches: list[Tensor], median_multiple: float) -> list[Tensor]:
    """Returns [tokens, 1] factors that limit the norm of each row to a multiple of the median nonzero norm."""
    norms = torch.cat([torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32) for x in batches])
    limit = norms[norms > 0].median() * median_multiple
    return list(torch.split(torch.where(norms > limit, limit / norms, 1.0), list(map(len, batches))))


def add_damping(covariance: Tensor, entry_fraction: float) -> Tensor:
    """Modifies and returns `covariance`, which is a matrix or a stack of diagonal blocks."""
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    diagonal.add_(_MEAN_DAMPING * diagonal.mean() + entry_fraction * diagonal)
    return covariance


def add_gram_matrix(total: Tensor, x: Tensor) -> None:
    """Adds `x.T @ x` to the symmetric `total`. A large one is computed from three of its quadrants."""
    half = x.shape[1] // 2
    if half < _MIN_QUADRANT_SIZE:
        total.addmm_(x.T, x)
        return
    left, right = x[:, :half], x[:, half:]
    add_gram_matrix(total[:half, :half], left)
    add_gram_matrix(total[half:, half:], right)
    total[:half, half:] = total[half:, :half].addmm_(right.T, left).T
