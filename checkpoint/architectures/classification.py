"""Decides which tensors are quantized by default. The real model gives a tensor's type, and its name its purpose."""

import math
from collections.abc import Mapping
from dataclasses import replace

from quantmill.checkpoint.architectures.layers import KeepReason, NameClassifier, TensorClassification
from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.architectures.structure import LoadedTensor, ModelStructure, ParameterKind, Submodel
from quantmill.checkpoint.storage.tensor_reader import TensorReader

_LINEAR_KINDS = (ParameterKind.LINEAR, ParameterKind.CONV1D)
_KIND_REASONS = {ParameterKind.EMBEDDING: KeepReason.EMBEDDING, ParameterKind.CONVOLUTION: KeepReason.CONVOLUTION}
# Without the real model, only the user can say that a matrix with one of these reasons is a linear layer.
_FORCIBLE_REASONS = (KeepReason.UNRECOGNIZED, KeepReason.TOWER, KeepReason.PROJECTOR, KeepReason.ROUTER)
# The gates and step sizes of state-space and linear-attention layers are few, and their errors accumulate over tokens.
_MIN_FEATURES, _MAX_GATE_FEATURES, _MIN_GATE_ASPECT_RATIO = 32, 512, 16


class TensorClassifier:
    def __init__(
        self, config: Config | None, structure: ModelStructure | None, tensors: Mapping[str, TensorReader]
    ) -> None:
        self._names, self._structure, self._keeps_towers = NameClassifier(config), structure, True
        if structure and not structure.can_generate:
            # In CLIP and similar encoders, a tower is a main part of the model.
            linear_names = (name for name, loaded in structure.tensors.items() if loaded.kind in _LINEAR_KINDS)
            sizes = {name: math.prod(tensors[name].shape) for name in linear_names if name in tensors}
            towers = (
                name for name in sizes if self.classify_tensor(name, tensors[name]).keep_reason is KeepReason.TOWER
            )
            self._keeps_towers = 3 * sum(sizes[name] for name in towers) < sum(sizes.values())

    def classify_tensor(self, name: str, tensor: TensorReader) -> TensorClassification:
        by_name = self._names.classify_tensor(name, tensor, self._keeps_towers)
        reason, is_matrix = by_name.keep_reason, len(tensor.shape) == 2 and name.endswith(".weight")
        if self._structure is None:
            return replace(by_name, can_be_forced=is_matrix and reason in _FORCIBLE_REASONS)
        if (loaded := self._structure.tensors.get(name)) is None:
            return TensorClassification(KeepReason.UNUSED if reason in (None, KeepReason.UNRECOGNIZED) else reason)
        if reason in (KeepReason.NOT_FLOAT, KeepReason.NOT_MATRIX):
            return by_name
        if loaded.submodel is Submodel.TOWER and self._keeps_towers:
            reason = KeepReason.TOWER
        if loaded.kind in _LINEAR_KINDS and is_matrix:
            return TensorClassification(
                _get_linear_keep_reason(reason, loaded, tensor),
                loaded.kind is ParameterKind.CONV1D,
                by_name.partition_axis,
                can_be_forced=not loaded.is_tied,
            )
        if loaded.kind in _KIND_REASONS and reason in (None, KeepReason.UNRECOGNIZED):
            return TensorClassification(_KIND_REASONS[loaded.kind])
        if reason is KeepReason.UNRECOGNIZED:
            return TensorClassification(KeepReason.NOT_LINEAR)
        # A custom module with a linear layer's name and a 2-D `weight` is loaded like one.
        return replace(by_name, keep_reason=reason)


def _get_linear_keep_reason(
    name_reason: KeepReason | None, loaded: LoadedTensor, tensor: TensorReader
) -> KeepReason | None:
    out_features, in_features = tensor.shape
    # Some feed-forward layers name their wide projection `gate`.
    if name_reason is KeepReason.ROUTER and out_features >= in_features:
        name_reason = None
    if name_reason is not KeepReason.UNRECOGNIZED:
        return name_reason
    if loaded.submodel is Submodel.HEAD:
        return KeepReason.OUTPUT_HEAD
    short_side, long_side = sorted(tensor.shape)
    is_narrow = short_side <= min(_MAX_GATE_FEATURES, long_side // _MIN_GATE_ASPECT_RATIO)
    return KeepReason.SMALL_PROJECTION if is_narrow or short_side < _MIN_FEATURES else None
