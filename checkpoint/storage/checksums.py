"""SHA-256 checksums of files, in the format of `sha256sum` and the Hugging Face Hub."""

import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from quantmill.ops.files.file_io import read_at_offset, translate_file_errors

_READ_BYTES = 1 << 20
# Bounds the time that an interrupted job waits for the hashing thread.
_TASK_BYTES = 64 << 20


def compute_sha256(path: Path) -> str:
    with translate_file_errors("read", path), path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class IncrementalChecksum(ExitStack):
    """Hashes a file's prefix on a background thread, while the rest is still being written."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._hash, self._buffer = path, hashlib.sha256(), memoryview(bytearray(_READ_BYTES))
        self._size = 0
        self._tasks: list[Future[None]] = []
        self._descriptor = os.open(path, os.O_RDONLY)
        self.callback(os.close, self._descriptor)
        self._thread = ThreadPoolExecutor(1, "quantmill-checksum")
        self.callback(self._thread.shutdown, cancel_futures=True)

    def hash_prefix(self, size: int) -> None:
        """Schedules the first `size` bytes for hashing. They must not be modified afterwards."""
        for start in range(self._size, size, _TASK_BYTES):
            self._tasks.append(self._thread.submit(self._hash_range, start, min(start + _TASK_BYTES, size)))
        self._size = max(self._size, size)

    def get_digest(self) -> str:
        for task in self._tasks:
            task.result()
        return self._hash.hexdigest()

    def _hash_range(self, start: int, end: int) -> None:
        with translate_file_errors("read", self._path):
            for offset in range(start, end, _READ_BYTES):
                read_at_offset(self._descriptor, offset, chunk := self._buffer[: end - offset])
                self._hash.update(chunk)
