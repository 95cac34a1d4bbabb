"""Flags that describe how a problem and its buffers differ from the contiguous case, for kernel selection."""

import math
from enum import IntFlag
from functools import lru_cache
from typing import TYPE_CHECKING

from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.constants import DATA_ALIGNMENT, TILE_EDGE, VECTOR_WIDTH
from quantmill.formats.geometry import Shape, get_declared_extents
from quantmill.formats.scheme import Scheme
from quantmill.formats.scheme_text import FULL_AXIS

if TYPE_CHECKING:
    from quantmill.backends.problem import QuantizationProblem

# The maximum number of elements in a GPU thread block's registers. A tile needs more address registers than a row.
MAX_ROW_ELEMENTS, MAX_TILE_ELEMENTS = 1 << 15, 1 << 14
# A tiled kernel has shared memory for the scales of blocks of at least this many elements.
_MIN_TILED_BLOCK = 16
# With fewer rows, the errors of rounding a weight to 16 bits do not average out, and could exceed the tolerance.
MIN_HALF_MATMUL_ROWS = 256


class Layout(IntFlag):
    CONTIGUOUS = 0
    STRIDED = 1
    OUTER_PACKED = 2
    MISALIGNED = 4
    RAGGED = 8
    MULTI_TILE_BLOCKS = 16
    # The flags above can exclude a kernel, and those below can be required by one.
    # Each buffer is an aligned matrix with one contiguous axis.
    MATRICES = 32
    COLUMN_MAJOR_TENSOR = 64
    COLUMN_MAJOR_DATA = 128
    # The remaining flags describe a matmul's weight. The size of each packed row is a multiple of 128 bits.
    VECTOR_ROWS = 256
    # The block width is the row length, or a power of two of at least VECTOR_WIDTH.
    GEMV_BLOCKS = 512
    # There are at least MIN_HALF_MATMUL_ROWS rows.
    MANY_ROWS = 1024

    def get_unsupported_reason(self, supported_flags: int = 0) -> str | None:
        """Describes the flags that exclude a kernel that supports only `supported_flags`, or returns None."""
        flags = self & ~supported_flags
        return " and ".join(description for flag, description in _FLAG_DESCRIPTIONS.items() if flag & flags) or None


_FLAG_DESCRIPTIONS = {
    Layout.STRIDED: "a buffer is not row-major",
    Layout.OUTER_PACKED: "the packed axis is not the last",
    Layout.MISALIGNED: f"a buffer is not aligned to {VECTOR_WIDTH} bytes",
    Layout.RAGGED: f"the row length or block width is not a multiple of {VECTOR_WIDTH}",
    Layout.MULTI_TILE_BLOCKS: f"blocks are tiles of over {MAX_TILE_ELEMENTS} elements, or do not tile one matrix",
}
# Integer copies, because IntFlag arithmetic would add 10% to a small call.
_STRIDED, _MISALIGNED = int(Layout.STRIDED), int(Layout.MISALIGNED)


def get_layout(problem: "QuantizationProblem", tensor: Tensor | None, buffers: QuantizedBuffers | None) -> int:
    """Returns the Layout flags of a call. An argument that is None is absent, or is aligned and row-major."""
    layout, addresses = problem.layout, 0
    if tensor is not None:
        addresses = tensor.data_ptr()
        layout |= 0 if tensor.is_contiguous() else _STRIDED
    if buffers is not None:
        addresses |= buffers.data.data_ptr()
        layout |= 0 if buffers.data.is_contiguous() and buffers.scales.is_contiguous() else _STRIDED
    if addresses % VECTOR_WIDTH:
        return layout | _MISALIGNED
    if not layout:
        return 0
    tensor_strides = None if tensor is None else tensor.stride()
    return layout | get_matrix_flags(problem, tensor_strides, None if buffers is None else buffers.data.stride())


def get_matmul_layout(problem: "QuantizationProblem", x: Tensor, weight: QuantizedBuffers) -> int:
    """Returns the Layout flags of a matmul. `problem` describes the weight, and `x` holds row-major activations."""
    layout = get_layout(problem, None, weight) | problem.matmul_flags
    return layout | _MISALIGNED if x.data_ptr() % VECTOR_WIDTH else layout


def get_row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_column_major(strides: Shape) -> bool:
    """`strides` must describe a matrix that has one contiguous axis."""
    return bool(strides) and strides[-1] != 1


def get_tile_extents(scheme: Scheme) -> Shape | None:
    """Returns a block's extents within one tile, or None if the tiled kernels do not support the block shape."""
    extents = tuple(
        TILE_EDGE if extent == FULL_AXIS or extent % TILE_EDGE == 0 else extent
        for extent in get_declared_extents(scheme, 2)
    )
    is_even = len(extents) == 2 and not any(TILE_EDGE % extent for extent in extents)
    return extents if is_even and math.prod(extents) >= _MIN_TILED_BLOCK else None


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


@lru_cache(maxsize=4096)
def get_matrix_flags(problem: "QuantizationProblem", tensor_strides: Shape | None, data_strides: Shape | None) -> int:
    """Returns `MATRICES` with the column-major flags that apply, or 0. Strides that are None mean row-major."""
    scheme, shape = problem.scheme, problem.shape
    if len(shape) not in (2, 3) or not problem.element_count or scheme.packed_dim > 1 or not get_tile_extents(scheme):
        return 0
    tensor_strides = tensor_strides or get_row_major_strides(shape)
    data_strides = data_strides or get_row_major_strides(problem.geometry.data_shape)
    tensor_axis, data_axis = (-2 if is_column_major(strides) else -1 for strides in (tensor_strides, data_strides))
    packed_axis = -1 - scheme.packed_dim
    # Across the packed axis, a thread loads complete words of at most 8 codes, 128 bits at a time.
    data_alignment = DATA_ALIGNMENT if data_axis == packed_axis else VECTOR_WIDTH
    if (
        (data_axis != packed_axis and scheme.codes_per_word > 8)
        or any(shape[axis] % VECTOR_WIDTH for axis in (tensor_axis, data_axis, packed_axis))
        or not _has_aligned_strides(tensor_strides, tensor_axis, VECTOR_WIDTH)
        or not _has_aligned_strides(data_strides, data_axis, data_alignment // problem.data_dtype.itemsize)
    ):
        return 0
    flags = Layout.MATRICES | (Layout.COLUMN_MAJOR_TENSOR if tensor_axis == -2 else 0)
    return int(flags | (Layout.COLUMN_MAJOR_DATA if data_axis == -2 else 0))


def _has_aligned_strides(strides: Shape, contiguous_axis: int, alignment: int) -> bool:
    other_strides = list(strides)
    return other_strides.pop(contiguous_axis) == 1 and not any(stride % alignment for stride in other_strides)
