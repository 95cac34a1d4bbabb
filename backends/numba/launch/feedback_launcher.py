"""Launches the kernel that rounds with feedback."""

from quantmill.backends.constants import get_code_format, get_scale_format
from quantmill.backends.feedback import FeedbackBuffers, FeedbackProblem, has_searched_scales
from quantmill.backends.numba.codegen.compilation import compile_kernel
from quantmill.backends.numba.codegen.kernel_config import KernelConfig
from quantmill.backends.numba.intrinsics.feedback import FeedbackAddresses, FeedbackShape
from quantmill.backends.numba.kernel_functions import make_feedback_kernel
from quantmill.backends.numba.launch.threads import run_in_parallel
from quantmill.formats.search import get_feedback_search_format

# Rounding one element with feedback takes about as long as quantizing this many without.
_RELATIVE_COST = 128


def round_tiles(problem: FeedbackProblem, buffers: FeedbackBuffers, diagonal: int) -> None:
    scheme, row_tiles = problem.scheme, problem.get_row_tiles(diagonal)
    config = KernelConfig(
        float_codes=scheme.value_type.minifloat is not None, precomputed_scales=not has_searched_scales(scheme)
    )
    arguments = (
        (get_code_format(scheme), get_scale_format(scheme), get_feedback_search_format(scheme)),
        FeedbackShape(problem.row_count, problem.col_count, problem.tile_rows, problem.tile_cols, problem.block_cols),
        FeedbackAddresses(*(buffer.data_ptr() for buffer in buffers)),
        diagonal,
        row_tiles.start,
        len(row_tiles),
    )
    kernel, tile_count = (
        compile_kernel(make_feedback_kernel, config, 0, 0, *arguments),
        problem.group_count * len(row_tiles),
    )
    cost = tile_count * problem.tile_rows * problem.tile_cols * _RELATIVE_COST
    run_in_parallel(lambda first, end: kernel(first, end, *arguments), tile_count, cost)
