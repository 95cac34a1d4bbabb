"""Starts queued jobs on idle devices, oldest first, and kills cancelled jobs."""

import logging
import threading
import time
from collections.abc import Iterator

from quantmill.registry.devices import find_usable_gpus
from quantmill.service.jobs.execution.attempt import JobAttempt
from quantmill.service.jobs.execution.retention import run_retention_loop
from quantmill.service.jobs.manager import JobManager
from quantmill.service.jobs.placement import list_device_slots
from quantmill.service.jobs.progress import JobProgress
from quantmill.service.jobs.storage.records import ACTIVE_STATES, JobRecord, State

_LOG = logging.getLogger("quantmill.jobs")
_POLL_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30
_MAX_CRASH_COUNT = 3


class Scheduler:
    def __init__(self, job_manager: JobManager, stopping: threading.Event) -> None:
        self._job_manager, self._stopping = job_manager, stopping
        self._attempts: dict[str, JobAttempt] = {}
        # For requeued jobs: the time of the next attempt, and the current backoff in seconds.
        self._backoffs: dict[str, tuple[float, float]] = {}
        # Jobs whose process has exited, in this run of the service or the previous one.
        self._stopped_ids = [record.id for record in job_manager.store.list_jobs_in_states(*ACTIVE_STATES)]

    def run_loop(self) -> None:
        """Returns when the service stops, after unfinished jobs are requeued."""
        # A removal may hash every file of a model, which must not delay scheduling or shutdown.
        threading.Thread(target=run_retention_loop, args=(self._stopping, self._job_manager), daemon=True).start()
        gpus = list(map(str, find_usable_gpus()))
        while not self._stopping.is_set():
            self._job_manager.jobs_changed.clear()
            try:
                self._schedule_jobs(gpus)
            except Exception as error:
                _LOG.error("cannot schedule jobs, retrying", exc_info=error)
                self._stopping.wait(10 * _POLL_SECONDS)
            self._job_manager.jobs_changed.wait(_POLL_SECONDS)
        for attempt in self._attempts.values():
            while attempt.is_alive():
                attempt.kill_process()
                attempt.join(_POLL_SECONDS)

    def _schedule_jobs(self, gpus: list[str]) -> None:
        job_manager = self._job_manager
        with job_manager.lock:
            for device_slot, attempt in list(self._attempts.items()):
                record = job_manager.store.find_job(attempt.job_id)
                if record is None or record.state != State.RUNNING:
                    del self._attempts[device_slot], job_manager.progress_by_job[attempt.job_id]
                    self._stopped_ids.append(attempt.job_id)
                    backoff = min(2 * self._backoffs.get(attempt.job_id, (0, 0.5))[1], _MAX_BACKOFF_SECONDS)
                    self._backoffs[attempt.job_id] = time.monotonic() + backoff, backoff
                elif record.cancelling:
                    attempt.kill_process()
            self._backoffs = {
                job_id: backoff for job_id, backoff in self._backoffs.items() if job_id in job_manager.active_jobs
            }
            while self._stopped_ids:
                if record := job_manager.store.find_job(self._stopped_ids[-1]):
                    self._recover_job(record)
                self._stopped_ids.pop()
            while startable := min(self._iter_startable_jobs(gpus), default=None):
                _, job_id, device_slot, device = startable
                self._start_job(job_manager.get_job(job_id), device_slot, device)

    def _recover_job(self, record: JobRecord) -> None:
        job_manager = self._job_manager
        if record.state in ACTIVE_STATES and record.cancelling:
            job_manager.end_job_unless_published(record, State.CANCELLED)
        elif record.state == State.RUNNING:
            self._record_crash(record)

    def _record_crash(self, record: JobRecord) -> None:
        """Counts a service crash during the job. A job that exhausts a container's memory causes one at each start."""
        job_manager = self._job_manager
        file_count = max(job_manager.get_output(record).count_finished_files(), record.finished_file_count)
        crash_count = 0 if file_count > record.finished_file_count else record.crash_count + 1
        if crash_count < _MAX_CRASH_COUNT:
            job_manager.store.update_job(
                record.id, state=State.QUEUED, crash_count=crash_count, finished_file_count=file_count
            )
            return
        detail = (
            f"the service crashed {crash_count} consecutive times while this job made no progress, possibly from "
            "running out of memory; submit the job again to resume from its completed shards"
        )
        job_manager.end_job_unless_published(record, State.FAILED, detail)

    def _iter_startable_jobs(self, gpus: list[str]) -> Iterator[tuple[int, str, str, str]]:
        """Yields the sequence number, id, device slot and device of each queue's oldest job that could start now."""
        job_manager, now = self._job_manager, time.monotonic()
        for placement_key, queue in job_manager.active_jobs.queues.items():
            devices = list_device_slots(dict(placement_key), gpus, job_manager.settings.ray is not None)
            free_slot = next((slot for slot in devices if slot not in self._attempts), None)
            if free_slot is None:
                continue
            for job_id, sequence_number in queue.items():
                if job_id not in job_manager.progress_by_job and now >= self._backoffs.get(job_id, (0, 0))[0]:
                    yield sequence_number, job_id, free_slot, devices[free_slot]
                    break

    def _start_job(self, record: JobRecord, device_slot: str, device: str) -> None:
        job_manager = self._job_manager
        first_attempt_changes = {
            "started_at": time.time(),
            "earlier_output": job_manager.get_output(record).get_identity(),
        }
        changes = {"state": State.RUNNING, "attempts": record.attempts + 1, "detail": None}
        job_manager.store.update_job(record.id, **changes if record.attempts else changes | first_attempt_changes)
        job_manager.progress_by_job[record.id] = JobProgress(record.bytes_done)
        self._attempts[device_slot] = JobAttempt(job_manager, record, device, self._stopping)
        self._attempts[device_slot].start()
