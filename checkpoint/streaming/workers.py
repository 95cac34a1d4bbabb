"""The thread pool of a task.

Each thread reads, converts and writes one chunk while that chunk is in the CPU cache. There are more threads than
cores, so computation overlaps disk I/O. On a GPU each thread has its own stream, so transfers overlap kernels.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from quantmill.backends.thread_budget import get_core_count, set_concurrent_callers
from quantmill.ops.device_transfer import set_thread_stream

# Buffer memory grows with the thread count. Above this count, the disk or the GIL is the bottleneck.
_MAX_THREAD_COUNT = 8
_IO_THREAD_COUNT = 2


def _initialize_thread(device: torch.device, thread_count: int) -> None:
    set_thread_stream(device)
    set_concurrent_callers(thread_count)


class WorkerPool(ThreadPoolExecutor):
    def __init__(self, device: torch.device) -> None:
        self._thread_count = min(get_core_count() + _IO_THREAD_COUNT, _MAX_THREAD_COUNT)
        super().__init__(self._thread_count, "quantmill-job", _initialize_thread, (device, self._thread_count))

    def run_in_order[Result](self, steps: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        """Runs `steps` concurrently with bounded lookahead, and yields their results in submission order."""
        pending: deque[Future[Result]] = deque()
        for step in steps:
            pending.append(self.submit(step))
            if len(pending) > 2 * self._thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
