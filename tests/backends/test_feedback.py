"""Tests of the kernels that round with feedback: equality with the reference, selection and the self-check."""

from unittest import mock

import pytest
import torch

import quantmill as qm
from quantmill.backends.cupy.runner import HostRunner
from quantmill.backends.feedback import FeedbackBuffers, FeedbackProblem, get_block_cols
from quantmill.backends.gpu import planning
from quantmill.backends.gpu.feedback_kernel import GpuFeedbackKernel
from quantmill.backends.numba.kernel import NumbaFeedbackKernel
from quantmill.backends.numba.launch import threads
from quantmill.backends.reference.feedback import ReferenceFeedbackKernel
from quantmill.formats.presets import PRESETS
from quantmill.registry.feedback_check import generate_feedback_buffers
from quantmill.registry.selection import REGISTRY

from tests.support.helpers import GPU_TARGETS, TARGETS, assert_same_bits, mark_full_except, override_planning

CPU = torch.device("cpu")
SCHEMES = [*PRESETS, "int4,block=32", "q2s,block=1,scale=f16", "e5m2,block=7,scale=f16,two_level=true", "q8f,block=100"]


def build_problem(scheme, group_count=2, row_count=3, tile_rows=2, blocks_per_tile=2):
    """Has two tiles along each axis, of which the second is smaller if possible."""
    scheme = qm.Scheme.parse(scheme)
    block_cols = get_block_cols(scheme)
    tile_cols = min(blocks_per_tile, 128 // block_cols) * block_cols
    return FeedbackProblem(scheme, group_count, row_count, tile_cols + block_cols, tile_rows, tile_cols)


def assert_equals_reference(kernel, problem, device=CPU, expected=None):
    expected = expected or generate_feedback_buffers(problem, seed=1)
    actual = FeedbackBuffers._make(buffer.to(device, copy=True) for buffer in expected)
    for diagonal in range(problem.diagonal_count):
        ReferenceFeedbackKernel().round_tiles(problem, expected, diagonal)
        kernel.round_tiles(problem, actual, diagonal)
    assert expected.values.isfinite().all()
    for actual_buffer, expected_buffer in zip(actual, expected, strict=True):
        assert_same_bits(actual_buffer + 0.0, expected_buffer + 0.0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_numba_kernel_equals_reference(scheme):
    problem = build_problem(scheme, row_count=9, tile_rows=5, blocks_per_tile=128)
    assert_equals_reference(NumbaFeedbackKernel(), problem)


@pytest.mark.parametrize(("backend", "device"), GPU_TARGETS)
@pytest.mark.parametrize("scheme", mark_full_except(["e5m2,block=7,scale=f16,two_level=true"], SCHEMES))
def test_gpu_kernel_equals_reference(backend, device, scheme):
    problem = build_problem(scheme, group_count=1)
    kernel = REGISTRY.select_feedback_kernel(problem.scheme, torch.empty(0, device=device).device, backend)
    assert isinstance(kernel, GpuFeedbackKernel)
    assert_equals_reference(kernel, problem, device)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cupy"])
@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "fp8"])
def test_full_tiles_on_gpu_equal_reference(backend, scheme):
    problem, device = build_problem(scheme, 2, 130, 128, 128), torch.device("cuda", 0)
    assert_equals_reference(REGISTRY.select_feedback_kernel(problem.scheme, device, backend), problem, device)


@pytest.mark.full
@pytest.mark.parametrize(("backend", "device"), GPU_TARGETS)
def test_gpu_kernel_with_int64_indices_and_several_groups(backend, device):
    problem = build_problem("q4f,block=4")
    kernel = REGISTRY.select_feedback_kernel(problem.scheme, torch.empty(0, device=device).device, backend)
    with override_planning(planning, "MAX_INT32_OFFSET", 0):
        assert_equals_reference(kernel, problem, device)


@pytest.mark.full
@pytest.mark.parametrize(("backend", "device"), TARGETS)
@pytest.mark.parametrize("factor", [0.0, 1e-42, 1e-30, 1e30])
@pytest.mark.parametrize("scheme", ["q4f,block=4,scale=bf16", "e2m1,block=4,scale=ue4m3,two_level=true"])
def test_extreme_magnitudes_equal_reference(backend, device, factor, scheme):
    problem = build_problem(scheme, group_count=1)
    buffers = generate_feedback_buffers(problem, seed=2)
    for buffer in buffers[:3]:
        buffer.mul_(factor)
    if problem.scheme.two_level:
        buffers.global_scale.mul_(factor).clamp_(min=torch.finfo(torch.float32).tiny)
    kernel = REGISTRY.select_feedback_kernel(problem.scheme, torch.empty(0, device=device).device, backend)
    assert_equals_reference(kernel, problem, device, buffers)


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["int4", "fp8", "e2m1,block=7"])
def test_cuda_kernel_passes_asan_and_ubsan(scheme):
    runner = HostRunner(sanitize=True)
    try:
        assert_equals_reference(GpuFeedbackKernel(runner), build_problem(scheme, blocks_per_tile=128))
    finally:
        runner.stop_worker()


def test_full_tiles_on_several_threads_equal_reference():
    with mock.patch.object(threads, "get_thread_count", return_value=3):
        assert_equals_reference(NumbaFeedbackKernel(), build_problem("int4,block=32", 3, 130, 128, 4))


class NoRowFeedbackKernel(NumbaFeedbackKernel):
    name = "faulty/no-row-feedback"

    def round_tiles(self, problem, buffers, diagonal):
        super().round_tiles(problem, buffers._replace(row_factor=torch.zeros_like(buffers.row_factor)), diagonal)


class UncompilableKernel(NumbaFeedbackKernel):
    name = "faulty/uncompilable"

    def round_tiles(self, problem, buffers, diagonal):
        raise RuntimeError("the compiler failed")


@pytest.mark.parametrize("scheme", ["int4", "fp8"])
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(NoRowFeedbackKernel(), "errors differ from the reference"), (UncompilableKernel(), "the compiler failed")],
)
def test_faulty_kernel_is_disabled_and_the_next_is_selected(scheme, kernel, reason):
    with REGISTRY.prefer_kernels(kernel):
        assert type(REGISTRY.select_feedback_kernel(qm.Scheme.parse(scheme), CPU, None)) is NumbaFeedbackKernel
        (disabled,) = (disabled for disabled in REGISTRY.disabled_kernels if disabled.kernel is kernel)
        assert reason in disabled.reason


def test_feedback_kernels_add_no_name_to_reports():
    quantize_names = {kernel.name for kernel in REGISTRY.get_kernels("quantize")}
    feedback_kernels = REGISTRY.get_kernels("feedback")
    assert {kernel.name for kernel in feedback_kernels} <= quantize_names
    assert {kernel.backend for kernel in feedback_kernels} == set(REGISTRY.backends)
