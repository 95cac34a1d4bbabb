"""Runs a kernel on torch's OpenMP threads.

These threads spin after each torch operation, so a separate pool would compete with them for the cores. Numba's
threading layers also abort under concurrent callers, whereas OpenMP creates a team for each caller.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from quantmill.backends.subnormals import preserve_subnormals
from quantmill.backends.thread_budget import get_thread_budget

_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_GOMP_PARALLEL_TYPE = ctypes.CFUNCTYPE(None, _CALLBACK_TYPE, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
# Minimum work per thread. Fewer elements take less time than waking a sleeping thread.
_ELEMENTS_PER_THREAD = 1 << 20
# Multiple work ranges per thread balance the load if a thread starts late or is preempted.
_RANGES_PER_THREAD = 8
# Linux's PF_FORKNOEXEC process flag, which also detects a fork that happened before this module was imported.
_FORKED_WITHOUT_EXEC = 0x40
_PROC_STAT_PATH = Path("/proc/self/stat")
_forked = _PROC_STAT_PATH.exists() and bool(
    int(_PROC_STAT_PATH.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
)


def get_thread_count() -> int:
    """Returns 1 in a forked child, which inherits OpenMP's team but not its threads and would deadlock."""
    return 1 if _forked or not get_gomp_parallel_address() else get_thread_budget()


@cache
def get_gomp_parallel_address() -> int:
    """Returns the address of `GOMP_parallel(function, argument, threads, flags)`, or 0 if torch lacks it."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


def run_in_parallel[Result](
    process_range: Callable[[int, int], Result], task_count: int, element_count: int
) -> list[Result]:
    """Calls `process_range(first, end)` on ranges that partition range(task_count). The results are unordered."""
    if (
        element_count < 2 * _ELEMENTS_PER_THREAD
        or (thread_count := min(get_thread_count(), element_count // _ELEMENTS_PER_THREAD, task_count)) == 1
    ):
        return [process_range(0, task_count)]
    range_count = min(thread_count * _RANGES_PER_THREAD, task_count)
    work_ranges = iter(
        [(task_count * index // range_count, task_count * (index + 1) // range_count) for index in range(range_count)]
    )
    results: list[Result] = []
    errors: list[BaseException] = []

    @preserve_subnormals
    def run_worker(_: Any) -> None:
        try:
            for first, end in work_ranges:
                results.append(process_range(first, end))
        # Exceptions, including KeyboardInterrupt, cannot propagate through C frames.
        except BaseException as error:
            errors.append(error)

    _GOMP_PARALLEL_TYPE(get_gomp_parallel_address())(_CALLBACK_TYPE(run_worker), None, thread_count, 0)
    if errors:
        raise errors[0]
    return results


def _record_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_record_fork)
