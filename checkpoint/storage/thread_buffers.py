"""Thread-local scratch memory for chunks."""

import math
import threading
from functools import lru_cache, partial

import torch
from torch import Tensor

from quantmill.backends.memory import allocate_tensor
from quantmill.formats.geometry import Shape
from quantmill.registry.devices import CPU


class ThreadBuffers(threading.local):
    """Thread-local memory that is reused for each chunk."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._memory: dict[tuple[str, torch.device], Tensor] = {}
        # Each torch call releases the GIL, so the views are cached too.
        self._views = lru_cache(maxsize=64)(partial(_create_view, self._memory))

    def get_buffer(self, buffer_key: str, shape: Shape, dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
        byte_count = math.prod(shape) * dtype.itemsize
        memory = self._memory.get((buffer_key, device))
        if memory is None or memory.nbytes < byte_count:
            self._memory[buffer_key, device] = (
                torch.empty(byte_count, dtype=torch.uint8, device=CPU, pin_memory=True)
                if self._pinned and device == CPU
                else allocate_tensor((byte_count,), torch.uint8, device)
            )
            self._views.cache_clear()
        return self._views(buffer_key, shape, dtype, device)


def _create_view(
    memory: dict[tuple[str, torch.device], Tensor],
    buffer_key: str,
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    return memory[buffer_key, device][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
