"""Enforces the disk quota on a job's Hub download."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException

from quantmill.service.jobs.manager import JobManager
from quantmill.service.jobs.storage.records import JobRecord

_POLL_SECONDS = 0.1


@contextmanager
def monitor_download(
    job_manager: JobManager, record: JobRecord, kill_process: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    """Yields a function to call when the download ends. It and the context's exit raise if the quota is exceeded."""
    if not record.download_id:
        yield lambda: None
        return
    monitor = _DownloadMonitor(job_manager, record.download_id, kill_process)
    monitor.start()
    try:
        yield monitor.stop_monitoring
    finally:
        monitor.stop_monitoring()


class _DownloadMonitor(threading.Thread):
    """Polls the cache directory's size, which includes partial files for every transfer method of the Hub client."""

    def __init__(self, job_manager: JobManager, hub_id: str, kill_process: Callable[[], None]) -> None:
        super().__init__(name="quantmill-download-monitor", daemon=True)
        self._job_manager, self._hub_id, self._kill_process = job_manager, hub_id, kill_process
        self._finished = threading.Event()
        self._error: HTTPException | None = None

    def run(self) -> None:
        while not self._finished.wait(_POLL_SECONDS):
            if not self._check_quota():
                self._kill_process()
                return

    def stop_monitoring(self) -> None:
        if not self._finished.is_set():
            self._finished.set()
            self.join()
            self._check_quota()
        if self._error:
            raise self._error

    def _check_quota(self) -> bool:
        self._job_manager.hub_cache.update_size(self._hub_id)
        try:
            self._job_manager.quota.check_capacity(0)
        except HTTPException:
            self._error = HTTPException(
                507,
                f"the download of {self._hub_id} exceeds the disk quota (QUANTMILL_MAX_STORAGE_BYTES); "
                "remove jobs or uploads",
            )
        return self._error is None
