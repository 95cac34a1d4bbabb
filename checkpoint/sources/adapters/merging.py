"""Builds the source whose tensors are those of a base model with its adapter merged."""

from dataclasses import replace

import torch

from quantmill.checkpoint.architectures.model_dtype import infer_model_dtype
from quantmill.checkpoint.architectures.tied_weights import find_tied_copies
from quantmill.checkpoint.sources.adapters import embeddings, task_heads
from quantmill.checkpoint.sources.adapters.adapter_tensors import group_adapter_tensors
from quantmill.checkpoint.sources.adapters.lora_config import MERGE_ADVICE, LoraConfig
from quantmill.checkpoint.sources.adapters.merged_tensor import LowRankUpdate, MergedTensor
from quantmill.checkpoint.sources.adapters.stored_names import StoredNames
from quantmill.checkpoint.sources.adapters.update_placement import UpdatePlacer
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.json_files import read_json
from quantmill.checkpoint.storage.model_directory import CONFIG_FILE
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.formats.errors import CheckpointError


def merge_adapter(source: Source) -> Source:
    """Reads no weights, except to compare a head with its embedding. Every tensor of the adapter is used."""
    if source.adapter is None:
        return source
    merger = _Merger(source, source.adapter)
    try:
        return merger.build_source()
    except CheckpointError as error:
        raise CheckpointError(f"cannot merge the adapter {source.adapter.label} into {source.label}: {error}") from None


class _Merger:
    def __init__(self, source: Source, adapter: Source) -> None:
        self._source, self._adapter = source, adapter
        self._lora = LoraConfig.parse_json(adapter.config or {}, adapter.label)
        grouped = group_adapter_tensors(adapter.tensors, adapter.label)
        self._factors, self._replacements = grouped.factors, grouped.replacements
        self._config, self._tensors = source.config or {}, dict(source.tensors)
        self._model_dtype = infer_model_dtype(source.config, source.tensors)
        # As in peft, a tensor from the adapter is converted to the dtype of the one that it replaces.
        self._dtypes = {name: tensor.dtype for name, tensor in source.tensors.items()}
        self._notes = [
            f"the adapter {adapter.label} is merged: {len(self._factors)} low-rank updates, "
            f"and {len(self._replacements)} tensors that it stores whole"
        ]

    def build_source(self) -> Source:
        self._check_saved_modules()
        if suffix := task_heads.find_task_suffix(self._lora):
            self._replace_head(suffix)
        names = StoredNames(self._config, dict(self._tensors))
        adapter_names = [*self._replacements, *(f"{factors.module}.weight" for factors in self._factors)]
        tied_pair = None
        if any(map(embeddings.is_vocabulary_tensor, adapter_names)):
            tied_pair = embeddings.find_tied_pair(self._config, names.structure, self._tensors, adapter_names)
        self._replace_tensors(names, tied_pair)
        updates = UpdatePlacer(self._config, self._tensors, names, self._lora).place_updates(self._factors)
        if tied_pair:
            self._resolve_tie(*tied_pair, updates)
        if any(isinstance(self._tensors[name], StoredQuantizedTensor) for name in updates):
            self._notes.append("the adapter's updates are added to the dequantized FP8 weights")
        tensors = {name: self._wrap_tensor(name, updates.get(name, [])) for name in self._tensors}
        return replace(self._source, config=self._config, tensors=tensors, notes=(*self._source.notes, *self._notes))

    def _check_saved_modules(self) -> None:
        """peft lists the heads of every architecture, so only a module that the base model has must be there."""
        for module in self._lora.modules_to_save or ():
            is_in_base = any(f".{module}." in f".{name}" for name in self._tensors)
            if is_in_base and not any(f"{module}." in name for name in self._replacements):
                raise CheckpointError(f"modules_to_save lists {module!r}, and the adapter has no tensor of it")

    def _replace_head(self, suffix: str) -> None:
        head = {
            name: self._replacements.pop(name) for name in list(filter(task_heads.is_task_head, self._replacements))
        }
        config_path, architectures = self._adapter.path / CONFIG_FILE, self._config.get("architectures")
        trained_config = read_json(config_path) if config_path in self._adapter.file_stats else {}
        self._config, self._tensors = task_heads.replace_head(self._config, self._tensors, head, suffix, trained_config)
        if self._config["architectures"] == architectures:
            return
        self._notes.append(f"the adapter has its own head, so the output is a {self._config['architectures'][0]}")
        # Such as a pooler, which training initialized randomly. Only the adapter can have its values.
        structure = StoredNames(self._config, self._tensors).structure
        for name in (*structure.missing_names, *structure.optional_names) if structure else ():
            if name not in self._replacements:
                raise CheckpointError(f"its task needs {name!r}, which neither the base model nor the adapter has")
            self._tensors[name] = self._replacements.pop(name)

    def _replace_tensors(self, names: StoredNames, tied_pair: tuple[str, str] | None) -> None:
        if tied_pair:
            embedding, head = tied_pair
            self._tensors[head], self._dtypes[head] = self._tensors[embedding], self._dtypes[embedding]
        originals, replaced_names, shared = dict(self._tensors), set(), None
        for name, tensor in self._replacements.items():
            if not (stored_name := name if name in originals else names.find_tensor(name)):
                raise CheckpointError(f"it has the tensor {name!r}, which the base model lacks")
            self._check_replacement(name, tensor, originals[stored_name])
            self._tensors[stored_name] = tensor
            replaced_names.add(stored_name)
            if stored_name in (tied_pair or ()) and (
                self._lora.ensure_weight_tying or not self._lora.is_saved_module(name)
            ):
                shared = tensor
        if tied_pair and shared:
            self._tensors |= dict.fromkeys(set(tied_pair) - replaced_names, shared)
        self._resize_vocabulary(originals)

    def _check_replacement(self, name: str, tensor: TensorReader, original: TensorReader) -> None:
        first_axis = int(embeddings.is_vocabulary_tensor(name))
        if len(tensor.shape) != len(original.shape) or tensor.shape[first_axis:] != original.shape[first_axis:]:
            raise CheckpointError(
                f"its {name!r} has shape {list(tensor.shape)}, and the base model's has {list(original.shape)}"
            )
        if original.dtype.is_floating_point and not (tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1):
            raise CheckpointError(f"its {name!r} has the quantized dtype {tensor.dtype}")

    def _resize_vocabulary(self, originals: dict[str, TensorReader]) -> None:
        resized_name = next((name for name in originals if originals[name].shape != self._tensors[name].shape), None)
        if resized_name is None:
            return
        old_size, new_size = originals[resized_name].shape[0], self._tensors[resized_name].shape[0]
        for name in filter(embeddings.is_vocabulary_tensor, originals):
            if originals[name].shape[0] == old_size and self._tensors[name].shape[0] != new_size:
                raise CheckpointError(f"it resizes {resized_name!r} to {new_size} tokens, but not {name!r}")
        self._config = embeddings.resize_config(self._config, old_size, new_size)
        self._notes.append(f"the adapter resizes the vocabulary from {old_size} to {new_size} tokens")

    def _resolve_tie(self, embedding: str, head: str, updates: dict[str, list[LowRankUpdate]]) -> None:
        """Unties the head if it differs from the embedding, so that the output computes what was trained."""
        pair = {name: self._tensors[name] for name in (embedding, head)}
        has_same_base = pair[embedding] is pair[head] or find_tied_copies({"tie_word_embeddings": True}, None, pair)
        # With `ensure_weight_tying`, the head's matrices are the transposes of the embedding's.
        shares_update = self._lora.ensure_weight_tying and embedding in updates
        if has_same_base and (shares_update or not updates.keys() & pair):
            del self._tensors[head]
            updates.pop(head, None)
        elif self._config.get("is_encoder_decoder"):
            raise CheckpointError(f"it makes {head!r} differ from the tied {embedding!r}; {MERGE_ADVICE}")
        else:
            self._config = embeddings.untie_config(self._config)
            self._notes.append(f"the adapter makes {head} differ from {embedding}, so they are no longer tied")

    def _wrap_tensor(self, name: str, updates: list[LowRankUpdate]) -> TensorReader:
        tensor = self._tensors[name]
        dtype: torch.dtype = self._dtypes.get(name, self._model_dtype)
        return MergedTensor(tensor, dtype, tuple(updates)) if updates or tensor.dtype != dtype else tensor
