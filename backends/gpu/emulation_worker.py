"""The emulation worker's main loop. It imports neither torch nor Numba, so that it can start under a sanitizer."""

import ctypes
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantmill.backends.gpu.launch import BufferDescriptor, Launch

Storages = dict[int, NDArray[np.uint8]]
_ALIGNMENT = 256
_LIBC = ctypes.CDLL(None)


def serve_launches(emulate_launch: Callable[[Launch, list[BufferDescriptor | None], Storages], None]) -> None:
    """Reads launches from stdin. Responds to each with the modified bytes, or with an error message."""
    response_stream = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        launch, buffers, originals = pickle.load(sys.stdin.buffer)
        storages = {address: _copy_with_same_alignment(address, content) for address, content in originals.items()}
        response: Any
        try:
            emulate_launch(launch, buffers, storages)
            changed_masks = {address: storages[address] != content for address, content in originals.items()}
            response = {
                address: (mask, storages[address][mask]) for address, mask in changed_masks.items() if mask.any()
            }
        except Exception as error:
            response = f"{type(error).__name__}: {error}"
        for address, storage in storages.items():
            _LIBC.free(ctypes.c_void_p(storage.ctypes.data - address % _ALIGNMENT))
        pickle.dump(response, response_stream)
        response_stream.flush()


def _copy_with_same_alignment(address: int, content: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Returns a copy with the alignment of `address` and no trailing padding, so that ASan detects overflows."""
    memory, misalignment = ctypes.c_void_p(), address % _ALIGNMENT
    if _LIBC.posix_memalign(
        ctypes.byref(memory), ctypes.c_size_t(_ALIGNMENT), ctypes.c_size_t(misalignment + len(content))
    ):
        raise MemoryError(f"posix_memalign failed for a buffer of {len(content)} bytes")
    copy = np.ctypeslib.as_array((ctypes.c_uint8 * len(content)).from_address((memory.value or 0) + misalignment))
    copy[:] = content
    return copy
