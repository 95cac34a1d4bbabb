"""Tests that `linear` is within its tolerance of the float64 matmul on every backend."""

import copy
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantmill as qm
from quantmill.backends.gpu import matmul_planning
from quantmill.backends.numba.launch import gemv_launcher
from quantmill.formats.presets import PRESETS
from quantmill.formats.scales import SCALES
from quantmill.formats.values import VALUES
from quantmill.registry.selection import REGISTRY

from tests.support.helpers import (
    DTYPES,
    TARGETS,
    assert_same_bits,
    assert_within_tolerance,
    make_activations,
    make_weights,
    mark_full_except,
    override_planning,
    run_in_subprocess,
)
from tests.support.strategies import draw_scheme

parametrize_targets = pytest.mark.parametrize(("backend", "device"), TARGETS)


@contextmanager
def override_split_k(is_split):
    """Disables split-K, or forces the smallest split that the kernels support."""
    busy_warps, split_k_size = (1 << 30, 64) if is_split else (1, 1 << 15)
    with (
        override_planning(matmul_planning, "TARGET_WARP_COUNT", busy_warps),
        override_planning(gemv_launcher, "SMALL_SPLIT_K_SIZE", split_k_size),
    ):
        yield


@parametrize_targets
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("in_features", [128, 4224])
def test_all_q8_codes_match_exact_sum(backend, device, is_split, in_features):
    """The smallest GPU split is one loop iteration of a warp, so only the longer row is split on a GPU."""
    out_features = 10
    codes = (torch.arange(out_features * in_features) % 256).to(torch.uint8).view(out_features, in_features)
    scales = (torch.arange(out_features * in_features // 32) % 9 / 4 + 0.25).view(out_features, -1)
    x = torch.arange(in_features) % 7 - 3.0
    q = qm.QuantizedTensor(
        data=codes.view(torch.int32), scales=scales, shape=codes.shape, scheme="q8s,block=32", dtype=torch.float32
    )
    expected = (codes.view(torch.int8).double() * scales.repeat_interleave(32, dim=1) * x).sum(dim=1)
    with override_split_k(is_split):
        assert (qm.linear(x.to(device), q.to(device), backend=backend).cpu() - expected).abs().max() <= 1e-2


@parametrize_targets
@pytest.mark.parametrize("dtype", mark_full_except([torch.bfloat16], DTYPES))
@pytest.mark.parametrize("preset", PRESETS)
def test_presets_are_within_tolerance(backend, device, preset, dtype):
    q = qm.quantize(make_weights(131 if backend != "triton" else 9, 576), preset)
    assert_within_tolerance(
        make_activations(576, dtype=dtype), q, make_weights(q.shape[0], dtype=dtype), backend, device
    )


@parametrize_targets
@pytest.mark.parametrize("value", mark_full_except(["q2s", "e5m2"], VALUES))
def test_value_and_scale_types_are_within_tolerance(backend, device, value):
    for scale in SCALES:
        q = qm.quantize(make_weights(6, 1040), f"{value},block=32,scale={scale}")
        assert_within_tolerance(make_activations(2, 1040), q, None, backend, device)


@parametrize_targets
@pytest.mark.parametrize("token_count", mark_full_except([2, 7, 16, 17], [2, 3, 4, 5, 7, 8, 16, 17, 100]))
def test_token_counts_are_within_tolerance(backend, device, token_count):
    x, bias = make_activations(token_count, 272, dtype=torch.float16), make_weights(7, dtype=torch.float32)
    assert_within_tolerance(x, qm.quantize(make_weights(7, 272), "int4"), bias, backend, device)


@settings(max_examples=80)
@given(
    draw_scheme(rank=2),
    st.integers(1, 70),
    st.integers(1, 300) | st.sampled_from([512, 4100]),
    st.integers(1, 18),
    st.booleans(),
)
def test_random_schemes_and_shapes_are_within_tolerance(scheme, out_features, in_features, token_count, as_view):
    q = (
        qm.quantize(make_weights(in_features, out_features), scheme).transpose(0, 1)
        if as_view
        else qm.quantize(make_weights(out_features, in_features), scheme)
    )
    assert_within_tolerance(
        make_activations(token_count, in_features), q, make_weights(out_features, dtype=torch.float32, scale=1)
    )


@pytest.mark.parametrize(
    "scheme", ["int4", "nvfp4", "fp8-block", "q8s", "q4s,block=4096", "q4s,block=48", "int4,packed_dim=1"]
)
@pytest.mark.parametrize("shape", [(1301, 4100), (3, 100_003), (70, 40_000)])
def test_result_is_independent_of_thread_count(shape, scheme):
    q, x, thread_count = (
        qm.quantize(make_weights(*shape), scheme),
        make_activations(2, shape[1]),
        torch.get_num_threads(),
    )
    actual = assert_within_tolerance(x, q)
    assert_within_tolerance(make_activations(20, shape[1]), q)
    if "48" not in scheme and "packed" not in scheme:
        torch.set_num_threads(1)
        try:
            assert_same_bits(qm.linear(x, q), actual)
        finally:
            torch.set_num_threads(thread_count)


@parametrize_targets
@pytest.mark.parametrize(("x_scale", "weight_scale"), [(1e35, 1e-30), (1e-38, 1e34), (1e-12, 1e-12)])
def test_extreme_operand_magnitudes_do_not_overflow(backend, device, x_scale, weight_scale):
    for scheme in ("int8", "e5m2,block=32", "nvfp4"):
        q = qm.quantize(make_weights(5, 64, dtype=torch.float32, scale=weight_scale), scheme)
        assert_within_tolerance(make_activations(64) * x_scale, q, None, backend, device)


@parametrize_targets
@pytest.mark.parametrize("scheme", ["fp8", "mxfp4", "int8"])
def test_nan_propagates_only_to_dependent_outputs(backend, device, scheme):
    q, x = qm.quantize(make_weights(4, 48), scheme), make_activations(2, 48, dtype=torch.bfloat16)
    x[1, 3] = torch.nan
    q.data[2, 0] = 0x7F if scheme == "fp8" else q.data[2, 0]
    q.scales[1, 0] = torch.nan
    finite = qm.linear(x.to(device), q.to(device), backend=backend).isfinite().tolist()
    assert finite == [[True, False, scheme != "fp8", True], [False] * 4]


def test_avx2_kernels_are_within_tolerance():
    code = """
from tests.ops.test_linear import *
for scheme in (*PRESETS, 'q2f,block=16', 'e5m2,block=64'):
    q = qm.quantize(make_weights(33, 1001), scheme, backend='reference')
    for token_count in (1, 5):
        assert_within_tolerance(make_activations(token_count, 1001), q)
print('compared')"""
    assert "compared" in run_in_subprocess(code, baseline_cpu=True)


def test_reduced_torch_matmul_precision_is_ignored():
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert_within_tolerance(make_activations(64, 256), qm.quantize(make_weights(64, 256), "int8"))
    finally:
        torch.set_float32_matmul_precision("highest")


def test_leading_axes_strides_and_empty_sizes():
    q, bias = qm.quantize(make_weights(8, 64), "int4"), make_weights(8)
    assert_within_tolerance(make_activations(64, 3, 2).permute(2, 1, 0), q, make_weights(16)[::2])
    assert qm.linear(torch.zeros(0, 64), q).shape == (0, 8)
    assert qm.linear(torch.zeros(2, 0), qm.quantize(make_weights(8, 0), "int4"), bias).tolist() == [bias.tolist()] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: qm.linear(torch.zeros(63), q), r"requires \[\.\.\., 64\]"),
        (lambda q: qm.linear(torch.zeros(64), q, torch.zeros(7)), "must be 8 floats"),
        (lambda q: qm.linear(torch.zeros(64), torch.zeros(8, 64)), "q must be a QuantizedTensor"),
        (lambda q: qm.QuantizedLinear(qm.quantize(torch.zeros(4), "int8")), r"\[out_features, in_features\]"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(qm.QuantmillError, match=message):
        call(qm.quantize(make_weights(8, 64), "int4"))


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return qm.QuantizedLinear.from_linear(torch.nn.Linear(64, 24), "nvfp4")


def test_module_weight_is_preserved_by_casts_copies_and_state_dicts(layer):
    x, before = make_activations(3, 64), qm.dequantize(layer.weight)
    other = qm.QuantizedLinear(qm.quantize(make_weights(24, 64), "nvfp4"), torch.zeros(24))
    other.load_state_dict(layer.state_dict())
    assert_same_bits(other(x), layer(x).detach())
    other.load_state_dict(copy.deepcopy(layer).state_dict(), assign=True)
    assert_same_bits(qm.dequantize(other.weight, torch.float32), before)
    assert_same_bits(qm.dequantize(layer.half().weight), before)


def test_state_with_different_scheme_is_rejected():
    first, second = (
        qm.QuantizedLinear(qm.quantize(make_weights(4, 64), f"int4,scale={scale}")) for scale in ("f16", "bf16")
    )
    with pytest.raises(qm.QuantmillError, match=r"has the weight .*scale=f16.*the layer expects .*scale=bf16"):
        second.load_state_dict(first.state_dict())


def test_export_and_compile_use_custom_operator():
    q, x = qm.quantize(make_weights(4, 64), "q4s,block=16,scale=f16"), make_activations(2, 64)
    traced = torch.export.export(qm.QuantizedLinear(q), (x,)).module()
    compiled = torch.compile(lambda x: qm.linear(x, q), backend="eager")
    for function in (traced, compiled):
        assert_same_bits(function(2 * x), qm.linear(2 * x, q))
    assert not REGISTRY.disabled_kernels


def test_input_and_bias_gradients_match_torch(layer):
    x = make_activations(2, 3, 64).requires_grad_()
    actual = torch.autograd.grad(layer(x).square().sum(), (x, layer.bias))
    expected_output = torch.nn.functional.linear(x, qm.dequantize(layer.weight), layer.bias)
    torch.testing.assert_close(
        actual, torch.autograd.grad(expected_output.square().sum(), (x, layer.bias)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("compiler", mark_full_except(["aot_eager"], ["aot_eager", "inductor"]))
def test_module_compiles_without_graph_breaks(layer, compiler):
    model, x = torch.nn.Sequential(layer, torch.nn.ReLU()), make_activations(3, 64)
    assert_same_bits(torch.compile(model, fullgraph=True, backend=compiler)(x).detach(), model(x).detach())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cupy"])
@pytest.mark.parametrize("in_features", [4096, 1000])
def test_module_replays_in_cuda_graph(backend, in_features):
    layer = qm.QuantizedLinear(qm.quantize(make_weights(512, in_features), "nvfp4"), backend=backend).cuda()
    x, graph = torch.zeros(1, in_features, device="cuda"), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(make_activations(1, in_features))
    graph.replay()
    assert_same_bits(y, layer(x))
