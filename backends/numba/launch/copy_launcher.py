"""Launches strided copies."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from torch import Tensor

from quantmill.backends.numba import kernel_functions
from quantmill.backends.numba.codegen.compilation import compile_kernel
from quantmill.backends.numba.codegen.kernel_config import KernelConfig
from quantmill.backends.numba.intrinsics.strided_copy import CopyLayout
from quantmill.formats.geometry import Shape


def copy_tensor(source: Tensor, target: Tensor) -> None:
    """Copies on the calling thread. `source` and `target` must have the same shape and element size."""
    copy = get_copy_function(source.shape, source.stride(), target.stride(), source.element_size())
    copy(source.data_ptr(), target.data_ptr())


@lru_cache(maxsize=1024)
def get_copy_function(
    shape: Shape, source_strides: Shape, target_strides: Shape, item_bytes: int
) -> Callable[[int, int], None]:
    """Returns `copy(source_address, target_address)`, whose inner loops cover the fastest axis of each tensor."""
    axes = [
        (size, source_stride * item_bytes, target_stride * item_bytes)
        for size, source_stride, target_stride in zip(shape, source_strides, target_strides, strict=True)
        if size != 1
    ]
    axes.sort(key=lambda axis: -axis[2])
    cols = axes.pop() if axes else (1, item_bytes, item_bytes)
    axes.sort(key=lambda axis: -axis[1])
    rows = axes.pop() if axes else (1, 0, 0)
    offsets = np.zeros((1, 2), np.int64)
    for size, *strides in axes:
        offsets = (offsets[:, None] + np.outer(np.arange(size), strides)).reshape(-1, 2)
    layout = CopyLayout(rows[0], cols[0], rows[1], cols[1], rows[2], cols[2])
    config = KernelConfig(item_bytes=item_bytes)
    kernel_function = compile_kernel(kernel_functions.make_copy_kernel, config, layout, offsets, 0, 0)
    return lambda source, target: kernel_function(layout, offsets, source, target)
