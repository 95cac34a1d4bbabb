"""Builds a transformers model in which some linear layers are replaced with quantmill's.

transformers loads a zero-stride placeholder for each such weight, and applies its own renaming and tying. The layer
that receives the placeholder is then replaced.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantmill.checkpoint.architectures.families import MODEL_FAMILIES
from quantmill.checkpoint.architectures.transformers_access import import_transformers
from quantmill.checkpoint.modeling.packed_experts import PackedExperts, WeightPlaceholder, pop_packed_experts
from quantmill.checkpoint.modeling.pretrained import load_architecture, load_pretrained
from quantmill.checkpoint.sources.source import Source
from quantmill.formats.errors import CheckpointError

_LINEAR_CLASS_NAMES = {family.linear_class_name for family in MODEL_FAMILIES.values()}


def build_model(
    source: Source, tensors: Mapping[str, Tensor | WeightPlaceholder | PackedExperts], dtype: torch.dtype
) -> Any:
    remaining = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, PackedExperts)}
    replacements: dict[str, WeightPlaceholder | PackedExperts] = dict(pop_packed_experts(remaining, source.config))
    replacements |= {name: tensor for name, tensor in tensors.items() if isinstance(tensor, PackedExperts)}
    replacements |= {name: tensor for name, tensor in remaining.items() if isinstance(tensor, WeightPlaceholder)}
    # transformers runs these modules in float32, because they overflow in float16.
    float32_modules = set(load_architecture(source)[0]._keep_in_fp32_modules or ()) if dtype == torch.float16 else set()
    dtypes = {name: dtype if float32_modules.isdisjoint(name.split(".")) else torch.float32 for name in replacements}
    placeholders = {
        name: torch.zeros((), dtype=dtypes[name]).expand(tensor.shape) for name, tensor in replacements.items()
    }
    model = load_pretrained(source, remaining | placeholders, dtype)
    names_by_address = {placeholder.data_ptr(): name for name, placeholder in placeholders.items()}
    replaced_names, failed_names = set(), set()
    # A tied placeholder is the weight of several layers, and each of them must be replaced.
    for parameter_name, parameter in list(model.named_parameters(remove_duplicate=False)):
        module_name, _, leaf = parameter_name.rpartition(".")
        name = names_by_address.get(parameter.data_ptr())
        # A shared parent module has the same layer under several names.
        if not name or getattr(model.get_submodule(module_name), leaf) is not parameter:
            continue
        if parameter.shape != replacements[name].shape or not _replace_module(
            model, parameter_name, replacements[name]
        ):
            failed_names.add(name)
            continue
        replaced_names.add(name)
        if dtypes[name] != dtype:
            model.get_submodule(module_name).register_forward_pre_hook(_upcast_input)
    if unreplaced_names := failed_names | (replacements.keys() - replaced_names):
        raise CheckpointError(
            f"transformers does not load {min(unreplaced_names)!r} unmodified as the weight of a linear layer, "
            "so quantmill cannot replace that layer; keep such layers, or use the unquantized model"
        )
    return model


def _upcast_input(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """A forward pre-hook. It is not a lambda, so that the model can be pickled."""
    return inputs[0].float()


def _replace_module(model: Any, parameter_name: str, replacement: WeightPlaceholder | PackedExperts) -> bool:
    """Returns False if the module that owns the parameter is not a known linear layer."""
    parent_name, _, leaf = parameter_name.rpartition(".")
    parent = model.get_submodule(parent_name)
    if isinstance(replacement, PackedExperts):
        delattr(parent, leaf)
        parent.add_module(leaf, replacement)
        # The other implementations require all experts in one unquantized tensor.
        model.set_experts_implementation("eager")
        return True
    is_conv1d = type(parent) is import_transformers().pytorch_utils.Conv1D
    # A subclass may override `forward`. Only those that a model family lists are known to be equivalent.
    if not (is_conv1d or type(parent) is nn.Linear or type(parent).__name__ in _LINEAR_CLASS_NAMES):
        return False
    model.set_submodule(parent_name, replacement.build_layer(parent.bias, is_conv1d))
    return True
