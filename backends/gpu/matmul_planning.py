"""Plans the matmuls on packed weights: gemv with float32 FMA instructions, and gemm on tensor cores."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from quantmill.backends.constants import VECTOR_WIDTH
from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.backends.gpu.launch import KernelConfig, Launch
from quantmill.backends.gpu.planning import build_kernel_config, get_format_constants, needs_int64_indices
from quantmill.backends.layout import round_up_to_power_of_two
from quantmill.backends.problem import QuantizationProblem
from quantmill.formats.geometry import ceil_div, get_declared_extents
from quantmill.formats.scheme import Scheme
from quantmill.formats.scheme_text import FULL_AXIS

_GEMV_THREADS = 128
# Saturates an H100's memory bandwidth. It is constant so that the summation order is the same on every GPU.
TARGET_WARP_COUNT = 2048
_BUFFER_NAMES = ("tensor", "data", "scales", "global_scale", "partial_sums", "bias", "out")
_BF16_SIGNIFICANT_BITS = 8


class GemmTiling(NamedTuple):
    """A thread block processes `row_count` weight rows and `token_count` tokens, in K steps of `step_codes` codes."""

    row_count: int
    token_count: int
    warp_count: int
    stage_count: int
    step_codes: int
    # K is split across thread blocks until the grid has at least this size.
    min_grid: int = 1


@lru_cache(maxsize=4096)
def get_gemv_split_count(problem: QuantizationProblem, token_count: int, warps_per_group: int) -> int:
    return int(plan_gemv(problem, token_count, 0, warps_per_group).constants["split_count"])


def plan_gemv(problem: QuantizationProblem, token_count: int, bias_size: int, warps_per_group: int) -> Launch:
    """Assigns each group of weight rows to one CUDA warp or one Triton program, and splits K to occupy the GPU."""
    (rows, cols), block_cols = problem.shape, problem.geometry.extents[1]
    height = round_up_to_power_of_two(token_count)
    # A lane loads 128 bits of codes, or fewer if the load would cross a block or row boundary.
    width = math.gcd(128 // problem.scheme.value_type.bits, cols, block_cols)
    rows_per_group, step = 4 if height <= 4 else 2, 32 * warps_per_group * width
    row_group_count = ceil_div(rows, rows_per_group)
    split_k_size = ceil_div(ceil_div(cols, ceil_div(TARGET_WARP_COUNT, row_group_count * warps_per_group)), step) * step
    config, constants = _plan_matmul("gemv", problem, token_count, bias_size, split_k_size)
    config = config._replace(thread_count=_GEMV_THREADS, tile_count=rows_per_group, height=height, width=width)
    constants |= {
        "row_group_count": row_group_count,
        "row_vectors": cols // VECTOR_WIDTH,
        "split_k_vectors": split_k_size // VECTOR_WIDTH,
    }
    grid = ceil_div(row_group_count * constants["split_count"] * warps_per_group * 32, _GEMV_THREADS)
    return Launch(config, grid, _BUFFER_NAMES, constants)


def plan_gemm(problem: QuantizationProblem, token_count: int, bias_size: int, tiling: GemmTiling) -> Launch:
    """The config's `width` is the number of codes in a K step that share a scale, or 0 for one scale per row."""
    (rows, cols), scheme = problem.shape, problem.scheme
    tile_count = ceil_div(rows, tiling.row_count) * ceil_div(token_count, tiling.token_count)
    # A split of fewer steps would not fill the pipeline of loads.
    step_count = max(ceil_div(cols, tiling.step_codes * ceil_div(tiling.min_grid, tile_count)), 2 * tiling.stage_count)
    config, constants = _plan_matmul("gemm", problem, token_count, bias_size, step_count * tiling.step_codes)
    width = min(max(get_declared_extents(scheme, 2)[-1], 0), tiling.step_codes)
    config = config._replace(
        thread_count=32 * tiling.warp_count,
        tile_count=tiling.row_count,
        height=tiling.token_count,
        width=width,
        stage_count=tiling.stage_count,
        splits_weights=0 < width < tiling.step_codes and not _has_exact_weights(scheme),
    )
    constants |= {"row_code_vectors": problem.row_bits // 128, "steps_per_split": step_count}
    return Launch(config, tile_count * constants["split_count"], _BUFFER_NAMES, constants)


def get_gemm_unsupported_reason(scheme: Scheme, dtype: torch.dtype, step_codes: int) -> str | None:
    block_cols = get_declared_extents(scheme, 2)[-1]
    if dtype == torch.float32:
        return f"tensor cores require float16 or bfloat16 activations, got {dtype}"
    if block_cols != FULL_AXIS and block_cols.bit_count() != 1:
        return f"the block length must be a power of two, got {block_cols}"
    # For blocks shorter than a K step, the scale is multiplied into the 16-bit weights.
    fits_float16 = scheme.scale == "ue4m3" and scheme.value_type.bits <= 4
    if dtype == torch.float16 and 0 < block_cols < step_codes and not fits_float16:
        return f"float16 with scale={scheme.scale} requires a block length of at least {step_codes}, got {block_cols}"
    return None


def plan_partial_sums(problem: QuantizationProblem, token_count: int, bias_size: int, split_count: int) -> Launch:
    """Plans the reduction of a split-K matmul's partial sums."""
    output_count = problem.shape[0] * token_count
    config = KernelConfig(
        "reduce_partial_sums", needs_int64_indices(output_count * split_count), FLOAT_TYPES[problem.dtype].name
    )
    constants = {
        "row_count": problem.shape[0],
        "token_count": token_count,
        "split_count": split_count,
        "bias_size": bias_size,
    }
    return Launch(config, ceil_div(output_count, config.thread_count), ("partial_sums", "bias", "out"), constants)


def _plan_matmul(
    kernel_name: str, problem: QuantizationProblem, token_count: int, bias_size: int, split_k_size: int
) -> tuple[KernelConfig, dict[str, Any]]:
    (rows, cols), (block_rows, block_cols) = problem.shape, problem.geometry.extents
    split_count = ceil_div(cols, split_k_size)
    use_int64_indices = needs_int64_indices(
        problem.element_count, token_count * (cols + split_k_size), token_count * rows * split_count
    )
    constants = get_format_constants("linear", problem.scheme) | {
        "row_count": rows,
        "token_count": token_count,
        "split_count": split_count,
        "bias_size": bias_size,
        "block_rows": block_rows,
        "block_shift": (63 if use_int64_indices else 31) if block_cols == cols else block_cols.bit_length() - 1,
        "scale_cols": problem.geometry.scales_shape[1],
    }
    config = build_kernel_config(kernel_name, "linear", problem, use_int64_indices)
    return config._replace(kernel_name=kernel_name), constants


def _has_exact_weights(scheme: Scheme) -> bool:
    """Returns whether bfloat16 represents every product of a code and a stored scale exactly."""
    value = scheme.value_type
    code_bits = value.minifloat.mantissa_bits + 1 if value.minifloat else value.bits - 1
    return code_bits + scheme.scale_type.mantissa_bits + 1 <= _BF16_SIGNIFICANT_BITS
