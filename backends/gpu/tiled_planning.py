"""Plans the kernels for matrices with one contiguous axis. Each thread block processes one square tile.

The last two axes of a column-major tensor are swapped, so the kernels handle only row-major tensors.
"""

import math
from typing import Any

from quantmill.backends.constants import DATA_ALIGNMENT, TILE_EDGE, VECTOR_WIDTH
from quantmill.backends.gpu.launch import Launch
from quantmill.backends.gpu.planning import (
    BUFFER_NAMES,
    ScaleSource,
    build_kernel_config,
    get_conversion,
    get_format_constants,
    get_storage_length,
    needs_int64_indices,
)
from quantmill.backends.gpu.strided_planning import Strides
from quantmill.backends.layout import get_row_major_strides, get_tile_extents, is_column_major
from quantmill.backends.problem import QuantizationProblem
from quantmill.formats.geometry import Shape, ceil_div


def plan_tiled(
    operation: str,
    problem: QuantizationProblem,
    strides: Strides,
    hardware: bool = False,
    scale_source: ScaleSource = "",
) -> Launch:
    """For "repack", `strides.data` describes the source words; the output is row-major.

    The launch's tensor strides count vectors of VECTOR_WIDTH elements, and its data strides DATA_ALIGNMENT bytes.
    """
    geometry, word_bytes = problem.geometry, problem.data_dtype.itemsize
    is_swapped = is_column_major(strides.tensor)

    def orient_axes(values: Shape, batch_default: int) -> Shape:
        batch, rows, cols = (batch_default, *values)[-3:]
        return (batch, cols, rows) if is_swapped else (batch, rows, cols)

    def orient_strides(shape: Shape, values: Shape) -> Shape:
        """Sets the stride of each size-1 axis to 0: it is arbitrary, and the whole batch may share one scale."""
        return orient_axes(tuple(stride * (size > 1) for size, stride in zip(shape, values, strict=True)), 0)

    batch_count, rows, cols = orient_axes(problem.shape, 1)
    _, block_rows, block_cols = orient_axes(geometry.extents, 1)
    constants: dict[str, Any] = get_format_constants(operation, problem.scheme, scale_source)
    constants |= {"row_count": rows, "row_vectors": cols // VECTOR_WIDTH}
    config = build_kernel_config("tiled", operation, problem, use_int64_indices=False)
    sizes = [problem.element_count]
    if strides.tensor:
        batch_stride, row_stride, _ = orient_strides(problem.shape, strides.tensor)
        constants["tensor_batch_stride"] = batch_stride // VECTOR_WIDTH
        constants["tensor_row_stride"] = row_stride // VECTOR_WIDTH
        constants |= {"block_rows": block_rows, "block_cols": block_cols}
        for name, values in (("scale", strides.blocks), ("scale_input", get_row_major_strides(geometry.scales_shape))):
            oriented = orient_strides(geometry.scales_shape, values)
            constants |= {
                f"{name}_{axis}_stride": stride for axis, stride in zip(("batch", "row", "col"), oriented, strict=True)
            }
        _, height, width = orient_axes(get_tile_extents(problem.scheme) or (), 1)
        conversion = get_conversion(operation, problem.scheme.value, problem.dtype) if hardware else ""
        config = config._replace(height=height, width=width, conversion=conversion, has_scale_input=bool(scale_source))
        # Rows past the end of the last tile are masked, but their offsets are computed.
        sizes += [get_storage_length(problem.shape, strides.tensor) + TILE_EDGE * row_stride]
        sizes += [get_storage_length(geometry.scales_shape, strides.blocks)]
    if strides.data:
        transposed_data = is_column_major(strides.data) != is_swapped
        batch_stride, *matrix_strides = orient_strides(geometry.data_shape, strides.data)
        constants["data_batch_stride"] = batch_stride * word_bytes // DATA_ALIGNMENT
        constants["data_leading_stride"] = matrix_strides[transposed_data] * word_bytes // DATA_ALIGNMENT
        config = config._replace(
            codes_per_word=problem.scheme.codes_per_word,
            packed_rows=bool(problem.scheme.packed_dim) != is_swapped,
            transposed_data=transposed_data,
        )
        data_length = get_storage_length(geometry.data_shape, strides.data) + TILE_EDGE * max(matrix_strides)
        sizes += [data_length * word_bytes]
    grid = math.prod((batch_count, ceil_div(rows, TILE_EDGE), ceil_div(cols, TILE_EDGE)))
    config = config._replace(use_int64_indices=needs_int64_indices(*sizes))
    return Launch(config, grid, BUFFER_NAMES[operation], constants)
