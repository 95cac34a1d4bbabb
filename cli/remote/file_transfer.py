"""Resumable upload of a source to a service, and resumable download of a job's files."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import httpx

from quantmill.cli.display.progress import show_progress
from quantmill.cli.remote.connection import call_with_retries, check_response, fetch_json_if_exists
from quantmill.formats.errors import FileError
from quantmill.ops.files.file_io import translate_file_errors

_CHUNK_BYTES = 1 << 20
# The service responds to an upload only after it has synced the file to disk.
_UPLOAD_TIMEOUT_SECONDS = 600
_DOWNLOAD_TIMEOUT_SECONDS = 60
ProgressCallback = Callable[[int], None]


def upload_files(service: httpx.Client, upload_id: str, paths: dict[str, Path]) -> None:
    """Skips files that the service already has. It would reject them while a job uses the upload."""
    if not paths:
        return
    sizes = {}
    for name, path in paths.items():
        with translate_file_errors("read", path):
            sizes[name] = path.stat().st_size
    upload = fetch_json_if_exists(service, f"/v1/uploads/{upload_id}")
    uploaded_sizes = {file["name"]: file["size"] for file in upload["files"]} if upload else {}
    for name, report_progress in _iter_with_progress("uploading", sizes):
        if uploaded_sizes.get(name) != sizes[name]:
            _upload_file(service, upload_id, name, paths[name], report_progress)


def _upload_file(
    service: httpx.Client, upload_id: str, name: str, path: Path, report_progress: ProgressCallback
) -> None:
    def send_file() -> None:
        checksum = hashlib.sha256()

        def iter_chunks() -> Iterator[bytes]:
            while chunk := file.read(_CHUNK_BYTES):
                checksum.update(chunk)
                yield chunk
                report_progress(file.tell())

        with translate_file_errors("read", path), path.open("rb") as file:
            headers = {"Content-Length": str(path.stat().st_size), "Content-Type": "application/octet-stream"}
            route = f"/v1/uploads/{upload_id}/{quote(name, errors='surrogateescape')}"
            response = service.put(route, content=iter_chunks(), headers=headers, timeout=_UPLOAD_TIMEOUT_SECONDS)
        if check_response(response).json()["sha256"] != checksum.hexdigest():
            raise FileError(f"the service's SHA-256 of the uploaded {path} does not match the local file; try again")

    call_with_retries(send_file)


def download_files(service: httpx.Client, job_id: str, sizes: dict[str, int], directory: Path) -> None:
    for name, report_progress in _iter_with_progress("downloading", sizes):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
            raise FileError(f"the service returned the file name {name!r}, which is outside the output")
        route = f"/v1/jobs/{job_id}/files/{quote(name)}"
        call_with_retries(partial(_download_file, service, route, directory / name, sizes[name], report_progress))


def _download_file(service: httpx.Client, route: str, path: Path, size: int, report_progress: ProgressCallback) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if file.tell() >= size:
            return
        headers = {"Range": f"bytes={file.tell()}-", "Accept-Encoding": "identity"}
        with service.stream("GET", route, headers=headers, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
            # A proxy may ignore the range.
            if check_response(response).status_code != 206:
                file.truncate(file.seek(0))
            for chunk in response.iter_bytes():
                file.write(chunk)
                report_progress(file.tell())


def _iter_with_progress(label: str, sizes: dict[str, int]) -> Iterator[tuple[str, ProgressCallback]]:
    """Yields each file name with a callback that takes the number of bytes transferred of that file."""
    completed_bytes, total = 0, sum(sizes.values())
    with show_progress(label) as update_progress:
        for name, size in sizes.items():
            yield name, partial(lambda start, done: update_progress(start + done, total), completed_bytes)
            completed_bytes += size
            update_progress(completed_bytes, total)
