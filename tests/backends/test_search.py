"""Tests that method="search" matches the reference on every backend, and never increases a block's error."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantmill as qm
from quantmill.backends.gpu import planning
from quantmill.backends.problem import get_problem
from quantmill.backends.reference.scales import reduce_blocks
from quantmill.formats.presets import PRESETS
from quantmill.formats.search import get_search_format
from quantmill.formats.values import VALUES
from quantmill.registry.selection import REGISTRY

from tests.support.helpers import (
    DTYPES,
    TARGETS,
    assert_same_quantized,
    make_weights,
    mark_full_except,
    override_planning,
)
from tests.support.strategies import draw_problem

parametrize_targets = pytest.mark.parametrize(("backend", "device"), TARGETS)


def make_importance(x):
    return (make_weights(x.shape[-1], dtype=torch.float32, scale=2, seed=5).exp() - 0.05).clamp(min=0)


def assert_search_matches_reference(x, scheme, backend, device, weighted):
    options = {"method": "search", "importance": make_importance(x) if weighted else None}
    expected = qm.quantize(x, scheme, backend="reference", **options)
    assert_same_quantized(qm.quantize(x.to(device), scheme, backend=backend, **options), expected)
    assert not REGISTRY.disabled_kernels


def compute_block_errors(x, q, importance=1):
    squares = (qm.dequantize(q, torch.float32).double() - x.double()).square() * importance
    return reduce_blocks(np.add, squares.numpy(), get_problem(q.scheme, x.shape, x.dtype).geometry.extents)


@parametrize_targets
@pytest.mark.parametrize("dtype", mark_full_except([torch.bfloat16], DTYPES))
@pytest.mark.parametrize("preset", mark_full_except(["int4", "nvfp4", "fp8-block"], PRESETS))
def test_search_matches_reference_for_presets(backend, device, preset, dtype):
    for weighted in (False, True):
        assert_search_matches_reference(make_weights(130, 272, dtype=dtype), preset, backend, device, weighted)


@parametrize_targets
@pytest.mark.parametrize(
    "case",
    mark_full_except(
        [("q4s,block=row", (2, 14336)), ("q2f,block=3x5,packed_dim=1", (7, 33))],
        [
            ("q4s,block=row", (2, 14336)),
            ("q2f,block=3x5,packed_dim=1", (7, 33)),
            ("q4s,block=row", (2, 300_000)),
            ("e5m2,block=48", (3, 400)),
            ("q4f,block=3x-1", (7, 96)),
            ("q4f,block=1024", (3, 4096)),
            ("q2s", (5, 20_000)),
            ("q8f,block=-1x1", (2000, 48)),
        ],
    ),
    ids=str,
)
def test_search_matches_reference_for_block_shapes(backend, device, case):
    scheme, shape = case
    for weighted in (False, True):
        assert_search_matches_reference(make_weights(*shape), scheme, backend, device, weighted)


@parametrize_targets
def test_search_matches_reference_with_int64_indices(backend, device):
    with override_planning(planning, "MAX_INT32_OFFSET", 0):
        for shape in ((3, 64), (3, 61)):
            assert_search_matches_reference(make_weights(*shape), "nvfp4", backend, device, weighted=True)


@settings(max_examples=60)
@given(draw_problem(), st.booleans(), st.booleans())
def test_numba_search_matches_reference_for_random_problems(problem, weighted, transposed):
    x, scheme = problem
    x = x.transpose(0, -1).contiguous().transpose(0, -1) if transposed else x
    assert_search_matches_reference(x, scheme, "numba", "cpu", weighted)


@settings(max_examples=100)
@given(draw_problem(min_size=1), st.booleans())
def test_search_block_error_never_exceeds_absmax_error(problem, weighted):
    x, scheme = problem
    importance = make_importance(x) if weighted else None
    searched = qm.quantize(x, scheme, "search", importance=importance, backend="reference")
    absmax_result = qm.quantize(x, scheme, global_scale=searched.global_scale, backend="reference")
    weight = importance.double() if weighted else 1
    assert (compute_block_errors(x, searched, weight) <= compute_block_errors(x, absmax_result, weight)).all()
    assert (searched.scales.float() > 0).all()


@pytest.mark.parametrize("value", VALUES)
def test_search_selects_minimum_error_candidate(value):
    x, scheme = make_weights(200, 32, dtype=torch.float32), qm.Scheme(value, (32,), "bf16")
    first, step, count, _ = get_search_format(scheme, weighted=False)
    targets = [VALUES[value].half_range, *(first + step * index for index in range(count))]
    assert min(targets) < targets[0] < max(targets)
    block_amax = x.abs().amax(dim=1, keepdim=True)
    min_errors = np.min(
        [compute_block_errors(x, qm.quantize(x, scheme, scales=block_amax / target)) for target in targets], axis=0
    )
    assert (compute_block_errors(x, qm.quantize(x, scheme, "search")) <= min_errors * 1.02).all()
    assert min_errors.sum() < 0.95 * compute_block_errors(x, qm.quantize(x, scheme)).sum()


def test_importance_reduces_error_of_weighted_column():
    x, importance = make_weights(256, 32, dtype=torch.float32), torch.tensor([1000.0] + [1.0] * 31)
    unweighted, weighted = (
        qm.dequantize(qm.quantize(x, "int4", "search", importance=column_importance))
        for column_importance in (None, importance)
    )
    assert (weighted - x)[:, 0].norm() < 0.6 * (unweighted - x)[:, 0].norm()


def test_two_level_search_reserves_scale_headroom():
    x = torch.tensor([6.0 * 256] + [0.0] * 15)
    assert qm.quantize(x, "nvfp4", "search").global_scale.item() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"importance": torch.ones(64)}, "`importance` method=.search.; got method=.absmax."),
        ({"method": "search", "scales": torch.ones(4, 1)}, "`scales` requires method='absmax'"),
        ({"method": "search", "importance": torch.ones(4)}, "each of the 64 columns"),
        ({"method": "search", "importance": -torch.ones(64)}, "not negative"),
    ],
)
def test_invalid_search_options_are_rejected(options, message):
    with pytest.raises(qm.QuantmillError, match=message):
        qm.quantize(make_weights(4, 64), "int4", **options)


@parametrize_targets
def test_search_rejects_nan_input(backend, device):
    for cols in (64, 61):
        x = make_weights(3, cols)
        x[1, 5] = torch.nan
        with pytest.raises(qm.QuantmillError, match=r"nan at index \[1, 5\]"):
            qm.quantize(x.to(device), "int4", "search", backend=backend)
