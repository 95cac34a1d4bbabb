"""`quantize --url`: runs a job on a service, and downloads the result."""

import hashlib
import json
import secrets
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from quantmill.checkpoint.publishing.destination import resolve_output_path
from quantmill.checkpoint.publishing.manifest import verify_files
from quantmill.checkpoint.publishing.publisher import publish_output
from quantmill.checkpoint.storage.checksums import compute_sha256
from quantmill.checkpoint.storage.interruptions import JobInterruptedError, is_resumable
from quantmill.checkpoint.storage.model_directory import MANIFEST_FILE, REPORT_PAGE_FILE, get_sidecar_path
from quantmill.checkpoint.storage.staging import StagingDirectory, open_staging_directory, remove_path
from quantmill.checkpoint.streaming.fingerprints import compute_file_fingerprint
from quantmill.cli.display.escaping import escape_lines
from quantmill.cli.display.progress import show_progress
from quantmill.cli.remote.connection import (
    call_with_retries,
    check_response,
    connect_to_service,
    fetch_json_if_exists,
    is_transient,
)
from quantmill.cli.remote.file_transfer import download_files, upload_files
from quantmill.cli.remote.local_inputs import LocalInputs, find_local_inputs
from quantmill.formats.errors import CheckpointError, QuantmillError
from quantmill.ops.files.path_checks import is_directory, path_exists
from quantmill.ops.files.permissions import restrict_mode

JsonObject = dict[str, Any]
_ACTIVE_STATES = ("queued", "running")
# The service sends an event at least every 10 seconds, so this timeout indicates a lost connection.
_READ_TIMEOUT_SECONDS = 60
# Short, since the user may be waiting for Ctrl-C to take effect.
_REMOVAL_TIMEOUT_SECONDS = 5


def run_remote_job(url: str, source: str, output: str, options: dict[str, Any], overwrite: bool) -> JsonObject:
    """Uploads `source` if it exists locally. Otherwise it is a Hub id or a path on the service.

    An option that is a `Path` is uploaded too. After an interrupt, the same call reattaches to the same job.
    """
    if "ray" in options:
        raise CheckpointError("--ray cannot be combined with --url; set QUANTMILL_RAY on the service")
    inputs = find_local_inputs(source, options)
    local_source = inputs.source
    is_single_file = not local_source.is_model if local_source else source.endswith(".safetensors")
    path = resolve_output_path(output, overwrite, local_source, Path(source).name if is_single_file else None)
    command = (url, source, options, _compute_input_fingerprints(inputs))
    with connect_to_service(url) as service:
        # Detects an invalid URL or API key before any upload, and without retries.
        check_response(service.get("/v1/jobs", params={"limit": 1}, timeout=_READ_TIMEOUT_SECONDS)).json()
        with open_staging_directory(path, overwrite) as staging:
            upload_id = _load_or_create_upload_id(service, staging, command)
            try:
                report = _run_job(service, upload_id, inputs, options | {"source": source}, staging)
            except (httpx.TransportError, QuantmillError) as error:
                if is_transient(error):
                    raise JobInterruptedError(f"lost the connection to the service at {url}: {error}") from None
                if not is_resumable(error):
                    _remove_upload(service, upload_id)
                raise
            except (KeyboardInterrupt, SystemExit):
                # The service rejects this while a job needs the upload, and removes it when that job ends.
                _remove_upload(service, upload_id)
                if path_exists(_get_job_file(staging)):
                    print("the job remains on the service; run the same command to resume", file=sys.stderr)
                raise
            _remove_upload(service, upload_id)
    # The service cannot report excluded files, because they are not uploaded.
    if local_source:
        remote_names = [] if inputs.has_local_model else report.get("excluded_files", [])
        report["excluded_files"] = sorted({*remote_names, *local_source.excluded_files})
    return report | {"output": str(path)}


def _compute_input_fingerprints(inputs: LocalInputs) -> object:
    """Returns a checksum for each file to upload, or a fingerprint for weight files, which are too slow to hash."""
    file_stats, paths = inputs.source.file_stats if inputs.source else {}, inputs.files.values()
    return [compute_file_fingerprint(path) if path in file_stats else compute_sha256(path) for path in paths]


def _load_or_create_upload_id(service: httpx.Client, staging: StagingDirectory, command: object) -> str:
    """Returns the upload id, also used in the idempotency key. It persists until `command` completes or changes."""
    file = staging.directory / f"ticket-{hashlib.sha256(ascii(command).encode()).hexdigest()[:32]}"
    if not path_exists(file) or not file.read_text():
        stale_files = list(staging.directory.glob("ticket-*"))
        for stale_upload_id in filter(None, map(Path.read_text, stale_files)):
            _remove_upload(service, stale_upload_id)
        for stale_path in (staging.new_output, _get_job_file(staging), *stale_files):
            remove_path(stale_path)
        file.write_text(secrets.token_hex(16))
    return file.read_text()


def _get_job_file(staging: StagingDirectory) -> Path:
    """Returns the file that stores the id of the latest job for this upload id."""
    return staging.directory / "job"


def _run_job(
    service: httpx.Client, upload_id: str, inputs: LocalInputs, request: JsonObject, staging: StagingDirectory
) -> JsonObject:
    job_file = _get_job_file(staging)
    previous_job_id = job_file.read_text() if path_exists(job_file) else ""
    job = fetch_json_if_exists(service, f"/v1/jobs/{previous_job_id}") if previous_job_id else None
    if job is None or job["state"] == "failed":
        remove_path(staging.new_output)
        # The key includes the previous job's id, because the same key would return that job again.
        job = _submit_job(service, upload_id, upload_id + previous_job_id, inputs, request)
        job_file.write_text(job["id"])
    print(escape_lines(f"job {job['id']} is {job['state']}"), file=sys.stderr)
    job = _wait_for_job(service, job)
    report: JsonObject = call_with_retries(lambda: check_response(service.get(f"/v1/jobs/{job['id']}/report")).json())
    _download_output(service, job, staging, inputs)
    return {**report, **job["report"], "job": job["id"]}


def _submit_job(
    service: httpx.Client, upload_id: str, idempotency_key: str, inputs: LocalInputs, request: JsonObject
) -> JsonObject:
    request = request | {field: f"uploads/{upload_id}/{name}" for field, name in inputs.request_fields.items()}
    if inputs.files:
        # The service removes the upload, because this process may exit before the job ends.
        request["delete_upload"] = upload_id
    upload_files(service, upload_id, inputs.files)
    if inputs.source:
        inputs.source.check_unchanged()
    body, headers = (
        json.dumps(request, default=str),
        {"Idempotency-Key": idempotency_key, "Content-Type": "application/json"},
    )
    job: JsonObject = call_with_retries(
        lambda: check_response(service.post("/v1/jobs", content=body, headers=headers)).json()
    )
    return job


def _wait_for_job(service: httpx.Client, job: JsonObject) -> JsonObject:
    def read_events() -> None:
        nonlocal job
        with service.stream("GET", f"/v1/jobs/{job['id']}/events", timeout=_READ_TIMEOUT_SECONDS) as response:
            for line in check_response(response).iter_lines():
                if line.startswith("data:"):
                    previous_job, job = job, json.loads(line.removeprefix("data:"))
                    if job["state"] in _ACTIVE_STATES and job["detail"] not in (None, previous_job["detail"]):
                        print(escape_lines(job["detail"]), file=sys.stderr)
                    if job["bytes_total"]:
                        update_progress(job["bytes_done"], job["bytes_total"])
        if job["state"] in _ACTIVE_STATES:
            raise httpx.ReadError("the service stopped")

    with show_progress("quantizing") as update_progress:
        call_with_retries(read_events)
    if job["state"] != "succeeded":
        error_type = JobInterruptedError if job["resumable"] else CheckpointError
        raise error_type(escape_lines(job["detail"] or f"the job was {job['state']} on the service"))
    return job


def _download_output(service: httpx.Client, job: JsonObject, staging: StagingDirectory, inputs: LocalInputs) -> None:
    sizes = {file["name"]: file["size"] for file in job["files"]}
    download_files(service, job["id"], sizes, staging.new_output)
    single_file = None if MANIFEST_FILE in sizes else min(sizes, key=len)
    verify_files(staging.new_output / (single_file or ""))
    # If the output is a directory, a single file keeps its name inside it, as in a local run.
    single_file = None if is_directory(staging.output_path) else single_file
    for report in (MANIFEST_FILE, REPORT_PAGE_FILE) if single_file else ():
        get_sidecar_path(staging.new_output / str(single_file), report).rename(staging.new_output / report)
    # The service's group ids are not valid on this machine, so only the owner keeps access.
    is_private = not inputs.has_local_model and job["private_output"]
    for path in (staging.new_output, *staging.new_output.rglob("*")) if is_private else ():
        restrict_mode(path, [], path.stat().st_mode & stat.S_IRWXU)
    publish_output(staging, single_file, inputs.source)


def _remove_upload(service: httpx.Client, upload_id: str) -> None:
    """Ignores errors: the upload may not exist, and a failed cleanup must not discard the result."""
    with suppress(httpx.HTTPError):
        service.delete(f"/v1/uploads/{upload_id}", timeout=_REMOVAL_TIMEOUT_SECONDS)
