"""Assigns each pair of LoRA matrices to the regions of the stored tensors that it updates."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from quantmill.checkpoint.architectures.expert_readers import ExpertMatrix
from quantmill.checkpoint.architectures.experts import find_fused_experts
from quantmill.checkpoint.architectures.families import get_expert_naming, get_model_family
from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.architectures.structure import ParameterKind
from quantmill.checkpoint.sources.adapters.adapter_tensors import LoraFactors
from quantmill.checkpoint.sources.adapters.lora_config import MERGE_ADVICE, LoraConfig
from quantmill.checkpoint.sources.adapters.merged_tensor import LowRankUpdate
from quantmill.checkpoint.sources.adapters.stored_names import StoredNames
from quantmill.checkpoint.storage.chunking import Region, get_full_region
from quantmill.checkpoint.storage.stored_tensors import StoredTensors
from quantmill.formats.errors import CheckpointError
from quantmill.formats.geometry import Shape

_CONV1D_MODULES = (".c_attn", ".q_attn", ".c_proj", ".c_fc")


class UpdatePlacer:
    def __init__(self, config: Config, tensors: StoredTensors, names: StoredNames, lora: LoraConfig) -> None:
        self._config, self._tensors, self._names, self._lora = config, tensors, names, lora
        self._fused, self._naming = find_fused_experts(tensors), get_expert_naming(config)
        self._updates: defaultdict[str, list[LowRankUpdate]] = defaultdict(list)

    def place_updates(self, all_factors: list[LoraFactors]) -> dict[str, list[LowRankUpdate]]:
        """Returns the updates by stored name. Raises unless every pair is used."""
        expert_factors = [factors for factors in all_factors if factors.module.endswith(".experts")]
        # A non-square matrix shows which axis peft took as the input, which differs between its versions.
        if expert_factors and all(pair.lora_a.shape[1] == pair.lora_b.shape[0] for pair in expert_factors):
            raise CheckpointError(
                f"its target_parameters are all square, so their axis order is unknown; {MERGE_ADVICE}"
            )
        for factors in all_factors:
            place_factors = self._place_in_experts if factors.module.endswith(".experts") else self._place_in_layer
            if not place_factors(factors):
                raise CheckpointError(f"it has LoRA matrices for {factors.module!r}, which the base model lacks")
        return self._updates

    def _place_in_layer(self, factors: LoraFactors) -> bool:
        name = f"{factors.module}.weight"
        if name not in self._tensors and name in self._fused_matrices:
            fused_name, matrix = self._fused_matrices[name]
            _check_shape(factors, matrix.shape)
            order = -1 if matrix.is_transposed else 1
            region = Region((matrix.expert_index, *(matrix.output_offset, 0)[::order]), (1, *matrix.shape[::order]))
            self._add_update(fused_name, factors, region, is_transposed=matrix.is_transposed)
        elif stored_name := name if name in self._tensors else self._names.find_tensor(name):
            shape = self._tensors[stored_name].shape
            is_transposed = factors.is_embedding or self._is_conv1d(factors.module, stored_name)
            _check_shape(factors, shape[::-1] if is_transposed else shape)
            self._add_update(stored_name, factors, get_full_region(shape), is_transposed=is_transposed)
        elif row_ranges := self._names.find_row_ranges(name):
            first_output, in_features = 0, self._tensors[row_ranges[0].tensor_name].shape[1]
            _check_shape(factors, (sum(rows.row_count for rows in row_ranges), in_features))
            for tensor_name, start, row_count in row_ranges:
                region = Region((start, 0), (row_count, in_features))
                self._add_update(tensor_name, factors, region, first_output=first_output)
                first_output += row_count
        else:
            return False
        return True

    def _place_in_experts(self, factors: LoraFactors) -> bool:
        """The names of `target_parameters` show only the module, so the shape selects the parameter."""
        expected_shape = _get_update_shape(factors)
        for parameter in ("gate_up_proj", "down_proj"):
            slots = self._list_expert_slots(factors.module, parameter, expected_shape)
            for expert_index, parts in enumerate(slots):
                for name, region, placement in parts:
                    expert = {"expert_index": expert_index, "expert_count": len(slots)}
                    self._add_update(name, factors, region, parameter, **expert, **placement)
            if slots:
                return True
        raise CheckpointError(
            f"its target_parameters update of {factors.module!r} has shape {list(expected_shape)}, "
            f"which fits no expert projection of the base model; {MERGE_ADVICE}"
        )

    def _list_expert_slots(
        self, module: str, parameter: str, shape: Shape
    ) -> list[list[tuple[str, Region, dict[str, Any]]]]:
        """Returns the stored parts of each expert's matrix, or no experts if that matrix does not have `shape`."""
        if fused := self._fused.get(self._names.find_tensor(f"{module}.{parameter}") or ""):
            expert_count, *matrix_shape = fused.tensor.shape
            if tuple(matrix_shape[:: -1 if fused.input_axis_first else 1]) != shape:
                return []
            regions = (Region((index, 0, 0), (1, *matrix_shape)) for index in range(expert_count))
            return [[(fused.name, region, {"is_transposed": fused.input_axis_first})] for region in regions]
        if self._naming is None:
            return []
        projections = [self._naming.down] if parameter == "down_proj" else [self._naming.gate, self._naming.up]
        columns = [self._names.find_expert_matrices(module, projection) for projection in projections]
        region = get_full_region((shape[0] // len(projections), *shape[1:]))
        shapes = {self._tensors[name].shape for names in columns for name in names}
        if shapes != {region.size} or shape[0] % len(projections) or len(set(map(len, columns))) > 1:
            return []
        return [
            [(name, region, {"first_output": index * region.size[0]}) for index, name in enumerate(names)]
            for names in zip(*columns, strict=True)
        ]

    def _add_update(
        self, name: str, factors: LoraFactors, region: Region, parameter: str = "weight", **placement: Any
    ) -> None:
        rank = self._lora.get_rank(factors.module, parameter) * placement.get("expert_count", 1)
        a_shape, b_shape = factors.lora_a.shape, factors.lora_b.shape
        if a_shape[0] != rank or b_shape[1:] != (rank, *[1] * (len(a_shape) - 2)):
            raise CheckpointError(
                f"lora_A and lora_B of {factors.module!r} have shapes {list(a_shape)} and {list(b_shape)}, "
                f"but r and rank_pattern give rank {rank}"
            )
        if not self._tensors[name].dtype.is_floating_point:
            raise CheckpointError(f"it has LoRA matrices for {name!r}, which is not a float tensor")
        scaling = self._lora.get_scaling(factors.module, parameter)
        self._updates[name].append(LowRankUpdate(factors.lora_a, factors.lora_b, scaling, region, **placement))

    def _is_conv1d(self, module: str, stored_name: str) -> bool:
        """peft goes by the layer's class, and overrides a `fan_in_fan_out` that contradicts it."""
        if not (module.endswith(_CONV1D_MODULES) or self._lora.fan_in_fan_out):
            return False
        if self._names.structure and (loaded := self._names.structure.tensors.get(stored_name)):
            return loaded.kind is ParameterKind.CONV1D
        return module.endswith(_CONV1D_MODULES) and (
            self._lora.fan_in_fan_out or get_model_family(self._config).uses_conv1d
        )

    @cached_property
    def _fused_matrices(self) -> dict[str, tuple[str, ExpertMatrix]]:
        """For an adapter that was trained on separate experts, and a base that stores them fused."""
        if self._naming is None:
            return {}
        return {
            name: (fused.name, matrix)
            for fused in self._fused.values()
            for name, matrix in fused.split_matrices(self._naming)
        }


def _get_update_shape(factors: LoraFactors) -> Shape:
    return factors.lora_b.shape[0], *factors.lora_a.shape[1:]


def _check_shape(factors: LoraFactors, expected_shape: Shape) -> None:
    if (shape := _get_update_shape(factors)) != expected_shape:
        raise CheckpointError(
            f"its update of {factors.module!r} has shape {list(shape)}, and the base model's layer has "
            f"{list(expected_shape)}"
        )
