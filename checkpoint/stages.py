"""The interfaces of a job's stages and tasks. Both contain all of their inputs, and a task can run in any process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor
from quantmill.checkpoint.storage.tensor_reader import TensorReader

# JSON-serializable, because the journal stores it.
TaskResult = dict[str, Any]
# Called with a tensor's name and the number of its elements processed since the previous call.
TaskProgressCallback = Callable[[str, int], None]


class Task(Protocol):
    @property
    def name(self) -> str: ...

    def run_task(
        self, device: torch.device, backend: str | None, report_progress: TaskProgressCallback
    ) -> TaskResult: ...


class ShardResult(NamedTuple):
    """The field names are the keys of a journal record."""

    # The name of the file in the scratch directory.
    file: str
    sha256: str
    # The squared error and the squared norm of each quantized tensor.
    losses: dict[str, list[float]]
    kernels: list[str]
    device: str


@dataclass
class StageResults:
    """The values that stages pass to later stages and to the report."""

    # The source's header metadata after redaction.
    metadata: dict[str, str]
    global_scales: dict[str, float] = field(default_factory=dict)
    # The tensors that an earlier stage has already quantized.
    precomputed: dict[str, StoredQuantizedTensor] = field(default_factory=dict)
    # For each tensor that falls back from calibration to the scale search, the reason.
    fallbacks: dict[str, str] = field(default_factory=dict)
    # Readers that replace those of the plan, for the tensors that an earlier stage has transformed.
    transformed: dict[str, TensorReader] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    shards: dict[str, ShardResult] = field(default_factory=dict)


class StageContext(Protocol):
    device: torch.device | str
    backend: str | None
    scratch_directory: Path

    def run_tasks(self, tasks: Sequence[Task]) -> dict[str, TaskResult]:
        """Returns the results by task name. A task that an earlier run finished is not run again."""

    def get_stage_directory(self, stage: "Stage") -> Path:
        """Returns a directory whose files persist for a resumed run of the same job."""

    def report_progress(self, stage: "Stage", fraction: float) -> None:
        """Adds `fraction` of the work that `stage` does outside tasks."""


class Stage(ABC):
    """One pass of a job. To be resumable, it works through `run_tasks` or stores its results in its directory."""

    name: ClassVar[str]
    # The fraction of the job's progress that the stage's work outside tasks accounts for.
    progress_fraction: ClassVar[float] = 0.0

    @abstractmethod
    def run_stage(self, context: StageContext, results: StageResults) -> None:
        """Reads the results of earlier stages from `results`, and adds its own."""

    @abstractmethod
    def get_fingerprint_inputs(self) -> object:
        """Returns all inputs other than the weight files and `StageResults`. The repr must be the same in every run."""

    def get_tensor_names_by_task(self) -> dict[str, list[str]]:
        return {}

    def estimate_disk_bytes(self) -> int:
        return 0
