"""The GPU matmuls for 16-bit activations: on tensor cores, and with rounded weights for many tokens."""

import pytest
import torch

import quantmill as qm
from quantmill.backends.cupy.runner import HostRunner
from quantmill.backends.gpu.matmul_kernels import GemmKernel
from quantmill.backends.layout import get_matmul_layout, round_up_to_power_of_two
from quantmill.backends.problem import get_problem
from quantmill.formats.presets import PRESETS
from quantmill.formats.scales import SCALES
from quantmill.formats.values import VALUES
from quantmill.registry.selection import REGISTRY, select_matmul_kernel

from tests.support.helpers import (
    GPU_TARGETS,
    TOLERANCES,
    assert_same_bits,
    assert_within_tolerance,
    make_activations,
    make_weights,
    mark_full_except,
)

parametrize_gpu_targets = pytest.mark.parametrize(("backend", "device"), GPU_TARGETS)
HALF_DTYPES = [torch.bfloat16, torch.float16]


def get_kernel_name(x, q, backend, device):
    x, q = x.to(device), q.to(device)
    problem = get_problem(q.scheme, q.shape, x.dtype)
    layout = get_matmul_layout(problem, x, q.buffers)
    return select_matmul_kernel(problem, x.device, layout, backend, round_up_to_power_of_two(len(x))).name


@parametrize_gpu_targets
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("value", mark_full_except(["q8f", "e4m3"], VALUES))
def test_every_code_is_decoded_exactly(backend, device, value, dtype):
    """One-hot activations select individual weights."""
    codes = torch.arange(256, dtype=torch.uint8).repeat_interleave(16).view(256, 16)
    bits = VALUES[value].bits
    q = qm.QuantizedTensor(
        data=codes.view(torch.int32),
        scales=torch.ones(256, 1),
        shape=(256, 128 // bits),
        scheme=f"{value},block=row",
        dtype=dtype,
    )
    x, expected = torch.eye(128 // bits, dtype=dtype)[-8:], qm.dequantize(q, backend="reference").T[-8:]
    assert "/gemm" in get_kernel_name(x, q, backend, device)
    actual = qm.linear(x.to(device), q.to(device), backend=backend).cpu()
    assert actual.isfinite().equal(expected.isfinite())
    assert actual[expected.isfinite()].equal(expected[expected.isfinite()])


@parametrize_gpu_targets
@pytest.mark.parametrize("scale", mark_full_except(["f32"], SCALES))
@pytest.mark.parametrize("value", mark_full_except(["q4f"], VALUES))
def test_weights_of_short_blocks_are_not_rounded(backend, device, value, scale):
    """The bias cancels most of the sum, so a rounding error in the weights would far exceed the tolerance."""
    q, x = (
        qm.quantize(make_weights(20, 320), f"{value},block=16,scale={scale}"),
        make_activations(1, 320, dtype=torch.bfloat16),
    )
    bias = -0.95 * (x.float() @ qm.dequantize(q, torch.float32).T)[0]
    assert "/gemm" in get_kernel_name(x, q, backend, device)
    assert_within_tolerance(x, q, bias, backend, device)


@parametrize_gpu_targets
@pytest.mark.parametrize("token_count", mark_full_except([9, 31], [1, 8, 9, 16, 31, 33, 64, 100, 200]))
@pytest.mark.parametrize("scheme", mark_full_except(["fp8-block"], [*PRESETS, "q4s,block=64", "q2f,block=512", "q8s"]))
def test_partial_tiles_of_every_axis(backend, device, scheme, token_count):
    q, x = qm.quantize(make_weights(133, 1216), scheme), make_activations(token_count, 1216, dtype=torch.bfloat16)
    actual = assert_within_tolerance(x, q, make_weights(133), backend, device)
    assert_same_bits(qm.linear(x.to(device), q.to(device), make_weights(133).to(device), backend), actual)


@parametrize_gpu_targets
@pytest.mark.parametrize("scheme", mark_full_except(["nvfp4"], ["nvfp4", "int4", "fp8-block", "q4s,block=48"]))
@pytest.mark.parametrize(
    ("dtype", "x_scale", "weight_scale"),
    [(torch.bfloat16, 1, 1), (torch.float16, 50, 1e-7), (torch.float16, 1e-4, 1e5)],
)
def test_many_tokens_with_weights_outside_the_range_of_float16(backend, device, scheme, dtype, x_scale, weight_scale):
    q = qm.quantize(make_weights(272, 96, dtype=torch.float32, scale=weight_scale), scheme)
    x, bias = (
        (make_activations(300, 96) * x_scale).to(dtype),
        make_weights(272, dtype=torch.float32, scale=x_scale * weight_scale),
    )
    assert_within_tolerance(x, q, bias, backend, device)
    assert_within_tolerance(x, q, None, backend, device)


@parametrize_gpu_targets
@pytest.mark.parametrize("token_count", [1, 40])
@pytest.mark.parametrize(
    "scheme", mark_full_except(["int4,packed_dim=1"], ["int4,packed_dim=1", "int4", "nvfp4", "fp8"])
)
def test_matmul_with_transposed_weight_view(backend, device, scheme, token_count):
    q = qm.quantize(make_weights(32, 256), scheme).transpose(0, 1)
    assert_within_tolerance(make_activations(token_count, 32, dtype=torch.bfloat16), q, None, backend, device)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cupy"])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_matmul_with_large_in_features(backend, dtype):
    q = qm.quantize(make_weights(4096, 14336).cuda(), "int4")
    expected_weights = qm.dequantize(q, torch.float32).double()
    for token_count in (1, 16, 40, 200, 512, 2048):
        x = make_activations(token_count, 14336, dtype=dtype).cuda()
        expected = x.double() @ expected_weights.T
        assert (qm.linear(x, q, backend=backend) - expected).norm() <= TOLERANCES[dtype] * expected.norm()
    assert not REGISTRY.disabled_kernels


def test_large_output_is_downcast_by_half_precision_matmul():
    q, x = qm.quantize(make_weights(256, 32), "int4"), make_activations(40, 32, dtype=torch.bfloat16).repeat(220, 1)
    for bias in (None, make_weights(256)):
        assert_within_tolerance(x, q, bias, "cupy")


def test_incorrect_gemm_is_disabled_and_next_kernel_is_selected():
    class IncorrectGemmKernel(GemmKernel):
        def compute_matmul(self, problem, x, weight, bias, out):
            super().compute_matmul(problem, x, weight, bias, out)
            out[..., 64:] = 0

    runner, q, x = (
        HostRunner(),
        qm.quantize(make_weights(70, 128), "int4"),
        make_activations(2, 128, dtype=torch.bfloat16),
    )
    with REGISTRY.prefer_kernels(incorrect_kernel := IncorrectGemmKernel(runner)):
        torch.testing.assert_close(qm.linear(x, q, backend="cupy"), qm.linear(x, q))
        assert [entry.kernel for entry in REGISTRY.disabled_kernels] == [incorrect_kernel]
    runner.stop_worker()
