"""The service's handle to a worker process."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import IO, Any, Self, cast

from quantmill.service.http.logs import redact_secrets

_LOG = logging.getLogger("quantmill.jobs")


class JobProcess:
    def __init__(self, job_spec: dict[str, Any], working_directory: Path, hub_cache: Path, umask: int) -> None:
        environment = {name: value for name, value in os.environ.items() if name.upper() != "QUANTMILL_API_KEY"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "quantmill.service.jobs.execution.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # An empty directory, because a Hub id is also a relative path and must not match a local file.
            cwd=working_directory,
            env=environment | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_CACHE": str(hub_cache)},
            umask=umask,
            start_new_session=True,
        )
        self._stdin, self._stdout, self._stderr = cast(
            "tuple[IO[bytes], ...]", (self._process.stdin, self._process.stdout, self._process.stderr)
        )
        self._job_spec = job_spec
        self._reap_lock = threading.Lock()
        threading.Thread(target=copy_context().run, args=(self._forward_log,), daemon=True).start()
        _LOG.info("job started", extra={"fields": {"pid": self._process.pid, "device": job_spec["device"]}})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        with self._reap_lock:
            self._process.wait()
        for pipe in (self._stdin, self._stdout):
            with suppress(OSError):
                pipe.close()

    @property
    def exit_code(self) -> int:
        return self._process.returncode

    def iter_messages(self) -> Iterator[dict[str, Any]]:
        """Sends the job spec, then yields the worker's messages until it exits."""
        self._send_line(json.dumps(self._job_spec))
        yield from (json.loads(line) for line in self._stdout if line.endswith(b"\n"))

    def approve_plan(self) -> None:
        self._send_line("")

    def kill(self) -> None:
        """Kills the process group. Jobs are crash-safe, so no graceful shutdown is needed."""
        with self._reap_lock, suppress(ProcessLookupError):
            # After the process is reaped, its pid may be reused.
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def _send_line(self, line: str) -> None:
        with suppress(BrokenPipeError):
            self._stdin.write(f"{line}\n".encode())
            self._stdin.flush()

    def _forward_log(self) -> None:
        with self._stderr:
            for line in self._stderr:
                if message := line.decode(errors="replace").rstrip():
                    _LOG.warning("%s", redact_secrets(message))
