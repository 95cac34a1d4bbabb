"""Finds the stored tensors behind an adapter's names, which are those of the model in memory."""

from collections import Counter
from functools import cached_property

from quantmill.checkpoint.architectures.families import get_expert_naming
from quantmill.checkpoint.architectures.introspection import find_model_structure
from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.architectures.structure import Conversion, ModelStructure, RowRange
from quantmill.checkpoint.storage.stored_tensors import StoredTensors


class StoredNames:
    """Asks for the model's structure only for a name that is not stored, because that can import transformers."""

    def __init__(self, config: Config, tensors: StoredTensors) -> None:
        self._config, self._tensors, self._expert_naming = config, tensors, get_expert_naming(config)

    @cached_property
    def structure(self) -> ModelStructure | None:
        return find_model_structure(self._config, {name: tensor.shape for name, tensor in self._tensors.items()})

    def find_tensor(self, name: str) -> str | None:
        """Returns the name of the stored tensor that is loaded unchanged as the parameter `name`."""
        for candidate in (name, self._expert_naming.apply_renames(name) if self._expert_naming else name):
            if candidate in self._tensors:
                return candidate
        # The base can be stored without its head too.
        unprefixed_name = _remove_prefix(name)
        return self._names_by_parameter.get(name) or (unprefixed_name if unprefixed_name in self._tensors else None)

    def find_row_ranges(self, name: str) -> list[RowRange]:
        """Returns the rows of stored tensors that the loader concatenates to the parameter `name`."""
        return self.structure.row_sources.get(name, []) if self.structure else []

    def find_expert_matrices(self, module: str, projection: str) -> list[str]:
        """Returns one projection of each separately stored expert of `module`, in the order of the experts."""
        names: list[str] = []
        stored_module = self._separate_experts.get(module) or module
        while name := self.find_tensor(f"{stored_module}.{len(names)}.{projection}.weight"):
            names.append(name)
        return names

    @cached_property
    def _separate_experts(self) -> dict[str, str]:
        return {
            loaded.parameter_name.rpartition(".")[0]: name.rsplit(".", 3)[0]
            for name, loaded in (self.structure.tensors if self.structure else {}).items()
            if loaded.conversion is Conversion.EXPERT_MERGE
        }

    @cached_property
    def _names_by_parameter(self) -> dict[str, str]:
        if self.structure is None:
            return _add_unprefixed_names({name: name for name in self._tensors})
        unchanged = (item for item in self.structure.tensors.items() if item[1].conversion is Conversion.NONE)
        return _add_unprefixed_names({loaded.parameter_name: name for name, loaded in unchanged})


def _add_unprefixed_names(names: dict[str, str]) -> dict[str, str]:
    """An adapter for the model without its head lacks the first component of each name."""
    suffix_counts = Counter(map(_remove_prefix, names))
    return {_remove_prefix(key): name for key, name in names.items() if suffix_counts[_remove_prefix(key)] == 1} | names


def _remove_prefix(name: str) -> str:
    return name.partition(".")[2]
