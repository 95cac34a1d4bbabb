"""The stage that quantizes a model's matrices with calibration, before the shards are written."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from rich.filesize import decimal

from quantmill.checkpoint.architectures.families import get_expert_naming
from quantmill.checkpoint.architectures.layers import get_experts_module
from quantmill.checkpoint.architectures.model_config import is_causal_language_model, limit_sequence_length
from quantmill.checkpoint.architectures.transformers_access import NEEDS_TRANSFORMERS
from quantmill.checkpoint.calibration.execution.expert_stacks import list_split_plans, split_expert_stacks
from quantmill.checkpoint.calibration.pipeline import calibrate_model
from quantmill.checkpoint.calibration.requirements import (
    Workload,
    estimate_gradient_disk_bytes,
    estimate_pass_memory,
    estimate_sampling_memory,
    get_compute_dtype,
    get_memory_capacity,
)
from quantmill.checkpoint.datasets.dataset import Dataset
from quantmill.checkpoint.modeling.pretrained import load_architecture, load_tokenizer
from quantmill.checkpoint.plan import TensorPlan, get_quantized_specs
from quantmill.checkpoint.sources.auxiliary_names import is_tokenizer_file
from quantmill.checkpoint.sources.source import Source, open_source
from quantmill.checkpoint.stages import Stage, StageContext, StageResults
from quantmill.checkpoint.storage.checksums import compute_sha256
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor
from quantmill.checkpoint.storage.tensor_encodings import NATIVE
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.path_checks import is_regular_file
from quantmill.registry.devices import find_device

_FILE_OVERHEAD_BYTES = 4096


@dataclass(frozen=True)
class CalibrationStage(Stage):
    name = "calibrated"
    progress_fraction = 0.97

    source: Source
    tensors: list[TensorPlan]
    workload: Workload
    # If None, the model samples its own text from `seed`.
    dataset: Dataset | None
    seed: int

    def run_stage(self, context: StageContext, results: StageResults) -> None:
        directory, report_progress = context.get_stage_directory(self), partial(context.report_progress, self)
        with ReadContext(find_device(context.device, context.backend), context.backend) as read_context:
            result = calibrate_model(
                self.source,
                self.tensors,
                self.workload,
                read_context,
                directory,
                results.global_scales,
                report_progress,
                self.dataset,
                self.seed,
            )
        report_progress(1.0)
        results.fallbacks, results.transformed = result.fallbacks, result.rescaled
        results.notes += result.notes
        for name, path in result.files.items():
            if isinstance(stored := open_source(path).tensors["weight"], StoredQuantizedTensor):
                results.precomputed[name] = stored

    def get_fingerprint_inputs(self) -> object:
        """`Plan.options` has the data's identity. The device affects the result, but any device's result is valid."""
        # The tokenizer is also loaded through links that are not copied.
        names = sorted(filter(is_tokenizer_file, (*self.source.auxiliary_files, *self.source.excluded_files)))
        paths = {name: self.source.get_file_path(name) for name in names}
        checksums = {name: compute_sha256(path) for name, path in paths.items() if is_regular_file(path)}
        data_inputs = self.dataset and self.dataset.get_fingerprint_inputs()
        return self.source.config, get_quantized_specs(self.tensors), self.workload, self.seed, checksums, data_inputs

    def estimate_disk_bytes(self) -> int:
        """Each quantized matrix has a native file, and a second one if it is rescaled or part of a stack."""
        quantized = [tensor for tensor in self.tensors if tensor.is_quantized]
        stacks = split_expert_stacks(self.source.config, quantized).values()
        quantized += [matrix for stack in stacks for matrix in stack.matrices]
        weight_bytes = sum(tensor.get_output_bytes(NATIVE) + _FILE_OVERHEAD_BYTES for tensor in quantized)
        gradient_bytes = estimate_gradient_disk_bytes(self.source.config, self.tensors, self.workload)
        return weight_bytes + weight_bytes * self.workload.uses_gradients // 2 + gradient_bytes

    def list_problems(self, device: torch.device) -> list[str]:
        """Returns the problems that the headers, the config and the tokenizer show."""
        config, length = self.source.config, self.workload.sequence_length
        if not is_causal_language_model(config):
            return ["the method `calibrated` supports causal language models only; use `search`"]
        naming = get_expert_naming(config)
        if naming and not naming.supports_packed_experts and any(get_experts_module(t.name) for t in self.tensors):
            return ["the method `calibrated` cannot run this architecture's experts individually; use `search`"]
        if not find_spec("transformers"):
            return [f"the method `calibrated` {NEEDS_TRANSFORMERS}"]
        problems = []
        try:
            load_architecture(self.source)
            if self.dataset:
                load_tokenizer(self.source)
        except CheckpointError as error:
            problems.append(f"the method `calibrated` must run the model, but {error}")
        if (context_length := limit_sequence_length(config, length)) < length:
            problems.append(f"sequence_length is {length}, but the model's context length is {context_length}")
        capacity, (pass_bytes, sampling_bytes) = get_memory_capacity(device), self._estimate_memory(device)
        if max(pass_bytes, sampling_bytes) > capacity:
            advice = "pass --calibration DATA" if pass_bytes <= capacity else "lower --calibration-tokens"
            problems.append(
                f"{self.describe_workload(device)}, but {device} has {decimal(capacity)}; "
                f"{advice}, select another --device, or use `search`"
            )
        return problems

    def describe_workload(self, device: torch.device) -> str:
        pass_bytes, sampling_bytes = self._estimate_memory(device)
        note = (
            f"calibrating on {self.workload.sequence_count} sequences of {self.workload.sequence_length} tokens "
            f"needs about {decimal(pass_bytes)} of memory on {device}"
        )
        if self.dataset:
            return note
        return f"{note}; sampling them holds the whole model, which needs about {decimal(sampling_bytes)}"

    def _estimate_memory(self, device: torch.device) -> tuple[int, int]:
        """Returns the bytes that the passes need, and those that sampling needs."""
        arguments = (
            self.source.config,
            list_split_plans(self.source.config, self.tensors),
            self.workload,
            get_compute_dtype(device).itemsize,
        )
        return estimate_pass_memory(*arguments), 0 if self.dataset else estimate_sampling_memory(*arguments)
