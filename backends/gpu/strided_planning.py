"""Plans the kernels for arbitrary layouts. A thread processes one word of `data`, or one element if there is none."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantmill.backends.gpu.launch import Launch
from quantmill.backends.gpu.planning import (
    BUFFER_NAMES,
    ScaleSource,
    build_kernel_config,
    get_format_constants,
    get_storage_length,
    needs_int64_indices,
)
from quantmill.backends.layout import get_row_major_strides
from quantmill.backends.problem import QuantizationProblem
from quantmill.formats.geometry import Shape, ceil_div
from quantmill.formats.search import get_search_format

_TABLES_IN_GRAPHS: set[Tensor] = set()


class Strides(NamedTuple):
    """The strides of a launch's buffers; empty for an absent buffer. `blocks` has one entry per block."""

    tensor: Shape
    data: Shape
    blocks: Shape


def plan_strided(
    operation: str,
    problem: QuantizationProblem,
    strides: Strides,
    words_per_block: int,
    scale_source: ScaleSource = "",
    rounding_bias: float = 0.0,
    weighted: bool = False,
) -> Launch:
    """The last buffer is the table from `get_axis_table`."""
    shape, geometry, packed_axis = problem.shape, problem.geometry, problem.geometry.packed_axis
    word_count = math.prod(geometry.data_shape) if strides.data else problem.element_count
    constants = get_format_constants(operation, problem.scheme, scale_source)
    if operation == "errors":
        constants |= {"rounding_bias": rounding_bias, "search_format": get_search_format(problem.scheme, weighted)}
    constants |= {
        "rank": len(shape),
        "word_count": word_count,
        "packed_length": shape[packed_axis],
        "packed_extent": geometry.extents[packed_axis],
        "tensor_stride": strides.tensor[packed_axis] if strides.tensor and shape[packed_axis] > 1 else 0,
        "scale_stride": strides.blocks[packed_axis] if geometry.scales_shape[packed_axis] > 1 else 0,
        "contiguous_scale_stride": get_row_major_strides(geometry.scales_shape)[packed_axis],
    }
    config = build_kernel_config("strided", operation, problem, _needs_int64_indices(problem, strides))._replace(
        codes_per_word=problem.scheme.codes_per_word if strides.data else 1,
        tile_count=words_per_block,
        has_scale_input=bool(scale_source),
        weighted=weighted,
    )
    return Launch(config, ceil_div(word_count, words_per_block), (*BUFFER_NAMES[operation], "axis_table"), constants)


def get_axis_table(problem: QuantizationProblem, strides: Strides, device: torch.device) -> Tensor:
    """Returns a cached table: an upload synchronizes, which CUDA graph capture forbids. Captured tables stay alive."""
    table = _upload_axis_table(problem, strides, device, _needs_int64_indices(problem, strides))
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _TABLES_IN_GRAPHS.add(table)
    return table


@lru_cache(maxsize=4096)
def _upload_axis_table(
    problem: QuantizationProblem, strides: Strides, device: torch.device, use_int64_indices: bool
) -> Tensor:
    """Builds one row per axis, innermost first.

    The columns are the axis size, the increment along the packed axis, the block extent, and the strides of the tensor,
    the data, the per-block buffer and its contiguous copy. The packed axis has only the data stride here: its other
    strides apply to each code, and are launch constants.
    """
    shape, geometry = problem.shape, problem.geometry
    codes_per_word = problem.scheme.codes_per_word if strides.data else 1
    tensor_strides, data_strides = strides.tensor or (0,) * len(shape), strides.data or (0,) * len(shape)
    buffer_strides = (tensor_strides, data_strides, strides.blocks, get_row_major_strides(geometry.scales_shape))
    table = [
        (ceil_div(size, codes_per_word), codes_per_word, 1, 0, data_strides[axis], 0, 0)
        if axis == geometry.packed_axis
        else (size, 0, geometry.extents[axis], *(axis_strides[axis] for axis_strides in buffer_strides))
        for axis, size in reversed(list(enumerate(shape)))
    ]
    # The stride of a size-1 axis is arbitrary, so it may overflow int32 without effect.
    return torch.tensor(table, device="cpu").to(device, torch.int64 if use_int64_indices else torch.int32)


def _needs_int64_indices(problem: QuantizationProblem, strides: Strides) -> bool:
    """Checks both the element count and the storage lengths, which padding and strides can make larger."""
    shapes = (problem.shape, problem.geometry.data_shape, problem.geometry.scales_shape)
    views = zip(shapes, strides, strict=True)
    lengths = (get_storage_length(shape, view_strides) for shape, view_strides in views if view_strides)
    return needs_int64_indices(problem.element_count, *lengths)
