"""One attempt at a job, from starting its worker process to recording the outcome."""

import logging
import signal
import sqlite3
import threading
import time
from typing import Any

from fastapi import HTTPException

from quantmill.checkpoint.datasets.identifiers import is_dataset_url
from quantmill.checkpoint.planning.options import list_input_files
from quantmill.formats.errors import QuantmillError
from quantmill.formats.scheme import Scheme
from quantmill.service.disk_full import is_disk_full
from quantmill.service.http.logs import redact_secrets, set_log_context
from quantmill.service.http.metrics import record_kernel_metrics
from quantmill.service.jobs.execution.download_monitor import monitor_download
from quantmill.service.jobs.execution.process import JobProcess
from quantmill.service.jobs.manager import JobManager
from quantmill.service.jobs.storage.data_directory import get_job_umask
from quantmill.service.jobs.storage.path_policy import is_adapter_path
from quantmill.service.jobs.storage.records import JobRecord, State

_LOG = logging.getLogger("quantmill.jobs")
Outcome = dict[str, Any]
# A supervisor that stops the service may signal the worker process slightly before the service.
_SHUTDOWN_GRACE_SECONDS = 1
_STORE_RETRY_SECONDS = 1
# Transient outcomes, each with the condition under which the job resumes.
_RETRY_CONDITIONS = {"disk_full": "the disk has free space", "cluster_lost": "the Ray cluster is reachable"}


class JobAttempt(threading.Thread):
    def __init__(self, job_manager: JobManager, record: JobRecord, device: str, stopping: threading.Event) -> None:
        super().__init__(name="quantmill-attempt")
        self.job_id, self._job_manager, self._device, self._stopping = record.id, job_manager, device, stopping
        self._process: JobProcess | None = None

    def kill_process(self) -> None:
        """Does nothing before the process has started, so the scheduler repeats the call until the attempt ends."""
        if self._process:
            self._process.kill()

    def run(self) -> None:
        set_log_context(job_id=self.job_id)
        try:
            outcome = self._run_process()
        except Exception as error:
            outcome = _convert_error_to_outcome(error)
        # If the outcome cannot be stored before shutdown, the job stays `running` and is recovered at the next start.
        while True:
            try:
                self._record_outcome(outcome)
                break
            except sqlite3.Error as error:
                _LOG.warning("cannot store the job's outcome, retrying: %s", error)
            except Exception as error:
                outcome = _convert_error_to_outcome(error)
            if self._stopping.wait(_STORE_RETRY_SECONDS):
                break
        self._job_manager.jobs_changed.set()

    def _run_process(self) -> Outcome:
        job_manager, record = self._job_manager, self._job_manager.get_job(self.job_id)
        if report := job_manager.get_output(record).load_published_report():
            return {"kind": "succeeded", "report": report}
        working_directory = job_manager.path_policy.private_directory / "empty"
        working_directory.mkdir(exist_ok=True)
        outcome, hub_cache = None, job_manager.hub_cache.get_directory(record.download_id or record.source)
        for hub_id in filter(None, {record.download_id, record.hub_adapter}):
            job_manager.hub_cache.import_user_cache(hub_id, record.download_id or hub_id)
        umask = get_job_umask(job_manager.path_policy.data_directory)
        with (
            JobProcess(self._build_job_spec(record), working_directory, hub_cache, umask) as self._process,
            monitor_download(job_manager, record, self._process.kill) as finish_download,
        ):
            for message in self._process.iter_messages():
                finish_download()
                if message["kind"] == "planned":
                    self._reserve_quota(message["source_bytes"], message["output_bytes"])
                    self._process.approve_plan()
                elif message["kind"] == "progress":
                    job_manager.progress_by_job[record.id].add_sample(message["done"], time.monotonic())
                else:
                    outcome = message
        if outcome and record.download_id and "detail" in outcome:
            outcome["detail"] = job_manager.hub_cache.rewrite_snapshot_advice(record.download_id, outcome["detail"])
        if outcome is None and not job_manager.get_job(record.id).cancelling:
            self._stopping.wait(_SHUTDOWN_GRACE_SECONDS)
        return outcome or {"kind": "crashed", "detail": _describe_exit_code(self._process.exit_code)}

    def _build_job_spec(self, record: JobRecord) -> dict[str, Any]:
        """Validates the paths again, because symbolic links and settings can change while a job is queued."""
        path_policy, settings = self._job_manager.path_policy, self._job_manager.settings
        source = (
            None
            if record.from_hub
            else path_policy.resolve_source(record.source, settings.allow_hub, record.options.get("include", ()))
        )
        if not record.from_hub and source is None:
            raise QuantmillError(f"the source {record.source!r} no longer exists")
        # The worker would open the base that such a directory names, without the path policy.
        if source and is_adapter_path(source):
            raise QuantmillError(f"the source {record.source!r} is now an adapter; submit the job again")
        adapter = record.local_adapter and path_policy.resolve_adapter(record.local_adapter, allow_hub=False)
        if path_policy.resolve_output(record.output) != path_policy.data_directory / record.output:
            raise QuantmillError(f"the output {record.output!r} now contains a symbolic link")
        file_options = list_input_files(record.options)
        reads_hub_dataset = is_dataset_url(record.options.get("calibration"))
        return {
            **record.options,
            **{name: str(path_policy.resolve_input_file(record.options[name])) for name in file_options},
            **({"adapter": str(adapter)} if adapter else {}),
            "source": str(source or record.source),
            "output": str(path_policy.data_directory / record.output),
            "device": self._device,
            "ray": settings.ray,
            "allow_pickle": False,
            "allow_hub": settings.allow_hub and (record.download_id is not None or reads_hub_dataset),
        }

    def _reserve_quota(self, source_bytes: int, output_bytes: int) -> None:
        with self._job_manager.quota.open_reservation() as reserve_bytes:
            reserve_bytes(max(0, output_bytes - self._job_manager.get_job(self.job_id).output_bytes))
            self._job_manager.store.update_job(self.job_id, bytes_total=source_bytes, output_bytes=output_bytes)

    def _record_outcome(self, outcome: Outcome) -> None:
        job_manager, kind, detail = self._job_manager, outcome["kind"], redact_secrets(outcome.get("detail", ""))
        with job_manager.lock:
            record = job_manager.store.find_job(self.job_id)
            if record is None or record.state != State.RUNNING:
                return
            bytes_done = job_manager.progress_by_job[self.job_id].bytes_done
            if kind == "succeeded":
                job_manager.record_success(record, outcome["report"])
                _record_job_metrics(record, outcome["report"])
            elif kind == "failed":
                job_manager.end_job(record, State.FAILED, detail=detail, bytes_done=bytes_done)
            elif record.cancelling:
                job_manager.end_job_unless_published(record, State.CANCELLED)
            elif kind in _RETRY_CONDITIONS or self._stopping.is_set():
                condition = _RETRY_CONDITIONS.get(kind)
                reason = condition and f"the job resumes automatically when {condition}: {detail}"
                job_manager.store.update_job(record.id, state=State.QUEUED, detail=reason, bytes_done=bytes_done)
                _LOG.warning("job requeued", extra={"fields": {"detail": reason}})
            else:
                job_manager.end_job_unless_published(record, State.FAILED, detail)


def _convert_error_to_outcome(error: Exception) -> Outcome:
    if is_disk_full(error):
        return {"kind": "disk_full", "detail": str(error)}
    if not isinstance(error, QuantmillError | HTTPException):
        _LOG.error("cannot run the job", exc_info=error)
    return {"kind": "failed", "detail": error.detail if isinstance(error, HTTPException) else str(error)}


def _describe_exit_code(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the worker process exited with code {exit_code}; its stderr is in the service's log"
    hint = ", possibly by the out-of-memory killer" if exit_code == -signal.SIGKILL else ""
    return f"the worker process was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"


def _record_job_metrics(record: JobRecord, report: dict[str, Any]) -> None:
    """Skips reports without a duration: those of dry runs, and those loaded from the manifest after a crash."""
    if "seconds" in report:
        backend = "+".join(sorted({kernel.partition("/")[0] for kernel in report["kernels"]}))
        record_kernel_metrics(
            "job", backend, Scheme.parse(record.options["scheme"]), report["source_bytes"], report["seconds"]
        )
