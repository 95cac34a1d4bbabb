"""Runs stages in order. It connects them to the journal, the executor and the progress tracker."""

from collections.abc import Sequence
from pathlib import Path

import torch

from quantmill.checkpoint.stages import Stage, StageContext, StageResults, Task, TaskResult
from quantmill.checkpoint.streaming.executors import Executor
from quantmill.checkpoint.streaming.journal import Journal
from quantmill.checkpoint.streaming.progress import ProgressTracker


class StageRunner(StageContext):
    def __init__(
        self,
        journal: Journal,
        executor: Executor,
        tracker: ProgressTracker,
        device: torch.device | str,
        backend: str | None,
    ) -> None:
        self._journal, self._executor, self._tracker = journal, executor, tracker
        self.device, self.backend, self.scratch_directory = device, backend, journal.scratch_directory
        self._task_results = {name: result for name in tracker.task_names if (result := journal.load_result(name))}
        self.resumed_task_names = set(self._task_results)

    def run_stages(self, stages: Sequence[Stage], results: StageResults) -> None:
        self._tracker.finish_tasks(*self._task_results)
        for stage in stages:
            stage.run_stage(self, results)

    def run_tasks(self, tasks: Sequence[Task]) -> dict[str, TaskResult]:
        unfinished_tasks = [task for task in tasks if task.name not in self._task_results]
        for task, result in self._executor(unfinished_tasks, self._tracker.advance_task):
            self._journal.save_result(task.name, result)
            self._task_results[task.name] = result
            self._tracker.finish_tasks(task.name)
        return {task.name: self._task_results[task.name] for task in tasks}

    def get_stage_directory(self, stage: Stage) -> Path:
        return self._journal.get_stage_directory(stage.name)

    def report_progress(self, stage: Stage, fraction: float) -> None:
        self._tracker.advance_stage(stage, fraction)
