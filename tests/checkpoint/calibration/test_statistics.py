"""The steps that operate on matrices: the Hessian, the Fisher samples, error propagation and equalization."""

import pytest
import torch

import quantmill as qm
from quantmill.checkpoint.calibration.equalization import compute_column_scales
from quantmill.checkpoint.calibration.execution.lockstep import LayerInputs
from quantmill.checkpoint.calibration.fisher import sample_logit_gradients
from quantmill.checkpoint.calibration.hessian import HessianStatistics, UnusableInputsError
from quantmill.checkpoint.calibration.qep import PropagatedError
from quantmill.checkpoint.calibration.self_calibration import cut_short_sequences

from tests.support.models import compute_relative_error


def generate_matrix(row_count, column_count, seed=0):
    return torch.randn(row_count, column_count, generator=torch.Generator().manual_seed(seed))


def test_hessian_is_the_damped_covariance_of_clipped_tokens():
    x = generate_matrix(6000, 300)
    x[::100] *= 1000
    clipped = torch.renorm(x.double(), 2, 0, x.norm(dim=1).median())
    expected = clipped.T @ clipped
    expected += torch.diag(0.01 * expected.diagonal().mean() + 0.01 * expected.diagonal())
    assert compute_relative_error(HessianStatistics.from_activations(list(x.split(2500))).hessian, expected) < 1e-5


@pytest.mark.parametrize("x", [generate_matrix(3, 64), generate_matrix(99, 64).index_fill(1, torch.tensor([7]), 0)])
def test_hessian_is_positive_definite_with_few_tokens_or_dead_columns(x):
    assert HessianStatistics.from_activations([x]).get_conditional_variances().min() > 0


@pytest.mark.parametrize(("factor", "reason"), [(0, "all zero"), (1e30, "not finite"), (torch.nan, "not finite")])
def test_unusable_inputs_raise_with_the_reason(factor, reason):
    with pytest.raises(UnusableInputsError, match=reason):
        HessianStatistics.from_activations([generate_matrix(99, 64) * factor])


def test_covariance_of_logit_gradients_is_the_fisher_matrix():
    logits = generate_matrix(1, 8)
    gradients = sample_logit_gradients(logits.expand(50_000, -1), torch.Generator().manual_seed(0))
    expected = torch.autograd.functional.hessian(lambda x: x.logsumexp(0), logits[0])
    assert compute_relative_error(gradients.T @ gradients / len(gradients), expected) < 0.02


def compute_correction(inputs, weight, gradient_covariance=None):
    statistics = HessianStatistics.from_activations([inputs.activations])
    return PropagatedError.from_inputs(statistics, [inputs], weight).compute_correction(weight, gradient_covariance)


@pytest.mark.parametrize("gradient_covariance", [None, torch.eye(8).repeat(2, 1, 1) + 0.5])
def test_correction_compensates_systematic_errors_of_inputs_and_residual_stream(gradient_covariance):
    x, weight, drift = generate_matrix(4000, 32), generate_matrix(16, 32, 1), generate_matrix(16, 32, 2) / 10
    correction = compute_correction(LayerInputs(x, 1.1 * x), weight, gradient_covariance)
    assert compute_relative_error(correction, weight / 10) < 0.05
    residual = generate_matrix(4000, 16, 3)
    correction = compute_correction(LayerInputs(x, 1.1 * x, (residual, residual + x @ drift.T)), weight)
    assert compute_relative_error(correction, weight / 10 + drift) < 0.05


def test_correction_ignores_errors_that_are_independent_of_the_inputs():
    x, noise, weight = generate_matrix(256, 64), generate_matrix(256, 64, 1), generate_matrix(64, 64, 2)
    least_squares_step = torch.linalg.lstsq(x, noise @ weight.T).solution
    assert compute_correction(LayerInputs(x, x + noise), weight).norm() < 0.1 * least_squares_step.norm()
    assert not compute_correction(LayerInputs(x, x), weight).any()


def test_column_scales_lower_the_weighted_rounding_error():
    weight = generate_matrix(256, 80) * (generate_matrix(1, 80, 1) / 2).exp()
    column_costs = generate_matrix(1, 80, 2)[0].exp()

    def compute_loss(scales):
        error = qm.dequantize(qm.quantize(weight * scales, "int4,block=32", "search")) / scales - weight
        return (error.square() * column_costs).sum()

    assert compute_loss(compute_column_scales(weight, torch.ones(256), column_costs, 32)) < 0.7 * compute_loss(1)


def test_short_sequences_cover_the_text_and_start_with_the_prefix():
    tokens = torch.arange(92 * 256).view(92, 256)
    windows = cut_short_sequences(tokens, [])
    assert windows.shape == (256, 4)
    assert (windows[0, 0], windows[-1, -1]) == (0, tokens[-1, -1])
    assert cut_short_sequences(tokens, [7])[0].tolist() == [7, 0, 1, 2]
