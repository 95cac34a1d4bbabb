"""Shares open files between threads, within the process's limit on file descriptors."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Far below the usual `ulimit -n` of 1024. A file that a thread is using is never closed.
_MAX_OPEN_FILES = 32


class DescriptorPool:
    def __init__(self) -> None:
        # Ordered from least to most recently used.
        self._descriptors: dict[tuple[Path, int], int] = {}
        self._user_counts: Counter[int] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def open(self, path: Path, flags: int) -> Iterator[int]:
        with self._lock:
            descriptor = self._descriptors.pop((path, flags), None)
            if descriptor is None:
                self._close_idle_files(_MAX_OPEN_FILES - 1)
                descriptor = os.open(path, flags)
            self._descriptors[path, flags] = descriptor
            self._user_counts[descriptor] += 1
        try:
            yield descriptor
        finally:
            with self._lock:
                self._user_counts[descriptor] -= 1

    def close(self) -> None:
        with self._lock:
            self._close_idle_files(0)

    def _close_idle_files(self, max_open_files: int) -> None:
        idle_keys = [key for key, descriptor in self._descriptors.items() if not self._user_counts[descriptor]]
        for key in idle_keys[: max(0, len(self._descriptors) - max_open_files)]:
            os.close(self._descriptors.pop(key))
