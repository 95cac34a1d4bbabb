"""The worker process of one job. Reads the job spec from stdin, and writes JSON lines to stdout."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from quantmill.backends.thread_budget import apply_cpu_quota
from quantmill.checkpoint.pipeline import run_plan
from quantmill.checkpoint.planning.options import OutputOptions, QuantizeOptions
from quantmill.checkpoint.publishing.disk_space import check_disk_space, estimate_disk_bytes
from quantmill.checkpoint.quantize import plan_checkpoint, quantize_checkpoint
from quantmill.checkpoint.storage.interruptions import ClusterLostError, JobInterruptedError
from quantmill.formats.errors import CheckpointError, QuantmillError
from quantmill.service.disk_full import is_disk_full

_PROGRESS_INTERVAL_SECONDS = 0.05
# Gives HTTP requests priority over jobs.
_NICENESS = 5


class _ParentChannel:
    def __init__(self, pipe: TextIO) -> None:
        self._pipe, self._last_progress_time = pipe, -_PROGRESS_INTERVAL_SECONDS
        self.plan_approved = threading.Event()

    def send_message(self, kind: str, **content: Any) -> None:
        print(json.dumps({"kind": kind, **content}), file=self._pipe, flush=True)

    def send_progress(self, done: int, total: int) -> None:
        if done == total or time.monotonic() - self._last_progress_time >= _PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = time.monotonic()
            self.send_message("progress", done=done)

    def watch_stdin(self) -> None:
        """Kills this process group at EOF, which means that the service has exited and may restart the job."""
        while os.read(0, 1):
            self.plan_approved.set()
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    # Redirects stdout to stderr, so that library output goes to the log and not into the messages.
    parent = _ParentChannel(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    apply_cpu_quota()
    job_spec = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=parent.watch_stdin, daemon=True).start()
    try:
        _run_job(parent, **job_spec)
    except (QuantmillError, OSError) as error:
        kind = (
            "disk_full" if is_disk_full(error) else "cluster_lost" if isinstance(error, ClusterLostError) else "failed"
        )
        # Omits the advice on resuming, because the service decides whether the job is retried.
        parent.send_message(kind, detail=error.reason if isinstance(error, JobInterruptedError) else str(error))
    except Exception as error:
        parent.send_message("failed", detail=f"the job crashed: {type(error).__name__}: {error}")
        raise


def _run_job(
    parent: _ParentChannel,
    source: str,
    output: str,
    overwrite: bool = OutputOptions.overwrite,
    dry_run: bool = OutputOptions.dry_run,
    **options: Any,
) -> None:
    if dry_run:
        parent.send_message(
            "succeeded", report=quantize_checkpoint(source, output, overwrite=overwrite, dry_run=True, **options)
        )
        return
    plan = plan_checkpoint(source, **options)
    required_bytes = estimate_disk_bytes(plan)
    parent.send_message("planned", source_bytes=plan.source.nbytes, output_bytes=required_bytes)
    parent.plan_approved.wait()
    try:
        report = run_plan(
            plan, output, QuantizeOptions.from_keywords(**options), overwrite, parent.send_progress
        ).to_dict()
    except CheckpointError:
        # Of the checks that raise `CheckpointError`, only the one for free disk space is transient.
        if not (shortage := _describe_disk_shortage(Path(output), required_bytes)):
            raise
        parent.send_message("disk_full", detail=shortage)
    else:
        parent.send_message("succeeded", report=report)


def _describe_disk_shortage(output: Path, required_bytes: int) -> str | None:
    try:
        check_disk_space(output, required_bytes)
    except CheckpointError as error:
        return str(error)
    return None


if __name__ == "__main__":
    os.nice(_NICENESS)
    # Makes the Linux out-of-memory killer choose this process instead of the service.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    main()
