"""The stage that writes the output's weights, with one independent task for each shard."""

import itertools
import os
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from quantmill.backends.kernel import Operation, get_method_operation
from quantmill.backends.subnormals import preserve_subnormals
from quantmill.checkpoint.plan import Container, Shard, ShardLayout, TensorPlan
from quantmill.checkpoint.stages import ShardResult, Stage, StageContext, StageResults, TaskProgressCallback, TaskResult
from quantmill.checkpoint.storage.checksums import IncrementalChecksum
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor, StoredTensor
from quantmill.checkpoint.streaming.copy_steps import iter_copy_steps
from quantmill.checkpoint.streaming.quantize_steps import ChunkQuantizer, QuantizedWriter
from quantmill.checkpoint.streaming.task_context import Step, TaskContext
from quantmill.ops.files.native_format import QuantizedSpec
from quantmill.ops.inputs import get_kernel_dtype
from quantmill.ops.reductions import get_kernel_name

_ELEMENTS_BETWEEN_FLUSHES = 1 << 26
# The location in the output file of each buffer of one tensor.
_Targets = dict[str, StoredTensor]


@dataclass(frozen=True)
class ShardStage(Stage):
    name = "shards"

    container: Container
    shards: list[Shard]
    # Applies to the quantized tensors that no earlier stage has precomputed.
    method: str = "absmax"

    def run_stage(self, context: StageContext, results: StageResults) -> None:
        tasks = []
        for shard in self.shards:
            # A task is pickled for a Ray worker, so it gets only the results for its own tensors.
            names = {tensor.name for tensor in shard.tensors}
            global_scales = {name: results.global_scales[name] for name in names & results.global_scales.keys()}
            precomputed = {name: results.precomputed[name] for name in names & results.precomputed.keys()}
            inputs = StageResults(results.metadata, global_scales, precomputed)
            tensors = [replace(x, source=results.transformed.get(x.name, x.source)) for x in shard.tensors]
            tasks.append(
                ShardTask(
                    shard._replace(tensors=tensors), self.container, self.method, inputs, context.scratch_directory
                )
            )
        results.shards = {name: ShardResult(**result) for name, result in context.run_tasks(tasks).items()}

    def get_fingerprint_inputs(self) -> object:
        shards = [
            (file_name, [(tensor.name, tensor.source.dtype, tensor.target) for tensor in tensors])
            for file_name, tensors in self.shards
        ]
        return self.container.encoding.name, self.container.is_directory, self.method, shards

    def get_tensor_names_by_task(self) -> dict[str, list[str]]:
        return {shard.file_name: [tensor.name for tensor in shard.tensors] for shard in self.shards}

    def estimate_disk_bytes(self) -> int:
        encoding = self.container.encoding
        return sum(tensor.get_output_bytes(encoding) for shard in self.shards for tensor in shard.tensors)


@dataclass(frozen=True)
class ShardTask:
    shard: Shard
    container: Container
    method: str
    inputs: StageResults
    # Each attempt writes a uniquely named file here, so an unresponsive worker cannot corrupt its retry.
    scratch_directory: Path

    @property
    def name(self) -> str:
        return self.shard.file_name

    @preserve_subnormals
    def run_task(self, device: torch.device, backend: str | None, report_progress: TaskProgressCallback) -> TaskResult:
        layout = self.container.compute_layout(self.shard, self.inputs.metadata)
        losses = {tensor.name: [0.0, 0.0] for tensor in self.shard.tensors if tensor.is_quantized}
        path = self.scratch_directory / f"{self.name}.{uuid.uuid4().hex}"
        targets = {tensor.name: self._locate_buffers(tensor, path, layout) for tensor in self.shard.tensors}
        # Sorted by file offset, so that the checksum can be computed during the writes.
        tensors = sorted(self.shard.tensors, key=lambda tensor: targets[tensor.name]["data"].offset)
        final_sizes = _compute_final_sizes([tensor.name for tensor in tensors], targets)
        with path.open("xb") as file, IncrementalChecksum(path) as checksum, TaskContext(device, backend) as context:
            file.write(layout.header)
            file.truncate(layout.file_size)  # This also flushes the header.
            # Not lazy: creating a tensor's steps writes its constants, which can be at the start of the file.
            steps = [self._create_steps(context, tensor, targets[tensor.name]) for tensor in tensors]
            flush, unflushed_elements = context.workers.submit(os.fdatasync, file.fileno()), 0
            for result in context.workers.run_in_order(itertools.chain.from_iterable(steps)):
                unflushed_elements += result.element_count
                # Linux would defer writeback until fsync. It reports a write error only once, so check each flush.
                if unflushed_elements >= _ELEMENTS_BETWEEN_FLUSHES and flush.done():
                    flush.result()
                    flush, unflushed_elements = context.workers.submit(os.fdatasync, file.fileno()), 0
                if loss := losses.get(result.name):
                    loss[:] = loss[0] + result.squared_error, loss[1] + result.squared_norm
                checksum.hash_prefix(final_sizes[result.name])
                report_progress(result.name, result.element_count)
            checksum.hash_prefix(layout.file_size)
            flush.result()
            os.fsync(file.fileno())
            sha256 = checksum.get_digest()
        kernel_names = list_kernel_names(tensors, self.method, device, backend)
        return ShardResult(path.name, sha256, losses, kernel_names, str(device))._asdict()

    def _locate_buffers(self, tensor: TensorPlan, path: Path, layout: ShardLayout) -> _Targets:
        return {
            buffer_name: StoredTensor(spec.dtype, spec.shape, path, layout.offsets[name])
            for buffer_name, (name, spec) in tensor.get_buffer_specs(self.container.encoding).items()
        }

    def _create_steps(self, context: TaskContext, tensor: TensorPlan, targets: _Targets) -> Iterator[Step]:
        if not isinstance(tensor.target, QuantizedSpec):
            return iter_copy_steps(context, tensor, targets["data"])
        global_scale, precomputed = self.inputs.global_scales.get(tensor.name), self.inputs.precomputed.get(tensor.name)
        writer = QuantizedWriter(context, tensor.target, self.container.encoding, targets)
        writer.write_constants(global_scale)
        return ChunkQuantizer(tensor, writer, self.method, global_scale, precomputed).iter_steps()


def list_kernel_names(
    tensors: Iterable[TensorPlan], method: str, device: torch.device, backend: str | None
) -> list[str]:
    """Returns the names of the kernels that convert `tensors`. Raises if a tensor has no supported kernel."""
    requests: set[tuple[Operation, QuantizedSpec, torch.dtype]] = set()
    for tensor in tensors:
        if isinstance(tensor.target, QuantizedSpec):
            requests.add((get_method_operation(method), tensor.target, get_kernel_dtype(tensor.source.dtype)))
        if isinstance(tensor.source, StoredQuantizedTensor):
            requests.add(("dequantize", tensor.source.spec, tensor.target.dtype))
    names = {
        get_kernel_name(operation, spec.scheme, spec.shape, dtype, device, backend)
        for operation, spec, dtype in requests
    }
    return sorted(names)


def _compute_final_sizes(names: list[str], targets: dict[str, _Targets]) -> dict[str, int]:
    """Returns, for each tensor, the size of the file prefix that is final once the preceding tensors are written."""
    offsets = (
        min(stored.offset for buffer_name, stored in targets[name].items() if buffer_name in ("data", "scales"))
        for name in reversed(names)
    )
    return dict(zip(reversed(names), itertools.accumulate(offsets, min), strict=True))
