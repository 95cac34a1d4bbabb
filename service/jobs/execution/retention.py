"""Removes jobs and uploads that are older than the retention period."""

import logging
import threading
import time
from contextlib import suppress

from fastapi import HTTPException

from quantmill.formats.errors import AccessError
from quantmill.service.jobs.manager import JobManager

_LOG = logging.getLogger("quantmill.jobs")
_MAX_INTERVAL_SECONDS = 60


def run_retention_loop(stopping: threading.Event, job_manager: JobManager) -> None:
    hours = job_manager.settings.retention_hours
    while hours is not None and not stopping.is_set():
        try:
            remove_expired_data(job_manager, time.time() - 3600 * hours)
        except Exception as error:
            _LOG.error("cannot remove expired jobs, retrying later", exc_info=error)
        stopping.wait(min(_MAX_INTERVAL_SECONDS, 3600 * hours / 4))


def remove_expired_data(job_manager: JobManager, cutoff_time: float) -> None:
    """Skips the outputs and uploads that a queued or running job uses."""
    for record in job_manager.store.list_jobs_ended_before(cutoff_time):
        try:
            with suppress(HTTPException):
                job_manager.remove_job(record.id)
        except AccessError as error:
            _LOG.error("cannot remove an expired job: %s", error, extra={"fields": {"job_id": record.id}})
    for upload_id in job_manager.uploads.list_ids():
        with job_manager.lock, suppress(HTTPException):
            if all(file.st_mtime < cutoff_time for file in job_manager.uploads.list_files(upload_id).values()):
                job_manager.remove_upload(upload_id)
