"""The /v1/jobs routes. All store and disk access runs on a thread, off the event loop."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse
from pydantic import Field

from quantmill.service.http.body_reader import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE, parse_json, read_body
from quantmill.service.http.openapi import (
    BINARY_CONTENT,
    INSUFFICIENT_STORAGE_RESPONSE,
    describe_json_content,
    describe_request_body,
)
from quantmill.service.http.options import BoundedList, RequestOptions
from quantmill.service.http.request_context import RequestContext
from quantmill.service.jobs.api.file_response import JobFileResponse
from quantmill.service.jobs.api.serialization import iter_job_events, serialize_job
from quantmill.service.jobs.manager import JobManager
from quantmill.service.jobs.schemas import Job, JobRequest, Jobs
from quantmill.service.jobs.storage.records import ACTIVE_STATES, JobRecord, State

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
_EXAMPLE = {"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "scheme": "int4"}
# A killed process exits immediately, unless it is blocked in a driver or in disk I/O.
_CANCEL_POLL_COUNT, _POLL_SECONDS = 200, 0.05
_FILE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The file.", "content": BINARY_CONTENT},
    206: {"description": "The requested ranges.", "content": BINARY_CONTENT | {"multipart/byteranges": {}}},
}


async def _get_job_manager(request: Request) -> JobManager:
    job_manager: JobManager = request.app.state.job_manager
    return job_manager


JobManagerDependency = Annotated[JobManager, Depends(_get_job_manager)]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key", min_length=1, max_length=255, description="A retry with this key returns the same job."
    ),
]


class JobsQuery(RequestOptions):
    state: BoundedList[State] = Field([], description="Only jobs in these states.")
    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0, lt=1 << 53)


class DeleteQuery(RequestOptions):
    delete_output: bool = Field(False, description="Also remove an `output` that the request named.")


@router.post(
    "",
    status_code=202,
    responses=INSUFFICIENT_STORAGE_RESPONSE,
    openapi_extra=describe_request_body(describe_json_content(JobRequest, _EXAMPLE)),
)
async def submit_job(
    request: Request, response: Response, job_manager: JobManagerDependency, key: IdempotencyKey = None
) -> Job:
    """Queues the quantization of a model or file. An accepted job survives a restart."""
    content = await read_body(RequestContext(request), is_json=True)
    record = await asyncio.to_thread(
        lambda: job_manager.submit_job(parse_json(job_manager.settings, JobRequest, content), key)
    )
    response.headers["Location"] = f"{request.scope['root_path']}{router.prefix}/{record.id}"
    return serialize_job(job_manager, record)


@router.get("")
def list_jobs(job_manager: JobManagerDependency, query: Annotated[JobsQuery, Query()]) -> Jobs:
    """Lists jobs, newest first."""
    records = job_manager.store.list_newest_jobs(query.state or list(State), query.limit, query.offset)
    return Jobs(jobs=[serialize_job(job_manager, record) for record in records])


@router.get("/{id}")
def get_job(id: str, job_manager: JobManagerDependency) -> Job:
    """Returns the job's state, progress, rate and remaining time, and after success its files and report."""
    return serialize_job(job_manager, job_manager.get_job(id))


@router.get(
    "/{id}/events",
    # FastAPI's own encoding for `EventSourceResponse` routes sends `no-cache`, which lets a proxy store the events.
    response_class=StreamingResponse,
    responses={200: {"description": "Each event's data is the job.", "content": {EventSourceResponse.media_type: {}}}},
)
def stream_job(id: str, request: Request, job_manager: JobManagerDependency) -> StreamingResponse:
    """Streams server-sent events until the job ends or the service stops."""
    stream = iter_job_events(job_manager, job_manager.get_job(id).id, request.app.state.lifecycle.stopping)
    return EventSourceResponse(stream, headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"})


@router.get("/{id}/report", response_model=dict[str, Any])
def get_report(id: str, job_manager: JobManagerDependency) -> Response:
    """Returns the full report, with each tensor's scheme and error. For a dry run, returns the plan."""
    record = _get_succeeded_job(job_manager, id)
    if plan_json := job_manager.store.get_plan_json(id):
        return Response(plan_json, media_type=JSON_MEDIA_TYPE)
    return _build_file_response(job_manager, record, job_manager.get_output(record).manifest_path.name, JSON_MEDIA_TYPE)


@router.head("/{id}/files/{name:path}", include_in_schema=False)
@router.get("/{id}/files/{name:path}", response_class=Response, responses=_FILE_RESPONSES)
def download_file(id: str, name: str, job_manager: JobManagerDependency) -> Response:
    """Returns one of the job's `files`. Supports the `Range` header."""
    return _build_file_response(job_manager, _get_succeeded_job(job_manager, id), name, BINARY_MEDIA_TYPE)


@router.post("/{id}/cancel", responses=INSUFFICIENT_STORAGE_RESPONSE)
async def cancel_job(id: str, job_manager: JobManagerDependency) -> Job:
    """Cancels a queued or running job. Idempotent: a job that has ended is unchanged."""
    await asyncio.to_thread(job_manager.cancel_job, id)
    for _ in range(_CANCEL_POLL_COUNT):
        if (record := await asyncio.to_thread(job_manager.get_job, id)).state not in ACTIVE_STATES:
            break
        await asyncio.sleep(_POLL_SECONDS)
    return serialize_job(job_manager, record)


@router.delete(
    "/{id}",
    response_model=Job,
    responses={204: {"description": "The job was removed."}} | INSUFFICIENT_STORAGE_RESPONSE,
)
async def cancel_or_remove_job(
    id: str, job_manager: JobManagerDependency, query: Annotated[DeleteQuery, Query()]
) -> Job | Response:
    """Cancels a queued or running job. Removes one that has ended, with its files unless the request named them."""
    if (await asyncio.to_thread(job_manager.get_job, id)).state in ACTIVE_STATES:
        return await cancel_job(id, job_manager)
    await asyncio.to_thread(job_manager.remove_job, id, query.delete_output)
    return Response(status_code=204)


def _get_succeeded_job(job_manager: JobManager, job_id: str) -> JobRecord:
    record = job_manager.get_job(job_id)
    if record.state != State.SUCCEEDED:
        raise HTTPException(409, f"job {job_id} is {record.state}; only a succeeded job has files")
    return record


def _build_file_response(job_manager: JobManager, record: JobRecord, name: str, media_type: str) -> JobFileResponse:
    path = job_manager.get_output(record).find_file(name)
    if path is None:
        raise HTTPException(404, f"the job has no file {name!r}" + (f": {record.detail}" if record.detail else ""))
    return JobFileResponse(path, media_type=media_type, filename=path.name)
