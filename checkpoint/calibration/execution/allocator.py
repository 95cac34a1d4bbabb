"""Returns freed memory to the operating system."""

import ctypes

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heaps() -> None:
    """glibc keeps freed memory resident, and fragmentation prevents its reuse. Other C libraries are unaffected."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)
