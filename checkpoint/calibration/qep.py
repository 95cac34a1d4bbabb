"""Step 4, quantization error propagation (QEP): moves a weight so that it compensates the error of earlier layers.

The full least-squares step would overfit the calibration data. It is computed on each half of the tokens, and the
fraction on which the halves agree is applied.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantmill.checkpoint.calibration.execution.lockstep import LayerInputs
from quantmill.checkpoint.calibration.hessian import HessianStatistics, compute_clipping_factors

_MAX_ERROR_MEDIAN_MULTIPLE = 3


@dataclass(frozen=True)
class PropagatedError:
    """The covariance between a layer's inputs and the error of its inputs or its outputs, for each half."""

    statistics: HessianStatistics
    # [2, in_features, error features], whitened with the Hessian's Cholesky factor.
    half_covariances: Tensor
    is_output_error: bool

    @classmethod
    def from_inputs(
        cls, statistics: HessianStatistics, inputs: list[LayerInputs], weight: Tensor | None
    ) -> "PropagatedError | None":
        """With the `weight` of a layer that adds to the residual stream, the error of that stream is included."""
        errors = []
        for (x, reference_x, residuals), token_weights in zip(inputs, statistics.token_weights, strict=True):
            if reference_x is None:
                return None
            error = reference_x - x
            if weight is not None and residuals:
                error = (residuals[1] - residuals[0]).addmm_(error, weight.T)
            errors.append(error.mul_(token_weights))
        clipping_factors = compute_clipping_factors(errors, _MAX_ERROR_MEDIAN_MULTIPLE)
        covariances = statistics.hessian.new_zeros(2, len(statistics.hessian), errors[0].shape[1])
        for batch, error, *factors in zip(inputs, errors, statistics.token_weights, clipping_factors, strict=True):
            halves = batch.activations.tensor_split(2), error.mul_(factors[0] * factors[1]).tensor_split(2)
            for covariance, x_half, error_half in zip(covariances, *halves, strict=True):
                # This term is small, so the activations' dtype is precise enough.
                covariance += x_half.T @ error_half
        whitened = torch.linalg.solve_triangular(
            statistics.cholesky_factor, covariances[:, statistics.column_order], upper=False
        )
        return cls(statistics, whitened, weight is not None and inputs[0].residuals is not None)

    def compute_correction(self, weight: Tensor, gradient_covariance: Tensor | None) -> Tensor:
        """Returns the update of the float32 `weight`. `gradient_covariance` is G, as diagonal blocks."""
        first, second = self.half_covariances if self.is_output_error else self.half_covariances @ weight.T

        def compute_inner_product(left: Tensor, right: Tensor) -> Tensor:
            if gradient_covariance is not None:
                right = (gradient_covariance @ right.T.reshape(*gradient_covariance.shape[:2], -1)).flatten(0, 1).T
            return (left * right).sum()

        # Each half's own step is twice its term, so their mean is `total`.
        total = first + second
        agreement = 4 * compute_inner_product(first, second) / compute_inner_product(total, total)
        step = torch.linalg.solve_triangular(self.statistics.cholesky_factor.T, total, upper=True)
        correction: Tensor = step[self.statistics.column_order.argsort()].T * agreement.clamp(0, 1)
        # The agreement is NaN if there is no error to compensate.
        return correction if correction.isfinite().all() else torch.zeros_like(weight)
