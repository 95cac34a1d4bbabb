"""The reference for rounding with feedback. Every sum is sequential, and there is no fused multiply-add."""

import numpy as np

from quantmill.backends.dtypes import from_numpy, to_numpy
from quantmill.backends.feedback import FeedbackBuffers, FeedbackKernel, FeedbackProblem, has_searched_scales
from quantmill.backends.reference.codes import decode_codes, encode_codes
from quantmill.backends.reference.kernel import ReferenceKernelBase
from quantmill.backends.reference.scales import Floats, compute_effective_scales, round_up_scales
from quantmill.formats.floats import F32_MAX
from quantmill.formats.scheme import Scheme
from quantmill.formats.search import get_feedback_search_format


class ReferenceFeedbackKernel(ReferenceKernelBase, FeedbackKernel):
    @np.errstate(all="ignore")
    def round_tiles(self, problem: FeedbackProblem, buffers: FeedbackBuffers, diagonal: int) -> None:
        cols_per_scale = problem.block_cols if has_searched_scales(problem.scheme) else 1
        for rows, cols in problem.get_tiles(diagonal):
            scale_cols = slice(cols.start // cols_per_scale, cols.stop // cols_per_scale)
            outputs = [*(buffer[:, rows, cols] for buffer in buffers[:3]), buffers.scales[:, rows, scale_cols]]
            inputs = (buffers.row_factor[:, rows, rows], buffers.column_factor[cols, cols], buffers.importance[cols])
            results = [to_numpy(output).copy() for output in outputs]
            _round_tile(problem, buffers.global_scale.item(), *results, *map(to_numpy, inputs))
            for output, result in zip(outputs, results, strict=True):
                output.copy_(from_numpy(result))


def _round_tile(problem: FeedbackProblem, global_scale: float, *arrays: Floats) -> None:
    """`arrays` are one tile's part of each of the FeedbackBuffers, without `global_scale`."""
    errors, mixed_errors, values, scales, row_factor, column_factor, importance = arrays
    scheme, width, groups = problem.scheme, problem.block_cols, np.arange(problem.group_count)
    for row in range(errors.shape[1]):
        for earlier_row in range(row):
            mixed_errors[:, row] += row_factor[:, row, earlier_row, None] * errors[:, earlier_row]
        targets, is_nonzero = mixed_errors[:, row] + values[:, row], errors[:, row] != 0
        for start in range(0, errors.shape[2], width):
            block = slice(start, start + width)
            operands = (targets[:, block], is_nonzero[:, block], column_factor[block, block], importance[block])
            if has_searched_scales(scheme):
                amax = np.abs(targets[:, block] * is_nonzero[:, block]).max(axis=1)
                stored = _compute_candidate_scales(amax, scheme, global_scale)
                effective = compute_effective_scales(stored, global_scale)
                rounded, costs = _round_block(scheme, effective[:, :, None].repeat(width, axis=2), *operands)
                ratios = effective / effective[:, :1]
                best = (costs * (ratios * ratios)).argmin(axis=1)
                values[:, row, block], scales[:, row, start // width] = rounded[groups, best], stored[groups, best]
            else:
                values[:, row, block] = _round_block(scheme, scales[:, row, None, block], *operands)[0][:, 0]
            errors[:, row, block] -= values[:, row, block]
            mixed_errors[:, row, block] -= values[:, row, block]
            for col in range(block.start, block.stop):
                targets[:, block.stop :] += mixed_errors[:, row, col, None] * column_factor[col, block.stop :]


def _compute_candidate_scales(amax: Floats, scheme: Scheme, global_scale: float) -> Floats:
    """Returns the stored scales as [groups, candidates]. The first is the amax scale."""
    first, step, count, _ = get_feedback_search_format(scheme)
    targets = np.array([scheme.value_type.half_range, *(first + step * index for index in range(count))], np.float32)
    raw_scales = amax[:, None] / targets / np.float32(global_scale)
    return round_up_scales(np.maximum(raw_scales, np.float32(scheme.scale_floor)), scheme.scale_type)


def _round_block(
    scheme: Scheme, scales: Floats, optimum: Floats, is_nonzero: Floats, factor: Floats, importance: Floats
) -> tuple[Floats, Floats]:
    """Returns the values for `scales` [groups, candidates, cols], and each candidate's cost in units of its scale."""
    targets, rounded = optimum[:, None].repeat(scales.shape[1], axis=1), np.empty_like(scales)
    reciprocals, costs = np.minimum(np.float32(1) / scales, np.float32(F32_MAX)), np.zeros_like(scales[:, :, 0])
    for col in range(len(factor)):
        quotients = targets[:, :, col] * reciprocals[:, :, col]
        nearest = decode_codes(encode_codes(quotients, scheme.value_type), scheme.value_type) * is_nonzero[:, col, None]
        costs += (quotients - nearest) * (quotients - nearest) * importance[col]
        rounded[:, :, col] = nearest * scales[:, :, col]
        targets[:, :, col + 1 :] += (optimum[:, col, None] - rounded[:, :, col])[:, :, None] * factor[col, col + 1 :]
    return rounded, costs
