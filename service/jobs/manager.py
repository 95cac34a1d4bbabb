"""Serializes all changes to jobs and uploads, so that no change removes a file that another job uses."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from quantmill.ops.files.file_io import translate_file_errors
from quantmill.service.http.metrics import JOBS_ENDED
from quantmill.service.jobs.active_jobs import ActiveJobs
from quantmill.service.jobs.progress import JobProgress
from quantmill.service.jobs.request_validation import build_record, compute_request_digest
from quantmill.service.jobs.schemas import JobRequest
from quantmill.service.jobs.storage.data_directory import open_data_directory
from quantmill.service.jobs.storage.hub_cache import HubCache
from quantmill.service.jobs.storage.outputs import JobOutput
from quantmill.service.jobs.storage.path_policy import PathPolicy
from quantmill.service.jobs.storage.quota import StorageQuota
from quantmill.service.jobs.storage.records import ACTIVE_STATES, JobRecord, State
from quantmill.service.jobs.storage.store import JobStore
from quantmill.service.jobs.storage.uploads import PartialUpload, UploadStore
from quantmill.service.settings import Settings

_LOG = logging.getLogger("quantmill.jobs")


class JobManager:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.path_policy = settings, PathPolicy(settings.data_dir, tuple(settings.model_roots))
        with translate_file_errors("use QUANTMILL_DATA_DIR", settings.data_dir):
            self._lock_file = open_data_directory(self.path_policy)
            self.uploads = UploadStore(self.path_policy)
            self.hub_cache = HubCache(self.path_policy.private_directory / "hub")
        self.store = JobStore(self.path_policy.private_directory / "jobs.sqlite")
        self.active_jobs = ActiveJobs(settings.data_dir, self.store.list_jobs_in_states(*ACTIVE_STATES))
        self.quota = StorageQuota(settings.max_storage_bytes, self._get_stored_bytes, self.uploads.rescan_sizes)
        # Has an entry for each job with an attempt in progress.
        self.progress_by_job: dict[str, JobProgress] = {}
        self.lock = threading.RLock()
        # Wakes the scheduler.
        self.jobs_changed = threading.Event()

    def get_job(self, job_id: str) -> JobRecord:
        if record := self.store.find_job(job_id):
            return record
        raise HTTPException(404, f"there is no job {job_id!r}")

    def get_output(self, record: JobRecord) -> JobOutput:
        return JobOutput(self.path_policy, record)

    def submit_job(self, request: JobRequest, idempotency_key: str | None) -> JobRecord:
        with self.lock:
            if idempotency_key is not None and (existing_job := self.store.find_job_by_key(idempotency_key)):
                if existing_job.request_digest != compute_request_digest(request):
                    raise HTTPException(
                        409, f"Idempotency-Key was used with a different request, job {existing_job.id}"
                    )
                return existing_job
            record = build_record(request, idempotency_key, self.settings, self.path_policy)
            if self.store.count_jobs_by_state()[State.QUEUED] >= self.settings.max_queued_jobs:
                detail = f"the job queue is full: QUANTMILL_MAX_QUEUED_JOBS is {self.settings.max_queued_jobs}"
                raise HTTPException(429, detail, {"Retry-After": "10"})
            self.check_path_unused(self.path_policy.data_directory / record.output)
            self.quota.check_capacity(1)
            record = self._add_job(record)
        _LOG.info("job accepted", extra={"fields": {"job_id": record.id}})
        self.jobs_changed.set()
        return record

    def _add_job(self, record: JobRecord) -> JobRecord:
        """The new job adopts the staging directory of a failed job with the same output or the same request."""
        candidates = [
            *self.store.find_jobs_by_output(record.output),
            *self.store.find_resumable_jobs(record.request_digest),
        ]
        failed_job = next((job for job in candidates if job.is_resumable and not record.options.get("dry_run")), None)
        record = replace(record, output_bytes=failed_job.output_bytes if failed_job else 0)
        self.store.insert_job(record)
        self.active_jobs.add_job(record)
        if failed_job:
            self.get_output(record).adopt_staging(self.get_output(failed_job))
            self.store.update_job(failed_job.id, output_bytes=0)
            if failed_job.delete_upload == record.delete_upload:
                self.store.update_job(failed_job.id, delete_upload=None)
        return record

    def cancel_job(self, job_id: str) -> None:
        """A running job is only marked here. It ends after the scheduler has killed its process."""
        with self.lock:
            record = self.get_job(job_id)
            if record.state in ACTIVE_STATES and job_id in self.progress_by_job:
                self.store.update_job(job_id, cancelling=True)
            elif record.state in ACTIVE_STATES:
                self.end_job_unless_published(record, State.CANCELLED)
        self.jobs_changed.set()

    def end_job_unless_published(self, record: JobRecord, state: State, detail: str | None = None) -> None:
        """Ends the job in `state`, or as succeeded if its output was published before it stopped."""
        if report := self.get_output(record).load_published_report():
            self.record_success(record, report)
        else:
            self.end_job(record, state, detail=detail)

    def record_success(self, record: JobRecord, report: dict[str, Any]) -> None:
        with self.lock:
            output = self.get_output(record)
            files = {} if record.options.get("dry_run") else output.get_file_sizes()
            for previous_job in self.store.find_jobs_by_output(record.output) if files else ():
                if previous_job.files and previous_job.id != record.id:
                    self.store.update_job(
                        previous_job.id, files={}, output_bytes=0, detail=f"job {record.id} replaced its files"
                    )
            report = report | {"output": record.output}
            # A job with files has its full report in the manifest.
            if not files:
                self.store.put_plan(record.id, report)
            summary = {name: value for name, value in report.items() if name != "tensors"}
            source_bytes = report["source_bytes"]
            results = {
                "bytes_done": source_bytes,
                "bytes_total": source_bytes,
                "files": files,
                "output_bytes": sum(files.values()),
            }
            self.end_job(record, State.SUCCEEDED, report=summary, private_output=output.is_private(files), **results)

    def end_job(self, record: JobRecord, state: State, **results: Any) -> None:
        with self.lock:
            # Files are removed first, because the store may need the freed disk space.
            kept_bytes = self.get_output(record).clean_staging(keep_finished_work=state == State.FAILED)
            results = {"output_bytes": kept_bytes, "detail": None} | results
            if (
                record.download_id
                and state != State.SUCCEEDED
                and self.quota.used_bytes > self.settings.max_storage_bytes
            ):
                self._remove_download(record, unless_used_in=(State.RUNNING,))
            self.store.update_job(record.id, state=state, ended_at=time.time(), **results)
            self.active_jobs.remove_job(record)
            # A resumable job keeps its upload for the retry.
            if not kept_bytes:
                self._remove_job_upload(record)
        JOBS_ENDED.labels(state).inc()
        _LOG.info("job %s", state, extra={"fields": {"job_id": record.id, "detail": results["detail"]}})

    def remove_job(self, job_id: str, delete_output: bool = False) -> None:
        """Removes a job that has ended. An explicitly named output is kept unless `delete_output` is set."""
        removes_files = delete_output or not self.get_output(self.get_job(job_id)).is_named
        # Runs outside the lock, because it may hash every output file.
        unmodified_files = self._get_unused_output(job_id).find_unmodified_files() if removes_files else {}
        with self.lock:
            record = self.get_job(job_id)
            if removes_files:
                self._get_unused_output(job_id).remove_files(unmodified_files)
            if record.is_resumable:
                self.get_output(record).clean_staging(keep_finished_work=False)
            self._remove_download(record, unless_used_in=tuple(State))
            self._remove_job_upload(record)
            self.store.delete_job(job_id)
        _LOG.info("job removed", extra={"fields": {"job_id": job_id}})

    def _get_unused_output(self, job_id: str) -> JobOutput:
        record = self.get_job(job_id)
        output = self.get_output(record)
        if record.files:
            self.check_path_unused(output.path)
        return output

    def _remove_download(self, record: JobRecord, unless_used_in: tuple[State, ...]) -> None:
        if record.download_id and not self.store.has_other_hub_job(record, unless_used_in):
            self.hub_cache.remove_download(record.download_id)

    def _remove_job_upload(self, record: JobRecord) -> None:
        if record.delete_upload:
            # The upload may be removed already, or in use by another job.
            with suppress(HTTPException):
                self.remove_upload(record.delete_upload)
            # Cleared because a later upload may reuse the id.
            self.store.update_job(record.id, delete_upload=None)

    def resolve_upload_path(self, upload_id: str, name: str) -> Path:
        self.check_path_unused(self.uploads.get_directory(upload_id))
        return self.uploads.resolve_file_path(upload_id, name)

    def commit_upload(self, partial_upload: PartialUpload, upload_id: str, name: str) -> None:
        partial_upload.flush_to_disk()
        with self.lock:
            self.check_path_unused(self.uploads.get_directory(upload_id))
            self.uploads.commit_file(partial_upload, upload_id, name)

    def remove_upload(self, upload_id: str) -> None:
        with self.lock:
            self.check_path_unused(self.uploads.get_directory(upload_id))
            self.uploads.remove_upload(upload_id)

    def check_path_unused(self, path: Path) -> None:
        with self.lock:
            if conflict := self.active_jobs.find_job_using(path):
                raise HTTPException(409, f"job {conflict[0]} is using {conflict[1]!r}; wait for it, or cancel it")

    def _get_stored_bytes(self) -> int:
        return self.uploads.stored_bytes + self.hub_cache.stored_bytes + self.store.get_output_bytes()
