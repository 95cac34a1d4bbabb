"""The plan of a job: the target type and output shard of each tensor, and the stages that produce the output."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from quantmill.checkpoint.architectures.layers import KeepReason, PartitionAxis
from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.architectures.structure import ModelStructure
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.stages import Stage
from quantmill.checkpoint.storage.tensor_encodings import TensorEncoding
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.native_format import QuantizedSpec, build_unique_mapping
from quantmill.ops.files.safetensors_header import TensorSpec


@dataclass(frozen=True)
class ModelInfo:
    """A source, as its model loads it."""

    # None for a single file.
    config: Config | None
    tensors: Mapping[str, TensorReader]
    # None if only name rules are available.
    structure: ModelStructure | None = None
    is_sentence_transformer: bool = False
    notes: Sequence[str] = ()


class PartitionShape(NamedTuple):
    """The part of a linear layer that one tensor-parallel rank holds."""

    out_features: int
    in_features: int
    # None if the layer is not partitioned.
    partition_axis: PartitionAxis | None = None


@dataclass(frozen=True)
class TensorPlan:
    name: str
    source: TensorReader
    target: TensorSpec | QuantizedSpec
    # For display only: why the tensor is kept, or why its scheme differs from the requested one.
    note: str = ""
    must_be_finite: bool = True
    # Set if the tensor is not quantized by default, whether or not a `keep` pattern or an override matches it.
    keep_reason: KeepReason | None = None
    partition: PartitionShape | None = None
    # A `keep` pattern matches the tensor, or one that a server fuses it with.
    is_kept_on_request: bool = False

    @property
    def element_count(self) -> int:
        return math.prod(self.source.shape)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.target, QuantizedSpec)

    def to_unquantized(self, note: str, is_kept_on_request: bool = False) -> Self:
        target = TensorSpec(self.source.dtype, self.source.shape)
        return replace(self, target=target, note=note, is_kept_on_request=is_kept_on_request)

    def get_buffer_specs(self, encoding: TensorEncoding) -> dict[str, tuple[str, TensorSpec]]:
        """Returns the name and type in the output of each of the tensor's buffers."""
        if isinstance(self.target, QuantizedSpec):
            return encoding.get_buffer_specs(self.name, self.target)
        return {"data": (self.name, self.target)}

    def get_output_bytes(self, encoding: TensorEncoding) -> int:
        return _compute_output_bytes(self.target, encoding)


class Shard(NamedTuple):
    file_name: str
    tensors: list[TensorPlan]


class ShardLayout(NamedTuple):
    header: bytes
    # The byte offset of each buffer, by its name in the output.
    offsets: dict[str, int]
    file_size: int


@dataclass(frozen=True)
class Container(ABC):
    """The file format of an output's weights. It computes all offsets, so tasks can write chunks in any order."""

    encoding: TensorEncoding
    weights_name: str
    # If False, the output is one file with sidecar reports.
    is_directory: bool

    @abstractmethod
    def split_into_shards(self, tensors: Sequence[TensorPlan], max_shard_bytes: int) -> list[Shard]: ...

    @abstractmethod
    def compute_layout(self, shard: Shard, metadata: Mapping[str, str]) -> ShardLayout: ...

    @abstractmethod
    def build_index_files(self, shards: Sequence[Shard]) -> dict[str, Any]:
        """Returns the content of the JSON files that locate tensors in `shards`, by file name."""


class RuntimeSupport(NamedTuple):
    """Whether a runtime loads an output correctly. The field names are report keys."""

    # None if that is not known. Such a job is not rejected.
    loads: bool | None
    # The evidence for `loads`.
    basis: str
    # Why it does not load the output, or what is not known.
    reasons: list[str]


@dataclass(frozen=True)
class Plan:
    source: Source
    container: Container
    shards: list[Shard]
    stages: list[Stage]
    # The output's config.json, or None if it has none.
    config: dict[str, Any] | None
    # The options that the manifest records.
    options: dict[str, Any]
    method: str = "absmax"
    notes: list[str] = field(default_factory=list)
    runtimes: dict[str, RuntimeSupport] = field(default_factory=dict)
    # A plan with problems is never run. They are collected so that one error reports all of them.
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        encoding = self.container.encoding
        build_unique_mapping(entry for tensor in self.tensors for entry in tensor.get_buffer_specs(encoding).values())

    @cached_property
    def tensors(self) -> list[TensorPlan]:
        return [tensor for shard in self.shards for tensor in shard.tensors]

    @cached_property
    def quantized(self) -> dict[str, QuantizedSpec]:
        return get_quantized_specs(self.tensors)


@lru_cache(maxsize=4096)
def _compute_output_bytes(target: TensorSpec | QuantizedSpec, encoding: TensorEncoding) -> int:
    if isinstance(target, TensorSpec):
        return target.nbytes
    return sum(spec.nbytes for _, spec in encoding.get_buffer_specs("", target).values())


def get_quantized_specs(tensors: Iterable[TensorPlan]) -> dict[str, QuantizedSpec]:
    return {tensor.name: tensor.target for tensor in tensors if isinstance(tensor.target, QuantizedSpec)}


def raise_problems(problems: list[str]) -> None:
    if problems:
        raise CheckpointError("\n".join(problems))


def sort_in_model_order(names: Iterable[str]) -> list[str]:
    """Sorts layer 2 before layer 10. Only names are compared, so the source's sharding cannot change the output."""
    return sorted(names, key=lambda name: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(9), name), name))
