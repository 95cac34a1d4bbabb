"""The disk quota that uploads, Hub downloads and outputs share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException


class StorageQuota:
    def __init__(self, max_bytes: int, get_stored_bytes: Callable[[], int], rescan: Callable[[], None]) -> None:
        """`get_stored_bytes` reads running totals. `rescan` corrects them for files that were removed externally."""
        self._max_bytes, self._get_stored_bytes, self._rescan = max_bytes, get_stored_bytes, rescan
        self._reserved_bytes = 0
        self._lock = threading.RLock()

    @property
    def used_bytes(self) -> int:
        return self._get_stored_bytes() + self._reserved_bytes

    def check_capacity(self, size: int, already_reserved: int = 0) -> None:
        with self._lock:
            if self.used_bytes - already_reserved + size <= self._max_bytes:
                return
            self._rescan()
            if (used_bytes := self.used_bytes - already_reserved) + size > self._max_bytes:
                raise HTTPException(
                    507,
                    f"{size} more bytes exceed the disk quota: {used_bytes} of {self._max_bytes} bytes are used "
                    "(QUANTMILL_MAX_STORAGE_BYTES); remove jobs or uploads",
                )

    @contextmanager
    def open_reservation(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that grows the reservation to a size. Add stored bytes to the totals before the exit."""
        reserved_bytes = 0

        def grow_reservation(size: int) -> None:
            nonlocal reserved_bytes
            with self._lock:
                self.check_capacity(size, reserved_bytes)
                self._reserved_bytes += max(0, size - reserved_bytes)
                reserved_bytes = max(reserved_bytes, size)

        try:
            yield grow_reservation
        finally:
            with self._lock:
                self._reserved_bytes -= reserved_bytes
