"""Converts a job record to its HTTP representation, and to a stream of events."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi.sse import format_sse_event

from quantmill.service.jobs.manager import JobManager
from quantmill.service.jobs.schemas import Job, to_file_list
from quantmill.service.jobs.storage.records import TERMINAL_STATES, JobRecord, State

_POLL_SECONDS = 0.2
# Proxies close idle streams.
_KEEP_ALIVE_SECONDS = 10


def serialize_job(job_manager: JobManager, record: JobRecord) -> Job:
    progress = job_manager.progress_by_job.get(record.id) if record.state == State.RUNNING else None
    bytes_done, bytes_per_second, seconds_left = record.bytes_done, None, None
    if progress:
        bytes_done, bytes_per_second = progress.bytes_done, progress.bytes_per_second
        seconds_left = (
            (record.bytes_total - bytes_done) / bytes_per_second if bytes_per_second and record.bytes_total else None
        )
    elif record.state == State.SUCCEEDED and record.started_at and record.ended_at:
        bytes_per_second, seconds_left = bytes_done / max(record.ended_at - record.started_at, 1e-3), 0.0
    computed_fields = {
        "bytes_done": bytes_done,
        "bytes_per_second": bytes_per_second,
        "seconds_left": seconds_left,
        "files": to_file_list(record.files),
    }
    escaped_fields = _escape_surrogates({"report": record.report, "detail": record.detail})
    return Job.model_validate(vars(record) | computed_fields | escaped_fields | {"resumable": record.is_resumable})


async def iter_job_events(job_manager: JobManager, job_id: str, stopping: threading.Event) -> AsyncIterator[bytes]:
    """Yields the job on each change, until it ends or the service stops."""
    last_sent_json, last_send_time = "", 0.0
    while record := await asyncio.to_thread(job_manager.store.find_job, job_id):
        job_json = serialize_job(job_manager, record).model_dump_json()
        if job_json != last_sent_json or time.monotonic() - last_send_time > _KEEP_ALIVE_SECONDS:
            yield format_sse_event(data_str=job_json)
            last_sent_json, last_send_time = job_json, time.monotonic()
        if record.state in TERMINAL_STATES or stopping.is_set():
            return
        await asyncio.sleep(_POLL_SECONDS)


def _escape_surrogates(value: Any) -> Any:
    """A tensor name can contain an unpaired surrogate, which UTF-8 cannot encode."""
    if isinstance(value, dict):
        return {_escape_surrogates(name): _escape_surrogates(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_escape_surrogates, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
