"""Tests of rounding with error feedback along both axes, against the definition of its loss."""

import pytest
import torch

import quantmill as qm
from quantmill.checkpoint.calibration import yaqa
from quantmill.checkpoint.calibration.yaqa import FactoredHessian, quantize_with_feedback
from quantmill.formats.errors import NonFiniteError, TensorError
from quantmill.formats.presets import PRESETS

from tests.support.helpers import assert_same_bits, assert_same_quantized, make_weights, mark_full_except

# Neither size is a multiple of a block or a tile.
ROWS, COLS = 150, 300
SCHEMES = [
    *PRESETS,
    "int4,block=32",
    "q4s,block=24,scale=f16",
    "q4f,block=256",
    pytest.param("q4f,block=32x1,packed_dim=1", marks=pytest.mark.full),
    "q8s",
    "q2f,block=16",
    "e2m1,block=16x16,scale=ue4m3,two_level=true",
]


def make_covariance(size, seed):
    """Returns a damped covariance with correlated features and a descending diagonal, so its order is the identity."""
    samples = make_weights(size, size, dtype=torch.float32, seed=seed) * torch.arange(1, size + 1) ** -0.5
    features = torch.nn.functional.normalize(samples, dim=1) * torch.linspace(2, 1, size)[:, None]
    return features @ features.T + 0.05 * torch.eye(size)


WEIGHT = make_weights(ROWS, COLS, dtype=torch.float32)
HESSIAN, GRADIENT_COVARIANCE = make_covariance(COLS, seed=1), make_covariance(ROWS, seed=2)


def quantize(scheme, weight=WEIGHT, hessian=HESSIAN, covariance=GRADIENT_COVARIANCE, global_scale=None, backend=None):
    return quantize_with_feedback(weight, hessian, covariance, qm.Scheme.parse(scheme), global_scale, backend)


def compute_loss(q, weight=WEIGHT):
    error = (weight - qm.dequantize(q)).double()
    return torch.trace(error.T @ GRADIENT_COVARIANCE.double() @ error @ HESSIAN.double()).item()


def compute_unit_upper_factor(covariance):
    """Returns U of U D Uᵀ, as the inverse of the factor that GPTQ uses."""
    inverse_factor = torch.linalg.cholesky(covariance.double().inverse(), upper=True)
    return (inverse_factor / inverse_factor.diagonal()[:, None]).inverse()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_code_is_nearest_to_its_target_under_the_stored_scale(scheme):
    q = quantize(scheme)
    rounded = qm.dequantize(q).double()
    row_factor, column_factor = map(compute_unit_upper_factor, (GRADIENT_COVARIANCE, HESSIAN))
    targets = rounded + row_factor.T @ (WEIGHT - rounded) @ column_factor
    expected = qm.quantize(targets.float(), scheme, scales=q.scales, global_scale=q.global_scale)
    # The float32 feedback can move a target across a tie.
    assert (qm.dequantize(expected) != rounded).float().mean() < 1e-3
    assert (q.scales.float() > 0).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_feedback_along_each_axis_lowers_the_loss(scheme):
    searched_loss = compute_loss(qm.quantize(WEIGHT, scheme, "search", importance=HESSIAN.diagonal()))
    column_feedback_loss = compute_loss(quantize(scheme, covariance=None))
    assert column_feedback_loss < 0.75 * searched_loss
    assert compute_loss(quantize(scheme)) < 0.75 * column_feedback_loss


@pytest.mark.parametrize("scheme", ["int4,block=32", "int4", "nvfp4", "mxfp4"])
def test_candidate_scales_match_the_search_without_correlations(scheme):
    q = quantize(scheme, hessian=HESSIAN.diagonal().diag(), covariance=None)
    searched = qm.quantize(WEIGHT, scheme, "search", importance=HESSIAN.diagonal())
    actual, expected = (((WEIGHT - qm.dequantize(result)) ** 2 @ HESSIAN.diagonal()).sum() for result in (q, searched))
    assert 0.9 * expected < actual < 1.001 * expected


@pytest.mark.parametrize("scheme", ["int4,block=20", "fp8"])
def test_rounding_order_follows_importance_and_not_position(scheme):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(ROWS, generator=generator)
    cols = (torch.randperm(15, generator=generator)[:, None] * 20 + torch.randperm(20, generator=generator)).flatten()
    q = quantize(scheme, WEIGHT[rows][:, cols], HESSIAN[cols][:, cols], GRADIENT_COVARIANCE[rows][:, rows])
    assert_same_bits(qm.dequantize(q), qm.dequantize(quantize(scheme))[rows][:, cols])


def test_ragged_block_can_be_rounded_first():
    hessian = HESSIAN.flip(0, 1).clone()
    hessian.diagonal()[-12:] += 100
    error, searched_error = (
        WEIGHT - qm.dequantize(q)
        for q in (quantize("int4,block=32", WEIGHT, hessian, None), qm.quantize(WEIGHT, "int4,block=32", "search"))
    )
    assert (error @ hessian * error).sum() < 0.6 * (searched_error @ hessian * searched_error).sum()


@pytest.mark.parametrize("size", [50, 64, 140])
def test_diagonal_blocks_of_gradient_covariance_are_independent(size):
    starts = range(0, ROWS, size)
    blocks = torch.stack([make_covariance(size, seed) for seed in starts])
    rounded = qm.dequantize(quantize("int4,block=32", covariance=blocks))
    for start, block in zip(starts, blocks, strict=True):
        weight = WEIGHT[start : start + size]
        expected = qm.dequantize(quantize("int4,block=32", weight, covariance=block[: len(weight), : len(weight)]))
        # A matmul of another shape can sum in another order, so only the first tile, which needs none, is compared.
        assert torch.equal(rounded[start : start + min(size, 128), :128], expected[:128, :128])


@pytest.mark.parametrize("backend", mark_full_except(["reference"], ["reference", "triton", "cupy"]))
@pytest.mark.parametrize("scheme", ["nvfp4", "int8"])
def test_every_backend_gives_the_same_bytes(backend, scheme):
    inputs = (WEIGHT[:3, :40], HESSIAN[:40, :40], GRADIENT_COVARIANCE[:3, :3])
    assert_same_quantized(quantize(scheme, *inputs, backend=backend), quantize(scheme, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cupy"])
@pytest.mark.parametrize("scheme", ["nvfp4", "int8"])
def test_loss_on_gpu_matches_cpu(backend, scheme):
    q = quantize(scheme, WEIGHT.cuda(), HESSIAN.cuda(), GRADIENT_COVARIANCE.cuda(), backend=backend)
    assert q.device.type == "cuda"
    assert compute_loss(q.to("cpu")) == pytest.approx(compute_loss(quantize(scheme)), rel=0.05)


@pytest.mark.parametrize("scheme", ["int4", "fp8", "nvfp4"])
def test_zeros_stay_zero(scheme):
    groups = WEIGHT.view(ROWS, -1, 4)
    sparse = groups.scatter(2, groups.abs().argsort(dim=2)[..., :2], 0).view(ROWS, COLS)
    sparse[7] = 0
    q = quantize(scheme, sparse)
    assert not qm.dequantize(q)[sparse == 0].any()
    assert compute_loss(q, sparse) < compute_loss(qm.quantize(sparse, scheme, "search"), sparse)
    assert not qm.dequantize(quantize(scheme, torch.zeros_like(WEIGHT))).any()


@pytest.mark.parametrize("factor", [2.0**-80, 2.0**80])
def test_codes_do_not_depend_on_magnitudes(factor):
    q = quantize("int4", WEIGHT * factor, HESSIAN / factor, GRADIENT_COVARIANCE * factor)
    assert torch.equal(q.data, quantize("int4").data)


@pytest.mark.parametrize("shape", mark_full_except([(1, 300)], [(1, 1), (1, 300), (150, 1), (3, 5)]))
@pytest.mark.parametrize("scheme", ["int4", "fp8-block"])
def test_weights_smaller_than_a_block(scheme, shape):
    rows, cols = shape
    weight = WEIGHT[:rows, :cols]
    q = quantize(scheme, weight, HESSIAN[:cols, :cols], GRADIENT_COVARIANCE[:rows, :rows])
    assert (qm.dequantize(q) - weight).norm() < 0.25 * weight.norm()


def test_global_scale_is_stored_as_given():
    assert quantize("nvfp4", global_scale=2.0**-13).global_scale.item() == 2.0**-13
    assert quantize("nvfp4").global_scale == qm.quantize(WEIGHT, "nvfp4", "search").global_scale


def test_shared_hessian_is_factored_once_and_inputs_are_unchanged(monkeypatch):
    expected, factor_columns, calls = quantize("int4"), yaqa._factor_columns, []
    monkeypatch.setattr(yaqa, "_factor_columns", lambda *arguments: calls.append(0) or factor_columns(*arguments))
    weight, hessian, covariance = WEIGHT.clone(), FactoredHessian(HESSIAN.clone()), GRADIENT_COVARIANCE.clone()
    for _ in range(2):
        assert_same_quantized(quantize("int4", weight, hessian, covariance), expected)
    assert len(calls) == 1
    assert_same_quantized(quantize("int8", weight, hessian, covariance), quantize("int8"))
    assert all(map(torch.equal, (weight, hessian.hessian, covariance), (WEIGHT, HESSIAN, GRADIENT_COVARIANCE)))


@pytest.mark.parametrize("value", [-1.0, float("nan"), float("inf")])
@pytest.mark.parametrize("name", ["hessian", "covariance"])
def test_unusable_covariance_raises_linalg_error(name, value):
    covariance = (HESSIAN if name == "hessian" else GRADIENT_COVARIANCE).clone()
    covariance[5, 5] = value
    with pytest.raises(torch.linalg.LinAlgError):
        quantize("int4", **{name: covariance})


def test_invalid_weight_and_shapes_are_rejected():
    weight = WEIGHT.clone()
    weight[3, 4] = float("inf")
    with pytest.raises(NonFiniteError, match=r"\[3, 4\]"):
        quantize("nvfp4", weight)
    with pytest.raises(TensorError, match="would clip"):
        quantize("nvfp4", global_scale=1e-9)
    with pytest.raises(TensorError, match=r"hessian has the shape \[150, 150\], but the weight has 300 columns"):
        quantize("int4", hessian=GRADIENT_COVARIANCE)
    with pytest.raises(TensorError, match=r"gradient_covariance has the shape \[300, 300\]"):
        quantize("int4", covariance=HESSIAN)
