"""Plans the quantization of a source from its headers."""

from dataclasses import replace

import torch

from quantmill.backends.dtypes import get_dtype_name
from quantmill.checkpoint.architectures.expert_readers import ExpertMatrix
from quantmill.checkpoint.architectures.families import get_expert_naming
from quantmill.checkpoint.architectures.model_config import (
    get_model_types,
    remove_quantization_config,
    replace_all_config_dtypes,
)
from quantmill.checkpoint.architectures.model_dtype import infer_model_dtype
from quantmill.checkpoint.architectures.tied_weights import find_tied_copies
from quantmill.checkpoint.calibration.requirements import Workload
from quantmill.checkpoint.calibration.stage import CalibrationStage
from quantmill.checkpoint.datasets.dataset import Dataset
from quantmill.checkpoint.output_formats.base import OutputFormat
from quantmill.checkpoint.output_formats.registry import select_output_format
from quantmill.checkpoint.plan import Container, Plan, Shard, TensorPlan, get_quantized_specs, sort_in_model_order
from quantmill.checkpoint.planning.coverage import check_coverage
from quantmill.checkpoint.planning.dtype_conversion import convert_tensor_dtypes, overflows_float16
from quantmill.checkpoint.planning.options import QuantizeOptions
from quantmill.checkpoint.planning.source_model import inspect_source_model
from quantmill.checkpoint.planning.tensor_discovery import discover_tensors
from quantmill.checkpoint.planning.tensor_planner import TensorPlanner
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.sources.source_validation import prepare_for_quantization
from quantmill.checkpoint.stages import Stage
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor
from quantmill.checkpoint.streaming.amax_stage import AmaxStage
from quantmill.checkpoint.streaming.shard_stage import ShardStage
from quantmill.formats.presets import PRESETS
from quantmill.formats.scheme import Scheme
from quantmill.ops.files.safetensors_header import TensorSpec
from quantmill.ops.inputs import parse_float_dtype
from quantmill.registry.devices import find_device


def build_plan(source: Source, options: QuantizeOptions) -> Plan:
    """Collects the problems with `options` in `Plan.problems` instead of raising them."""
    output_format = select_output_format(options.format, source.is_model)
    builder = _PlanBuilder(prepare_for_quantization(source), output_format, options.runtime, options.open_dataset())
    plan = builder.build_plan(options)
    if (support := plan.runtimes[builder.runtime]).loads is False:
        presets = [name for name in PRESETS if builder.is_feasible(replace(options, scheme=name, overrides={}))]
        runtimes = [name for name, alternative in plan.runtimes.items() if alternative.loads is not False]
        advice = f"Use one of the schemes that work here: {', '.join(presets)}; or select" if presets else "Select"
        subject = " ".join(["this", *get_model_types(source.config)[:1], "output"])
        plan.problems.append(
            f"runtime {builder.runtime} would not run {subject} correctly: {'; '.join(support.reasons)}. "
            f"{advice} another runtime with --runtime {' or '.join(runtimes)}"
        )
    return plan


class _PlanBuilder:
    """Holds the state that does not depend on the scheme, so that alternative schemes can be evaluated."""

    def __init__(
        self, source: Source, output_format: OutputFormat, runtime: str | None, dataset: Dataset | None
    ) -> None:
        self._dataset = dataset
        self._source, self._format, self.runtime = source, output_format, runtime or output_format.default_runtime
        config, tensors = source.config, source.tensors
        self._model = inspect_source_model(source, keeps_stored_layout=self.runtime == "vllm")
        self._model_dtype = infer_model_dtype(config, tensors)
        self._tied_copies = find_tied_copies(config, self._model.structure, self._model.tensors)
        discovered = discover_tensors(self._model, self._tied_copies, not output_format.supports_fused_experts)
        candidates = {candidate.name: candidate for candidate in discovered}
        self._candidates = {name: candidates[name] for name in sort_in_model_order(candidates)}

    def is_feasible(self, options: QuantizeOptions) -> bool:
        plan = self.build_plan(options)
        return not plan.problems and plan.runtimes[self.runtime].loads is not False

    def build_plan(self, options: QuantizeOptions) -> Plan:
        source, config, output_format = self._source, self._source.config, self._format
        schemes = [Scheme.parse(scheme) for scheme in (options.scheme, *options.overrides.values())]
        requested_dtype = None if options.dtype is None else parse_float_dtype(options.dtype)
        load_dtype = output_format.get_load_dtype(schemes, requested_dtype or self._model_dtype)
        # In a quantized model, transformers does not hold in float32 the modules that overflow in float16.
        if load_dtype == torch.float16 and self.runtime == "transformers" and overflows_float16(self._model.structure):
            load_dtype = torch.bfloat16
        planner = TensorPlanner(list(self._candidates.values()), options, output_format, load_dtype, self._model)
        tensors = output_format.constrain_tensors(planner.tensors, planner.resizable_names, self._model, self.runtime)
        tensors, problems = self._fuse_unquantized_experts(tensors), planner.problems
        coverage_problems, coverage_notes = check_coverage(tensors) if source.is_model else ([], [])
        problems = problems or coverage_problems
        if not problems and not any(tensor.is_quantized for tensor in tensors):
            reasons = "; ".join(sorted({tensor.note for tensor in tensors})) or "it is empty"
            problems.append(
                f"nothing in {source.label} would be quantized ({reasons}); check the scheme and the source"
            )
        if requested_dtype not in (None, load_dtype):
            problems.append(
                f"dtype is {options.dtype}, but {output_format.default_runtime} needs "
                f"{get_dtype_name(load_dtype)} for this model and scheme; use that dtype, or --format native"
            )
        if requested_dtype:
            tensors = convert_tensor_dtypes(tensors, requested_dtype, self._model.structure)
            config = config and replace_all_config_dtypes(config, get_dtype_name(requested_dtype))
        if options.method == "calibrated":
            device = find_device(options.device, options.backend)
            problems += self._build_calibration_stage(tensors, options).list_problems(device)
        container = output_format.create_container(source.is_model)
        shards = container.split_into_shards(tensors, options.shard_bytes)
        output_config = None
        if config is not None:
            output_config = output_format.build_config(
                remove_quantization_config(config), self._model, tensors, load_dtype
            )
        return Plan(
            source=source,
            container=container,
            shards=shards,
            stages=self._build_stages(container, shards, tensors, options),
            config=output_config,
            options=options.to_manifest(self._dataset) | {"format": output_format.name},
            method=options.method,
            notes=[*source.notes, *self._model.notes, *self._list_notes(tensors, load_dtype, options), *coverage_notes],
            runtimes=output_format.check_runtimes(self._model, tensors),
            problems=problems,
        )

    def _build_stages(
        self, container: Container, shards: list[Shard], tensors: list[TensorPlan], options: QuantizeOptions
    ) -> list[Stage]:
        stages: list[Stage] = []
        if any(spec.scheme.two_level for spec in get_quantized_specs(tensors).values()):
            stages.append(AmaxStage(shards, options.method, has_fused_layers=self._source.is_model))
        if options.method != "calibrated":
            return [*stages, ShardStage(container, shards, options.method)]
        return [*stages, self._build_calibration_stage(tensors, options), ShardStage(container, shards, "search")]

    def _build_calibration_stage(self, tensors: list[TensorPlan], options: QuantizeOptions) -> CalibrationStage:
        sizes = options.calibration_tokens, options.sequence_length
        workload = Workload.from_options(self._source.config, tensors, *sizes)
        return CalibrationStage(self._source, tensors, workload, self._dataset, options.seed)

    def _fuse_unquantized_experts(self, tensors: list[TensorPlan]) -> list[TensorPlan]:
        """Reverts the split of experts that are not quantized, because loaders read unquantized experts fused."""
        naming = get_expert_naming(self._source.config)
        # vLLM reads the published layout, which has separate experts wherever transformers loads those.
        if naming is None or naming.stays_separate or (self.runtime == "vllm" and naming.loads_in_transformers):
            return tensors
        tensors_by_name = {}
        for tensor in tensors:
            if isinstance(tensor.source, ExpertMatrix) and not tensor.is_quantized:
                name, fused = naming.apply_renames(self._candidates[tensor.name].source_name), tensor.source.fused
                tensors_by_name[name] = replace(
                    tensor, name=name, source=fused, target=TensorSpec(fused.dtype, fused.shape), partition=None
                )
            else:
                tensors_by_name[tensor.name] = tensor
        return list(tensors_by_name.values())

    def _list_notes(self, tensors: list[TensorPlan], load_dtype: torch.dtype, options: QuantizeOptions) -> list[str]:
        dtype_name = get_dtype_name(self._model_dtype)
        notes = [
            f"{head} is a copy of {embedding}, to which it is tied, and is left out"
            for head, embedding in self._tied_copies.items()
        ]
        if load_dtype != self._model_dtype and options.dtype is None:
            notes.append(
                f"config.json now says {get_dtype_name(load_dtype)}, not {dtype_name}: "
                f"{self._format.default_runtime} needs that dtype for this model and scheme"
            )
        if any(isinstance(tensor, StoredQuantizedTensor) for tensor in self._source.tensors.values()):
            notes.append(f"the source's FP8 weights are first expanded to {dtype_name}; errors are measured from those")
        if options.method == "calibrated":
            device = find_device(options.device, options.backend)
            notes.append(self._build_calibration_stage(tensors, options).describe_workload(device))
        elif any(spec.scheme.value_type.bits == 2 for spec in get_quantized_specs(tensors).values()):
            notes.append(
                "warning: 2-bit weights without calibration ruin a model; use 4 bits, or try --method calibrated"
            )
        return notes
