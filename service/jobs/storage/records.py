"""The stored state of a job."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from quantmill.checkpoint.sources.adapters.opening import NO_ADAPTER


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ACTIVE_STATES = (State.QUEUED, State.RUNNING)
TERMINAL_STATES = (State.SUCCEEDED, State.FAILED, State.CANCELLED)


@dataclass(frozen=True)
class JobRecord:
    """Each field is an SQLite column, and fills the field of the same name in the HTTP schema `Job`."""

    id: str
    state: State
    # A hub id, or a path. Paths inside the data directory are relative to it, so that it can be moved.
    source: str
    from_hub: bool
    is_model: bool
    output: str
    # Keywords of `quantize_checkpoint`. Omitted options use the library's defaults.
    options: dict[str, Any]
    created_at: float
    idempotency_key: str | None = None
    request_digest: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    attempts: int = 0
    cancelling: bool = False
    detail: str | None = None
    bytes_done: int = 0
    bytes_total: int | None = None
    # Counted against the quota. An estimate until the job ends; for a failed job, the size of its staging directory.
    output_bytes: int = 0
    # `JobOutput.get_identity()` before the first attempt. Distinguishes a preexisting output from this job's.
    earlier_output: str | None = None
    # Maps output file names to sizes in bytes.
    files: dict[str, int] = field(default_factory=dict)
    # The report without `tensors`.
    report: dict[str, Any] | None = None
    # The number of service crashes during this job since it last made progress.
    crash_count: int = 0
    # The maximum number of journal files found after any of those crashes.
    finished_file_count: int = 0
    # The id of an upload that is still to be removed once the job has ended.
    delete_upload: str | None = None
    # False once the output's modes are known to let every user read it.
    private_output: bool = True
    # The option `adapter`, if it is a Hub id.
    hub_adapter: str | None = None

    @property
    def download_id(self) -> str | None:
        """The Hub id whose cache holds all of the job's downloads, or None if it has none."""
        return self.source if self.from_hub else self.hub_adapter

    @property
    def local_adapter(self) -> str | None:
        adapter = self.options.get("adapter")
        return None if self.hub_adapter or adapter == NO_ADAPTER else adapter

    @property
    def is_resumable(self) -> bool:
        return self.state == State.FAILED and self.output_bytes > 0
