"""Plans the kernels for row-major tensors."""

from functools import lru_cache

from quantmill.backends.constants import VECTOR_WIDTH
from quantmill.backends.gpu.launch import Launch
from quantmill.backends.gpu.planning import (
    BUFFER_NAMES,
    ScaleSource,
    build_kernel_config,
    get_conversion,
    get_format_constants,
    needs_int64_indices,
)
from quantmill.backends.layout import MAX_ROW_ELEMENTS, round_up_to_power_of_two
from quantmill.backends.problem import BatchedMatrixLayout, QuantizationProblem, get_problem
from quantmill.formats.geometry import ceil_div
from quantmill.formats.scheme import Scheme
from quantmill.formats.search import get_search_format

# A block that does not fit in registers is split into tiles of this width.
_SPLIT_TILE_WIDTH = 8192
_MIN_THREADS, _MAX_THREADS = 256, 512
_PARTIAL_AMAX_SCHEME = Scheme("q8s", (MAX_ROW_ELEMENTS,), store="native")


def plan_vector(
    operation: str,
    problem: QuantizationProblem,
    hardware: bool = False,
    scale_source: ScaleSource = "",
    weighted: bool = False,
) -> Launch:
    """A tile is a block padded to powers of two. A block that is too large is split into `tiles_per_block` tiles."""
    matrix, scheme = _get_matrix_layout(problem, weighted), problem.scheme
    height, width = round_up_to_power_of_two(matrix.block_rows), round_up_to_power_of_two(matrix.block_cols)
    tiles_per_block = 1
    if height * width > MAX_ROW_ELEMENTS:
        width, tiles_per_block = _SPLIT_TILE_WIDTH, ceil_div(matrix.block_cols, _SPLIT_TILE_WIDTH)
    # Four adjacent threads fill a memory sector. In larger tiles, each thread processes two or four vectors.
    vector_count = height * width // VECTOR_WIDTH
    vectors_per_thread = 1 if vector_count <= 4 else 2 if vector_count <= _MAX_THREADS else 4
    threads_per_tile = min(vector_count // vectors_per_thread, _MAX_THREADS)
    thread_count = max(threads_per_tile, _MIN_THREADS)
    config = build_kernel_config("vector", operation, problem, needs_int64_indices(problem.element_count))._replace(
        thread_count=thread_count,
        tile_count=thread_count // threads_per_tile,
        height=height,
        width=width,
        flat=matrix.rows == 1,
        conversion=get_conversion(operation, scheme.value, problem.dtype) if hardware else "",
        has_scale_input=bool(scale_source),
        weighted=weighted,
    )
    scale_cols = ceil_div(matrix.cols, matrix.block_cols)
    block_count = ceil_div(matrix.rows, matrix.block_rows) * scale_cols
    constants = get_format_constants(operation, scheme, scale_source) | {
        "row_count": matrix.rows,
        "row_vectors": matrix.cols // VECTOR_WIDTH,
        "block_rows": matrix.block_rows,
        "block_vectors": matrix.block_cols // VECTOR_WIDTH,
        "scale_cols": scale_cols,
        "block_count": block_count,
        "tiles_per_block": tiles_per_block,
    }
    if operation == "search":
        constants["search_format"] = get_search_format(scheme, weighted)
    grid = ceil_div(block_count, config.tile_count) * tiles_per_block
    return Launch(config, grid, BUFFER_NAMES[operation], constants)


@lru_cache(maxsize=4096)
def fits_one_tile(problem: QuantizationProblem, weighted: bool = False) -> bool:
    """Returns whether a block fits in one thread block, which can then choose its scale in a single pass."""
    matrix = _get_matrix_layout(problem, weighted)
    # Importance is indexed by column, so a block of several full rows cannot be flattened into one row.
    if weighted and matrix.block_rows > 1 and matrix.block_cols == matrix.cols:
        return False
    return round_up_to_power_of_two(matrix.block_rows) * round_up_to_power_of_two(matrix.block_cols) <= MAX_ROW_ELEMENTS


@lru_cache(maxsize=4096)
def get_partial_amax_problem(problem: QuantizationProblem) -> QuantizationProblem:
    """Returns the flattened problem with one block per thread block, whose amax values need no atomics."""
    return get_problem(_PARTIAL_AMAX_SCHEME, (problem.element_count,), problem.dtype)


def _get_matrix_layout(problem: QuantizationProblem, weighted: bool) -> BatchedMatrixLayout:
    return problem.matrix_layout if weighted else problem.matrix_layout.flatten_rows(problem.scheme.codes_per_word)
