"""The resources that all requests share: memory, thread pools and the kernel quota."""

import threading
from concurrent.futures import ThreadPoolExecutor

from quantmill.service.http.limits import KernelQuota
from quantmill.service.http.semaphore import WeightedSemaphore
from quantmill.service.settings import Settings


class SharedResources:
    def __init__(self, settings: Settings, stopping: threading.Event) -> None:
        self.settings, self.stopping = settings, stopping
        # Lock order: a request acquires these three in the order listed, and each only once, which prevents deadlock.
        self.body_memory = WeightedSemaphore(settings.max_memory_bytes // 2)
        self.parity_slot = WeightedSemaphore(1)
        self.compute_memory = WeightedSemaphore(settings.max_memory_bytes // 2)
        self.waiting_count = 0
        self.kernel_quota = KernelQuota(settings.max_kernels)
        self.compute_executor = ThreadPoolExecutor(settings.compute_threads, "quantmill-compute")
        # A parity run takes minutes, so it must not occupy a thread of `compute_executor`.
        self.parity_executor = ThreadPoolExecutor(1, "quantmill-parity")
