"""Selects where a job's tasks run: in this process, or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from quantmill.checkpoint.stages import Task, TaskResult
from quantmill.checkpoint.streaming.ray_executor import run_ray_tasks
from quantmill.checkpoint.streaming.ray_session import open_ray_session
from quantmill.registry.devices import find_device

# Yields each task with its result, in completion order. It may call the callback with a task's name and its progress.
Executor = Callable[[Sequence[Task], Callable[[str, str, int], None]], Iterator[tuple[Task, TaskResult]]]


@contextmanager
def open_executor(
    ray_address: str | None, device: torch.device | str, backend: str | None, scratch_directory: Path
) -> Iterator[Executor]:
    if ray_address is not None:
        with open_ray_session(ray_address):
            yield lambda tasks, _: run_ray_tasks(tasks, str(device), backend, scratch_directory)
    else:
        local_device = find_device(device, backend)
        # Sequential, because each task uses all cores.
        yield lambda tasks, callback: (
            (task, task.run_task(local_device, backend, partial(callback, task.name))) for task in tasks
        )
