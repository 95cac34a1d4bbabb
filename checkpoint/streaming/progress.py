"""Combines the progress of all stages into one count of source bytes."""

from collections import Counter
from collections.abc import Callable

from quantmill.checkpoint.plan import Plan
from quantmill.checkpoint.stages import Stage

# Called with the number of source bytes processed and the total.
ProgressCallback = Callable[[int, int], None]


class ProgressTracker:
    """The bytes of a tensor are divided evenly among the tasks that read it."""

    def __init__(self, plan: Plan, callback: ProgressCallback | None) -> None:
        self._total_bytes, self._done_bytes, self._callback = plan.source.nbytes, 0.0, callback
        tasks = {task: names for stage in plan.stages for task, names in stage.get_tensor_names_by_task().items()}
        read_counts = Counter(name for names in tasks.values() for name in names)
        task_fraction = 1 - sum(stage.progress_fraction for stage in plan.stages)
        sizes = {
            tensor.name: tensor.source.nbytes / read_counts[tensor.name] * task_fraction for tensor in plan.tensors
        }
        self._element_bytes = {
            tensor.name: sizes[tensor.name] / max(1, tensor.element_count) for tensor in plan.tensors
        }
        self._remaining_by_task = {task: sum(sizes[name] for name in names) for task, names in tasks.items()}
        self._remaining_by_stage = {stage.name: self._total_bytes * stage.progress_fraction for stage in plan.stages}
        self.task_names = list(tasks)

    def advance_task(self, task_name: str, tensor_name: str, element_count: int) -> None:
        byte_count = element_count * self._element_bytes[tensor_name]
        self._remaining_by_task[task_name] -= byte_count
        self._add_bytes(byte_count)

    def advance_stage(self, stage: Stage, fraction: float) -> None:
        byte_count = min(self._remaining_by_stage[stage.name], fraction * self._total_bytes * stage.progress_fraction)
        self._remaining_by_stage[stage.name] -= byte_count
        self._add_bytes(byte_count)

    def finish_tasks(self, *task_names: str) -> None:
        self._add_bytes(sum(max(0.0, self._remaining_by_task.pop(name)) for name in task_names))

    def _add_bytes(self, byte_count: float) -> None:
        self._done_bytes += byte_count
        if self._callback:
            done_bytes = min(int(self._done_bytes), self._total_bytes) if self._remaining_by_task else self._total_bytes
            self._callback(done_bytes, self._total_bytes)
