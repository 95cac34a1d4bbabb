"""The stage that computes the global scales of two-level schemes from each tensor's amax."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch

from quantmill.backends.scaling import compute_global_scale
from quantmill.backends.subnormals import preserve_subnormals
from quantmill.checkpoint.architectures.layers import get_fused_group
from quantmill.checkpoint.plan import Shard, TensorPlan, get_quantized_specs
from quantmill.checkpoint.stages import Stage, StageContext, StageResults, TaskProgressCallback, TaskResult
from quantmill.checkpoint.streaming.copy_steps import iter_copy_steps
from quantmill.checkpoint.streaming.task_context import TaskContext
from quantmill.ops.files.native_format import QuantizedSpec

# The suffix of the task names, and the key in their journal records.
_RECORD_KEY = "peaks"


@dataclass(frozen=True)
class AmaxTask:
    name: str
    tensors: list[TensorPlan]

    @preserve_subnormals
    def run_task(self, device: torch.device, backend: str | None, report_progress: TaskProgressCallback) -> TaskResult:
        amax_by_name = {tensor.name: 0.0 for tensor in self.tensors}
        with TaskContext(device, backend) as context:
            steps = (step for tensor in self.tensors for step in iter_copy_steps(context, tensor))
            for result in context.workers.run_in_order(steps):
                amax_by_name[result.name] = max(amax_by_name[result.name], result.amax)
                report_progress(result.name, result.element_count)
        return {_RECORD_KEY: amax_by_name}


@dataclass(frozen=True)
class AmaxStage(Stage):
    name = "amax"

    shards: list[Shard]
    method: str
    # Whether layers that runtimes fuse share one global scale, even across shards.
    has_fused_layers: bool

    @cached_property
    def _tasks(self) -> list[AmaxTask]:
        tasks = (
            AmaxTask(f"{name}.{_RECORD_KEY}", list(filter(_is_two_level, tensors))) for name, tensors in self.shards
        )
        return [task for task in tasks if task.tensors]

    def run_stage(self, context: StageContext, results: StageResults) -> None:
        get_group = get_fused_group if self.has_fused_layers else str
        amax_by_group: dict[str, float] = defaultdict(float)
        for result in context.run_tasks(self._tasks).values():
            for name, amax in result[_RECORD_KEY].items():
                amax_by_group[get_group(name)] = max(amax_by_group[get_group(name)], amax)
        for name, spec in get_quantized_specs(tensor for task in self._tasks for tensor in task.tensors).items():
            results.global_scales[name] = compute_global_scale(amax_by_group[get_group(name)], spec.scheme, self.method)

    def get_fingerprint_inputs(self) -> object:
        return self.method, self.has_fused_layers, [get_quantized_specs(task.tensors) for task in self._tasks]

    def get_tensor_names_by_task(self) -> dict[str, list[str]]:
        return {task.name: [tensor.name for tensor in task.tensors] for task in self._tasks}


def _is_two_level(tensor: TensorPlan) -> bool:
    return isinstance(tensor.target, QuantizedSpec) and tensor.target.scheme.two_level
