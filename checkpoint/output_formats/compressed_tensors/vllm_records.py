"""What vLLM's loader did with a tiny model of each architecture.

`python -m tests.checkpoint.vllm.sweep` writes vllm_records.json, and `make test-full` verifies it against vLLM.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from importlib.resources import files

from quantmill.checkpoint.architectures.layers import get_module_name
from quantmill.checkpoint.architectures.model_config import Config, get_model_types

RECORDS_FILE = "vllm_records.json"
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_WRAPPER_PREFIX = re.compile(r"^((model|language_model|transformer|backbone)\.)+")


class LayerKind(StrEnum):
    """How vLLM holds a stored linear layer."""

    # Its module has no quantization config.
    UNQUANTIZED = "unquantized"
    REPLICATED = "replicated"
    # Partitioned along `in_features`.
    ROW = "row"
    # The remaining kinds are partitioned along `out_features`.
    COLUMN = "column"
    # A part of a fused layer, other than the last.
    LEADING_PART = "leading-part"
    # One stored tensor that vLLM splits: into q, k and v; into two equal parts; or in another way.
    QKV = "qkv"
    HALVES = "halves"
    PARTS = "parts"


@dataclass(frozen=True)
class ArchitectureRecord:
    # The `model_type` of the config and of its nested language model.
    model_types: list[str]
    # Keyed by `get_layer_key`.
    layers: Mapping[str, LayerKind] = field(default_factory=dict)
    # The names of the test cases that the loader passed and failed. A case in neither could not be run.
    passed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class VllmRecords:
    version: str
    # All the values of config.json's `architectures` that vLLM has a model class for.
    registered: list[str]
    tested: dict[str, ArchitectureRecord]

    def find_record(self, config: Config | None) -> ArchitectureRecord | None:
        """Returns the record of this very architecture."""
        record = self.tested.get(self.find_architecture(config) or "")
        return record if record and record.model_types == get_model_types(config) else None

    def find_language_model_record(self, config: Config | None) -> ArchitectureRecord | None:
        """Falls back to the record of the nested language model, which vLLM builds with the same code."""
        model_types = get_model_types(config)[1:][-1:]
        matches = (record for record in self.tested.values() if record.model_types == model_types)
        return self.find_record(config) or next(matches, None)

    def find_architecture(self, config: Config | None) -> str | None:
        return next((name for name in list_architectures(config) if name in self.registered), None)


@cache
def load_records() -> VllmRecords:
    data = json.loads(files(__package__).joinpath(RECORDS_FILE).read_text())
    tested = {
        architecture: ArchitectureRecord(
            entry["model_types"],
            {key: LayerKind(kind) for kind, keys in entry["layers"].items() for key in keys.split()},
            entry["passed"].split(),
            entry["failed"].split(),
        )
        for architecture, entry in data["tested"].items()
    }
    return VllmRecords(data["version"], data["registered"], tested)


def list_architectures(config: Config | None) -> list[str]:
    names = (config or {}).get("architectures")
    return list(map(str, names)) if isinstance(names, list) else []


def get_layer_key(name: str) -> str:
    """Returns the module's name without indices and without the prefixes that loaders add and remove."""
    return _WRAPPER_PREFIX.sub("", _INDEX.sub("*", get_module_name(name)))
