"""The number of CPU threads that a caller's kernels may use."""

import threading

import torch

from quantmill.backends.cpu_quota import read_cpu_quota


class _ThreadState(threading.local):
    caller_count = 1


_THREAD_STATE = _ThreadState()


def set_concurrent_callers(caller_count: int) -> None:
    """Divides the current thread's budget by `caller_count`, so that concurrent callers do not oversubscribe cores."""
    _THREAD_STATE.caller_count = caller_count


def get_core_count() -> int:
    """Returns torch's thread count, limited to the cgroup's CPU quota, which torch ignores."""
    thread_count = torch.get_num_threads()
    return min(thread_count, read_cpu_quota() or thread_count)


def apply_cpu_quota() -> None:
    """Limits torch's thread count to the CPU quota. The setting is global, so only quantmill's processes call it."""
    if get_core_count() < torch.get_num_threads():
        torch.set_num_threads(get_core_count())


def get_thread_budget() -> int:
    return max(1, get_core_count() // _THREAD_STATE.caller_count)
