"""Follows each stored tensor through the renamings and conversions of transformers' loader, on the meta device."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from quantmill.checkpoint.architectures.meta_model import (
    can_initialize_packed_layers,
    find_submodels,
    get_parameter_kind,
)
from quantmill.checkpoint.architectures.structure import (
    Conversion,
    LoadedTensor,
    ModelStructure,
    ParameterKind,
    RowRange,
    Submodel,
    describe_mismatch,
)
from quantmill.formats.geometry import Shape

# Published checkpoints omit these, because only pretraining or another task uses them.
_OPTIONAL_PARAMETER = re.compile(r"(?:^|\.)(?:pooler\.|masked_spec_embed$|mask_token$)")
_LAYER_PREFIX = re.compile(r"(.*?)\.[0-9]+\.")


def trace_loader(model: Any, shapes: Mapping[str, Shape]) -> ModelStructure:
    """`model` is on the meta device, and is unusable afterwards."""
    return _LoaderTrace(model, shapes).build_structure()


class _LoaderTrace:
    def __init__(self, model: Any, shapes: Mapping[str, Shape]) -> None:
        self._model, self._shapes, self._parameters = model, shapes, model.state_dict()
        self._submodels, self._tied_names = find_submodels(model), model.all_tied_weights_keys
        self._tensors: dict[str, LoadedTensor] = {}
        self._row_sources: dict[str, list[RowRange]] = {}
        self._shape_mismatches: dict[str, str] = {}
        self._expert_names: dict[str, list[list[str]]] = {}
        self._filled_names: set[str] = set()
        self._split_patterns: list[str] = []
        # The stored name of each tensor without a parameter, by its name after renaming.
        self._unused_names: dict[str, str] = {}

    def build_structure(self) -> ModelStructure:
        self._trace_tensors()
        missing_names, surplus_names = self._find_missing_and_surplus_names()
        prefix = f"{self._model.base_model_prefix}."
        # Embedding models are saved from the base model, and keep the `architectures` of the model with a head.
        has_head = self._model.base_model is self._model or any(name.startswith(prefix) for name in self._shapes)
        has_head = has_head or any(tensor.submodel is Submodel.HEAD for tensor in self._tensors.values())
        optional_names = {
            name
            for name in missing_names
            if _OPTIONAL_PARAMETER.search(name) or not (has_head or name.startswith(prefix))
        }
        stored_names = {tensor.parameter_name: name for name, tensor in self._tensors.items()}
        return ModelStructure(
            class_name=type(self._model).__name__,
            can_generate=self._model.can_generate(),
            tensors=self._tensors,
            row_sources=self._row_sources,
            expert_names=self._expert_names,
            split_patterns=self._split_patterns,
            tied_names={
                stored_names[target]: stored_names.get(source, source)
                for target, source in self._tied_names.items()
                if target in stored_names
            },
            missing_names=sorted(missing_names - optional_names),
            optional_names=sorted(optional_names),
            surplus_names=surplus_names,
            shape_mismatches=self._shape_mismatches,
            float32_names={
                dtype: names for dtype in ("float16", "bfloat16") if (names := self._list_float32_names(dtype))
            },
            initializes_packed_layers=can_initialize_packed_layers(self._model, self._submodels),
        )

    def _list_float32_names(self, dtype: str) -> list[str]:
        patterns = [pattern.replace("*", ".*") for pattern in self._model._get_dtype_plan(getattr(torch, dtype))]
        return [
            name
            for name, tensor in self._tensors.items()
            if any(re.search(pattern, tensor.parameter_name) for pattern in patterns)
        ]

    def _trace_tensors(self) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

        transforms, prefix = get_model_conversion_mapping(self._model), self._model.base_model_prefix
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        converters_by_pattern = {
            pattern: converter for converter in converters for pattern in converter.source_patterns
        }
        self._split_patterns = [
            converter._original_target_patterns[0]
            for converter in converters
            if len(converter.target_patterns) > 1
            and all(pattern.endswith(".weight") for pattern in converter._original_source_patterns)
        ]
        converter_inputs: dict[str, dict[str, str]] = defaultdict(dict)
        for name in sorted(self._shapes, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, self._parameters)
            if target not in self._parameters and name in self._parameters:
                target, pattern = name, None
            if target not in self._parameters:
                self._unused_names[target] = name
            elif pattern is None:
                self._record_tensor(name, target, Conversion.NONE)
                self._fill_parameter(name, target, self._shapes[name])
            else:
                converter_inputs[target][name] = pattern
        for target, patterns in converter_inputs.items():
            self._trace_converter(converters_by_pattern[next(iter(patterns.values()))], target, patterns)

    def _trace_converter(self, converter: Any, target: str, patterns: dict[str, str]) -> None:
        """`patterns` has the source pattern of each stored tensor that `converter` takes for the parameter `target`."""
        merges_experts = type(converter.operations[0]).__name__ == "MergeModulelist"
        for name in patterns:
            self._record_tensor(name, target, Conversion.EXPERT_MERGE if merges_experts else Conversion.REARRANGEMENT)
        # Creating a meta tensor for each of a large model's experts would take seconds.
        meta_tensors = {shape: torch.empty(shape, device="meta") for shape in {self._shapes[name] for name in patterns}}
        inputs, first_name = {name: meta_tensors[self._shapes[name]] for name in patterns}, next(iter(patterns))
        outputs = self._run_converter(converter, target, patterns, inputs)
        if outputs is None:
            self._filled_names.add(target)
            self._shape_mismatches[first_name] = f"it and the tensors that are merged with it do not form {target}"
            return
        for parameter_name, output in outputs.items():
            self._fill_parameter(first_name, parameter_name, tuple(output.shape))
        if merges_experts:
            projections = [
                [name for name in patterns if patterns[name] == pattern] for pattern in converter.source_patterns
            ]
            self._expert_names[target] = list(map(list, zip(*projections, strict=False)))
        else:
            self._row_sources |= self._trace_rows(converter, target, patterns, outputs)

    def _trace_rows(
        self, converter: Any, target: str, patterns: dict[str, str], outputs: dict[str, Tensor]
    ) -> dict[str, list[RowRange]]:
        """Converts tensors of row indices. Returns nothing unless the converter only selects and reorders rows."""
        shapes = [*(self._shapes[name] for name in patterns), *(output.shape for output in outputs.values())]
        row_shapes = {tuple(shape[1:]) for shape in shapes}
        if len(row_shapes) > 1 or not all(shape and 0 not in shape for shape in shapes):
            return {}
        # Two columns reveal an operation on the last axis, such as a transpose of a square matrix.
        probe_shape = tuple(min(size, 2) for size in row_shapes.pop())
        row_counts = [self._shapes[name][0] for name in patterns]
        row_origins = [(name, row) for name, count in zip(patterns, row_counts, strict=True) for row in range(count)]
        indices = torch.arange(len(row_origins) * torch.Size(probe_shape).numel(), device="cpu").view(-1, *probe_shape)
        inputs = dict(zip(patterns, indices.tensor_split(list(accumulate(row_counts))[:-1]), strict=True))
        row_sources = {}
        for name, output in (self._run_converter(converter, target, patterns, inputs) or {}).items():
            rows = (output.reshape(len(output), -1)[:, 0] // indices[0].numel()).long().clamp(0, len(indices) - 1)
            if (
                len(output) != len(outputs[name])
                or output.dtype != indices.dtype
                or not torch.equal(output, indices[rows])
            ):
                return {}
            row_sources[name] = _merge_rows([row_origins[row] for row in rows.tolist()])
        return row_sources

    def _run_converter(
        self, converter: Any, target: str, patterns: dict[str, str], inputs: dict[str, Tensor]
    ) -> dict[str, Tensor] | None:
        """Returns the parameters by name, or None if the converter fails."""
        converter = copy.deepcopy(converter)
        for name, tensor in inputs.items():
            converter.add_tensor(target, name, patterns[name], tensor)
        try:
            outputs = converter.convert(target, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError, KeyError, IndexError):
            return None
        tensors = {name: output[0] if isinstance(output, list) else output for name, output in outputs.items()}
        return {name: tensor for name, tensor in tensors.items() if name in self._parameters}

    def _record_tensor(self, name: str, parameter_name: str, conversion: Conversion) -> None:
        kind = get_parameter_kind(self._model, parameter_name)
        if conversion is Conversion.EXPERT_MERGE and len(self._shapes[name]) == 2:
            kind = ParameterKind.LINEAR
        is_tied = parameter_name in self._tied_names or parameter_name in self._tied_names.values()
        submodel = self._submodels.get(parameter_name, Submodel.BODY)
        self._tensors[name] = LoadedTensor(parameter_name, kind, submodel, conversion, is_tied)

    def _fill_parameter(self, stored_name: str, parameter_name: str, shape: Shape) -> None:
        self._filled_names.add(parameter_name)
        if shape != (expected_shape := tuple(self._parameters[parameter_name].shape)):
            self._shape_mismatches[stored_name] = describe_mismatch(shape, expected_shape)

    def _find_missing_and_surplus_names(self) -> tuple[set[str], list[str]]:
        # One stored tensor fills all the names of a tied or shared parameter. A missing buffer is recomputed.
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        identities = {
            name: id(parameters.get(self._tied_names.get(name, name), value)) for name, value in parameters.items()
        }
        filled_identities = {identities.get(name) for name in self._filled_names}
        loading_info = SimpleNamespace(
            missing_keys={name for name, identity in identities.items() if identity not in filled_identities},
            unexpected_keys=set(self._unused_names),
        )
        self._model._adjust_missing_and_unexpected_keys(loading_info)
        surplus_names = sorted(
            self._unused_names[name] for name in filter(self._is_surplus, loading_info.unexpected_keys)
        )
        return loading_info.missing_keys - set(self._model._keys_to_ignore_on_save or ()), surplus_names

    def _is_surplus(self, name: str) -> bool:
        """Returns whether an unused tensor is a weight in one of the model's layer lists, and not a saved buffer."""
        leaf, ndim = name.rpartition(".")[2], len(self._shapes[self._unused_names[name]])
        layer = _LAYER_PREFIX.match(name)
        if not layer or not (leaf == "weight" or (leaf == "bias" and ndim == 1)):
            return False
        for root in (self._model, self._model.base_model):
            try:
                return isinstance(root.get_submodule(layer[1]), nn.ModuleList)
            except AttributeError:
                continue
        return False


def _merge_rows(rows: list[tuple[str, int]]) -> list[RowRange]:
    ranges: list[RowRange] = []
    for name, row in rows:
        if ranges and (ranges[-1].tensor_name, ranges[-1].start + ranges[-1].row_count) == (name, row):
            ranges[-1] = ranges[-1]._replace(row_count=ranges[-1].row_count + 1)
        else:
            ranges.append(RowRange(name, row, 1))
    return ranges
