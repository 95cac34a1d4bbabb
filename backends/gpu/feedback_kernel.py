"""The GPU kernel that rounds with feedback. One launch rounds a diagonal of tiles, with one thread block for each."""

from quantmill.backends.constants import get_code_format, get_scale_format
from quantmill.backends.feedback import FeedbackBuffers, FeedbackKernel, FeedbackProblem, has_searched_scales
from quantmill.backends.gpu.kernels import GpuKernel
from quantmill.backends.gpu.launch import KernelConfig, Launch
from quantmill.backends.gpu.planning import needs_int64_indices
from quantmill.backends.gpu.runner import Runner, get_launcher
from quantmill.backends.layout import round_up_to_power_of_two
from quantmill.formats.search import FEEDBACK_CANDIDATE_COUNT, get_feedback_search_format


class GpuFeedbackKernel(GpuKernel, FeedbackKernel):
    """Reports list it under the vector kernel's name."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, "vector")

    def round_tiles(self, problem: FeedbackProblem, buffers: FeedbackBuffers, diagonal: int) -> None:
        runner, device = self.runner, buffers.errors.device
        get_launcher(runner, device, plan_feedback, problem, diagonal, runner.feedback_cols_per_warp)(*buffers)


def plan_feedback(problem: FeedbackProblem, diagonal: int, cols_per_warp: int) -> Launch:
    scheme, row_tiles = problem.scheme, problem.get_row_tiles(diagonal)
    width, max_size = round_up_to_power_of_two(problem.block_cols), max(problem.row_count, problem.col_count)
    config = KernelConfig(
        "feedback",
        needs_int64_indices(problem.group_count * problem.row_count * max_size, problem.col_count**2),
        bits=scheme.value_type.bits,
        float_codes=scheme.value_type.minifloat is not None,
        two_level=scheme.two_level,
        has_scale_input=not has_searched_scales(scheme),
        thread_count=FEEDBACK_CANDIDATE_COUNT * max(1, width // cols_per_warp),
        width=width,
    )
    constants = {
        "code_format": get_code_format(scheme),
        "scale_format": get_scale_format(scheme),
        "search_format": get_feedback_search_format(scheme),
        "row_count": problem.row_count,
        "col_count": problem.col_count,
        "tile_rows": problem.tile_rows,
        "tile_cols": problem.tile_cols,
        "block_cols": problem.block_cols,
        "diagonal": diagonal,
        "first_row_tile": row_tiles.start,
        "tiles_per_group": len(row_tiles),
    }
    return Launch(config, problem.group_count * len(row_tiles), FeedbackBuffers._fields, constants)
