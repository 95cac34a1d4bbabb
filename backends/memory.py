"""Output allocation."""

import math

import numpy as np
import torch
from torch import Tensor

from quantmill.formats.geometry import Shape

_HUGE_PAGE_BYTES = 2 << 20
# NumPy requests huge pages for arrays of at least this size. Without them, page faults take longer than the kernel.
_MIN_HUGE_PAGE_ALLOCATION = 4 << 20


def allocate_tensor(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < _MIN_HUGE_PAGE_ALLOCATION or device.type != "cpu":
        # torch parses separate sizes faster than a tuple.
        return torch.empty(*shape or [()], dtype=dtype, device=device)
    storage = np.empty(byte_count + 2 * _HUGE_PAGE_BYTES, np.uint8)
    start = -storage.ctypes.data % _HUGE_PAGE_BYTES
    return torch.from_numpy(storage[start : start + byte_count]).view(dtype).view(shape)
