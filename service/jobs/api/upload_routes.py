"""The /v1/uploads routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request

from quantmill.service.http.body_reader import get_content_length
from quantmill.service.http.openapi import BINARY_CONTENT, INSUFFICIENT_STORAGE_RESPONSE, describe_request_body
from quantmill.service.http.request_context import RequestContext
from quantmill.service.jobs.api.job_routes import JobManagerDependency
from quantmill.service.jobs.manager import JobManager
from quantmill.service.jobs.schemas import StoredFile, Upload, Uploads, to_file_list
from quantmill.service.jobs.storage.path_policy import UPLOADS
from quantmill.service.jobs.storage.uploads import ID_PATTERN, MIN_FILE_BYTES, PartialUpload

router = APIRouter(prefix="/v1/uploads", tags=["uploads"])
UploadId = Annotated[str, Path(pattern=ID_PATTERN, description="Chosen by the client.", examples=["my-model"])]
# The number of bytes that one call on a thread writes.
_WRITE_BYTES = 1 << 20


@router.put(
    "/{id}/{name:path}",
    status_code=201,
    responses=INSUFFICIENT_STORAGE_RESPONSE,
    openapi_extra=describe_request_body(BINARY_CONTENT),
)
async def upload_file(
    id: UploadId,
    name: Annotated[str, Path(examples=["config.json"])],
    request: Request,
    job_manager: JobManagerDependency,
) -> StoredFile:
    """Streams one file of a source to disk. The file is stored atomically, and replaces a file of the same name."""
    if "content-range" in request.headers or request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HTTPException(400, "send the complete file without Content-Range or Content-Encoding")
    request_context, cleanup = RequestContext(request), ExitStack()
    length = get_content_length(request_context)
    await request_context.reserve_capacity(
        request_context.resources.body_memory, 2 * (_WRITE_BYTES if length is None else min(length, _WRITE_BYTES))
    )

    def begin_upload() -> tuple[PartialUpload, Callable[[int], None]]:
        job_manager.resolve_upload_path(id, name)
        # Only received bytes are reserved, so that a slow sender does not block other uploads.
        job_manager.quota.check_capacity(length or 0)
        reserve_bytes = cleanup.enter_context(job_manager.quota.open_reservation())
        reserve_bytes(MIN_FILE_BYTES)
        return cleanup.enter_context(job_manager.uploads.begin_file(id)), reserve_bytes

    def write_chunks(chunks: list[bytes]) -> None:
        reserve_bytes(partial_upload.size + sum(map(len, chunks)))
        partial_upload.write_chunks(chunks)

    try:
        partial_upload, reserve_bytes = await asyncio.to_thread(begin_upload)
        async for chunks in _batch_chunks(request_context.iter_body_chunks()):
            await asyncio.to_thread(write_chunks, chunks)
        await asyncio.to_thread(job_manager.commit_upload, partial_upload, id, name)
    finally:
        await asyncio.to_thread(cleanup.close)
    return StoredFile(
        name=name, size=partial_upload.size, source=f"{UPLOADS}/{id}", sha256=partial_upload.checksum.hexdigest()
    )


@router.get("")
def list_uploads(job_manager: JobManagerDependency) -> Uploads:
    """Lists the uploads and their completely received files."""
    return Uploads(uploads=[_describe_upload(job_manager, upload_id) for upload_id in job_manager.uploads.list_ids()])


@router.get("/{id}")
def get_upload(id: UploadId, job_manager: JobManagerDependency) -> Upload:
    """Lists the completely received files of one upload."""
    if not job_manager.uploads.has_upload(id):
        raise HTTPException(404, f"there is no upload {id!r}")
    return _describe_upload(job_manager, id)


@router.delete("/{id}", status_code=204)
def remove_upload(id: UploadId, job_manager: JobManagerDependency) -> None:
    """Removes an upload. Rejected while a queued or running job uses it."""
    job_manager.remove_upload(id)


def _describe_upload(job_manager: JobManager, upload_id: str) -> Upload:
    sizes = {name: status.st_size for name, status in job_manager.uploads.list_files(upload_id).items()}
    return Upload(id=upload_id, source=f"{UPLOADS}/{upload_id}", files=to_file_list(sizes))


async def _batch_chunks(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    batch, size = [], 0
    async for chunk in chunks:
        batch.append(chunk)
        size += len(chunk)
        # The count is limited too, because object overhead dominates the memory of small chunks.
        if size >= _WRITE_BYTES or len(batch) >= 1024:
            yield batch
            batch, size = [], 0
    yield batch
