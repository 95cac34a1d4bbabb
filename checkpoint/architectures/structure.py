"""What a model's loader does with each stored tensor, as plain data."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple, Self


class ParameterKind(StrEnum):
    LINEAR = auto()
    # A linear layer whose weight is [in_features, out_features].
    CONV1D = auto()
    EMBEDDING = auto()
    CONVOLUTION = auto()
    OTHER = auto()


class Submodel(StrEnum):
    BODY = auto()
    HEAD = auto()
    # A vision or audio encoder beside a language model.
    TOWER = auto()


class Conversion(StrEnum):
    NONE = auto()
    # The loader stacks the tensor with those of the other experts.
    EXPERT_MERGE = auto()
    # The loader splits, concatenates, permutes or transposes it.
    REARRANGEMENT = auto()


class LoadedTensor(NamedTuple):
    # The name in the model. A tensor that is split has that of its first part.
    parameter_name: str
    kind: ParameterKind
    submodel: Submodel = Submodel.BODY
    conversion: Conversion = Conversion.NONE
    is_tied: bool = False


class RowRange(NamedTuple):
    tensor_name: str
    start: int
    row_count: int


@dataclass(frozen=True)
class ModelStructure:
    class_name: str
    can_generate: bool = True
    # Whether the class's weight initializer runs if the body's linear layers have packed buffers instead of weights.
    initializes_packed_layers: bool = True
    # By stored name. The loader ignores a tensor that is not listed.
    tensors: dict[str, LoadedTensor] = field(default_factory=dict)
    # The parameters that the loader assembles from rows of stored tensors.
    row_sources: dict[str, list[RowRange]] = field(default_factory=dict)
    # For each parameter that the loader stacks from separate experts, the stored names by expert and projection.
    expert_names: dict[str, list[list[str]]] = field(default_factory=dict)
    # For each rule of the loader that splits a `weight`, a regular expression for the name of the first part.
    split_patterns: list[str] = field(default_factory=list)
    # Each stored head that the model ties to another tensor. One that is not stored has its parameter name.
    tied_names: dict[str, str] = field(default_factory=dict)
    # Parameters that the loader would initialize randomly.
    missing_names: list[str] = field(default_factory=list)
    # Parameters that are absent, and that the model's usual entry point does not use.
    optional_names: list[str] = field(default_factory=list)
    # Weights of the model's layers that the loader would drop.
    surplus_names: list[str] = field(default_factory=list)
    # A description of the mismatch for each stored name.
    shape_mismatches: dict[str, str] = field(default_factory=dict)
    # For each 16-bit dtype of the model, the stored names that the loader holds in float32.
    float32_names: dict[str, list[str]] = field(default_factory=dict)

    @property
    def matches_source(self) -> bool:
        return not (self.missing_names or self.surplus_names or self.shape_mismatches)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        values["tensors"] = {
            name: LoadedTensor(parameter_name, ParameterKind(kind), Submodel(submodel), Conversion(conversion), is_tied)
            for name, (parameter_name, kind, submodel, conversion, is_tied) in values["tensors"].items()
        }
        values["row_sources"] = {
            name: [RowRange(*rows) for rows in ranges] for name, ranges in values["row_sources"].items()
        }
        return cls(**values)


def describe_mismatch(actual_shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> str:
    return f"shape {list(actual_shape)}, expected {list(expected_shape)}"
