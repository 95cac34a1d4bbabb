"""Groups the tensors of an adapter, or of a PEFT model's state dict, by their role."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from quantmill.checkpoint.sources.adapters.lora_config import MERGE_ADVICE
from quantmill.checkpoint.storage.stored_tensors import StoredTensor, StoredTensors
from quantmill.formats.errors import CheckpointError

# A state dict has the adapter's name after the factor's. An adapter file omits it.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])(?:\.(?!weight$)(?P<adapter>[^.]+))?(?:\.weight)?"
)
_SAVED_COPY = re.compile(r"(?P<module>.+)\.modules_to_save\.(?:(?P<adapter>[^.]+)\.)?(?P<parameter>.+)")
_LAYER_WRAPPER = re.compile(r"\.(?:base_layer|original_module)(?=\.|$)")
_PEFT_COMPONENT = re.compile(r"\.(?:base_layer|modules_to_save|lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.|$)")


class LoraFactors(NamedTuple):
    module: str
    lora_a: StoredTensor
    lora_b: StoredTensor
    is_embedding: bool


@dataclass
class AdapterTensors:
    factors: list[LoraFactors] = field(default_factory=list)
    # Whole tensors, by their names in the model: `modules_to_save`, trained biases and saved embeddings.
    replacements: StoredTensors = field(default_factory=dict)


def has_peft_names(tensors: StoredTensors) -> bool:
    return any(map(_PEFT_COMPONENT.search, tensors))


def split_state_dict(tensors: StoredTensors) -> tuple[StoredTensors, StoredTensors]:
    """Returns the base model's tensors under their original names, and the adapter's."""
    adapter = {name: tensor for name, tensor in tensors.items() if ".lora_" in name or _SAVED_COPY.fullmatch(name)}
    return {_LAYER_WRAPPER.sub("", name): tensor for name, tensor in tensors.items() if name not in adapter}, adapter


def group_adapter_tensors(tensors: StoredTensors, label: str) -> AdapterTensors:
    grouped, adapter_names = AdapterTensors(), set()
    pairs: defaultdict[tuple[str, bool], dict[str, StoredTensor]] = defaultdict(dict)
    if not tensors:
        raise CheckpointError(f"the adapter {label} has no tensors; save it again")
    for name, tensor in tensors.items():
        if 0 in tensor.shape:
            raise CheckpointError(
                f"the adapter {label} has the empty tensor {name!r}; gather the ZeRO-3 or FSDP shards before saving"
            )
        match = _FACTOR.fullmatch(name) or _SAVED_COPY.fullmatch(name)
        adapter_names.add(match and match["adapter"])
        if match and match.re is _SAVED_COPY:
            grouped.replacements[f"{match['module']}.{match['parameter']}"] = tensor
        elif match and isinstance(tensor, StoredTensor) and _is_factor(tensor):
            # The module keeps `base_layer` here, because it distinguishes the parameters of one module.
            pairs[match["module"], bool(match["embedding"])][match["factor"]] = tensor
        elif ".lora_" in name:
            raise CheckpointError(f"the adapter {label} has {name!r}, which is not a LoRA matrix; {MERGE_ADVICE}")
        # The trained copy of the module has the same name, and takes precedence over this frozen original.
        elif ".original_module." in name:
            grouped.replacements.setdefault(_LAYER_WRAPPER.sub("", name), tensor)
        else:
            grouped.replacements[_LAYER_WRAPPER.sub("", name)] = tensor
    if len(names := sorted(filter(None, adapter_names))) > 1:
        raise CheckpointError(f"{label} holds several adapters ({', '.join(names)}); save one with save_pretrained()")
    for (module, is_embedding), pair in pairs.items():
        if missing_factors := {"A", "B"} - pair.keys():
            raise CheckpointError(f"the adapter {label} lacks lora_{missing_factors.pop()} of {module!r}")
        grouped.factors.append(LoraFactors(_LAYER_WRAPPER.sub("", module), pair["A"], pair["B"], is_embedding))
    return grouped


def _is_factor(tensor: StoredTensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1 and len(tensor.shape) > 1
