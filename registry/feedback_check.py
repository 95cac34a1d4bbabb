"""The self-check of the kernels that round with feedback."""

import torch

from quantmill.backends.feedback import (
    FeedbackBuffers,
    FeedbackKernel,
    FeedbackProblem,
    get_block_cols,
    has_searched_scales,
)
from quantmill.backends.kernel import KernelRequest
from quantmill.backends.reference.feedback import ReferenceFeedbackKernel
from quantmill.formats.scheme import Scheme
from quantmill.formats.search import MAX_FEEDBACK_TILE_EDGE
from quantmill.registry.comparison import find_mismatch


def check_feedback_kernel(kernel: FeedbackKernel, request: KernelRequest) -> str | None:
    """Returns an error message, or None if `kernel` equals the reference on one diagonal, and writes nothing else."""
    problem = build_check_problem(request.scheme, is_small=kernel.emulated)
    expected = generate_feedback_buffers(problem, seed=0)
    actual = FeedbackBuffers._make(buffer.to(request.device, copy=True) for buffer in expected)
    ReferenceFeedbackKernel().round_tiles(problem, expected, diagonal=1)
    kernel.round_tiles(problem, actual, diagonal=1)
    for name, actual_buffer, expected_buffer in zip(FeedbackBuffers._fields, actual, expected, strict=True):
        # Adding zero clears the sign of a negative zero.
        if mismatch := find_mismatch(actual_buffer + 0.0, expected_buffer + 0.0):
            return f"{name} differ from the reference after rounding with feedback: {mismatch}"
    return None


def build_check_problem(scheme: Scheme, is_small: bool) -> FeedbackProblem:
    """Diagonal 1 has a tile with fewer rows, and one with fewer columns unless a tile is a single block."""
    block_cols = get_block_cols(scheme)
    tile_cols = min(2 if is_small else MAX_FEEDBACK_TILE_EDGE, MAX_FEEDBACK_TILE_EDGE // block_cols) * block_cols
    group_count, row_count, tile_rows = (1, 3, 2) if is_small else (2, 7, 4)
    return FeedbackProblem(scheme, group_count, row_count, tile_cols + block_cols, tile_rows, tile_cols)


def generate_feedback_buffers(problem: FeedbackProblem, seed: int) -> FeedbackBuffers:
    """The weight has zeros, an all-zero block, and outliers that clip. The factors are dense."""
    scheme, generator = problem.scheme, torch.Generator().manual_seed(seed)
    shape = (problem.group_count, problem.row_count, problem.col_count)

    def generate_normal(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")

    weight = generate_normal(*shape) * generate_normal(*shape).exp()
    weight[generate_normal(*shape) > 1.5] = 0
    weight[0, -1, : problem.block_cols] = 0
    scales = generate_normal(*shape).exp() * (4 / scheme.value_type.half_range)
    return FeedbackBuffers(
        errors=weight,
        mixed_errors=weight + generate_normal(*shape) / 8,
        values=generate_normal(*shape) / 8,
        scales=scales[..., :: problem.block_cols if has_searched_scales(scheme) else 1].contiguous(),
        global_scale=weight.new_full((1,), 0.03 / scheme.value_type.half_range if scheme.two_level else 1.0),
        row_factor=generate_normal(*shape[:2], problem.row_count) / 8,
        column_factor=generate_normal(problem.col_count, problem.col_count) / 16,
        importance=generate_normal(problem.col_count).sigmoid(),
    )
