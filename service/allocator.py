"""Configures glibc to return freed memory to the OS, so that QUANTMILL_MAX_MEMORY_BYTES bounds the resident size."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# NumPy requests huge pages from this size on, so a new mapping causes few page faults.
_MMAP_THRESHOLD_BYTES = 4 << 20
# Large enough that malloc reuses the buffers of sockets and small requests.
_TRIM_THRESHOLD_BYTES = 16 << 20


def configure_malloc() -> None:
    """By default, glibc raises its mmap threshold up to 32 MiB, and retains freed blocks in per-thread arenas."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
