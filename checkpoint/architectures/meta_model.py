"""Builds a model of transformers on the meta device from its config, and describes its parameters.

Only transformers' own classes are built. No weight is allocated, no file is read and nothing is downloaded.
"""

import copy
import re
import warnings
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn

from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.architectures.structure import ParameterKind, Submodel
from quantmill.checkpoint.architectures.transformers_access import find_model_class, import_transformers

# These select kernels, which transformers can download, and remote code, which it offers to run for a submodel.
# A submodel's dtype would become the default of the whole process while it is built.
_RUNTIME_KEY = re.compile(r"_?(?:attn|experts)_implementation.*|(?:auto_map|dtype|torch_dtype)$")
_TOWER_CONFIG_KEY = re.compile(r"vision|visual|image|video|audio|speech|acoustic|codec|vq|backbone")


def build_meta_model(config: Config) -> Any:
    """Returns None if transformers lacks the architecture. Raises whatever transformers raises for a bad config."""
    # It imports asyncio, which a job with a cached structure does not need.
    from unittest.mock import patch

    transformers, model_type = import_transformers(), config.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING or _refers_to_other_model(config):
        return None
    config_class, model_class = transformers.CONFIG_MAPPING[model_type], find_model_class(config.get("architectures"))
    # The Auto classes go by `model_type` alone.
    if model_class is None or not issubclass(config_class, model_class.config_class):
        model_class = transformers.MODEL_MAPPING[config_class]
    with warnings.catch_warnings(action="ignore"):
        model_config = config_class.from_dict(config_class._decode_special_floats(_remove_runtime_keys(config)))
        model_config._attn_implementation = "eager"
        # With a GPU, the constructors of RWKV, MRA and YOSO download and import a kernel, and tolerate a failure.
        disabled_downloads = patch("transformers.integrations.hub_kernels.get_kernel", side_effect=ImportError)
        with disabled_downloads, torch.device("meta"):
            return model_class(model_config)


def _remove_runtime_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    return {key: _remove_runtime_keys(item) for key, item in value.items() if not _RUNTIME_KEY.match(key)}


def _refers_to_other_model(config: Config) -> bool:
    """transformers or timm downloads the config of such a backbone from the Hub."""
    if config.get("use_pretrained_backbone") or (config.get("backbone") and not config.get("backbone_config")):
        return True
    if any(str(config.get(key)).startswith(("hf-hub:", "hf_hub:")) for key in ("architecture", "backbone")):
        return True
    return any(_refers_to_other_model(value) for value in config.values() if isinstance(value, dict))


def get_parameter_kind(model: Any, parameter_name: str) -> ParameterKind:
    module_name, _, leaf = parameter_name.rpartition(".")
    module = model.get_submodule(module_name)
    if isinstance(module, nn.modules.conv._ConvNd):
        return ParameterKind.CONVOLUTION
    if isinstance(module, nn.Embedding):
        return ParameterKind.EMBEDDING
    if leaf == "weight" and isinstance(module, nn.Linear):
        return ParameterKind.LINEAR
    if leaf == "weight" and isinstance(module, import_transformers().pytorch_utils.Conv1D):
        return ParameterKind.CONV1D
    return ParameterKind.OTHER


def find_submodels(model: Any) -> dict[str, Submodel]:
    """Returns the submodel of each parameter outside the body."""
    submodels = {}
    base_size = sum(parameter.numel() for parameter in model.base_model.parameters())
    # In some composite models, `base_model` is one of several submodels.
    if model.base_model is not model and 2 * base_size > sum(parameter.numel() for parameter in model.parameters()):
        head_names = (name for name in model.state_dict() if not name.startswith(f"{model.base_model_prefix}."))
        submodels = dict.fromkeys(head_names, Submodel.HEAD)
    tower_configs, output_head = list(_iter_tower_configs(model.config)), model.get_output_embeddings()
    for module_name, module in model.named_modules():
        module_config = vars(module).get("config")
        if module is output_head or any(module_config is config for config in tower_configs):
            names = module.state_dict(prefix=f"{module_name}.")
            submodels |= dict.fromkeys(names, Submodel.HEAD if module is output_head else Submodel.TOWER)
    return submodels


def _iter_tower_configs(config: Any) -> Iterator[Any]:
    for key in config.sub_configs:
        if hasattr(nested := getattr(config, key, None), "sub_configs"):
            yield from [nested] if _TOWER_CONFIG_KEY.search(key) else _iter_tower_configs(nested)


def can_initialize_packed_layers(model: Any, kept_names: Container[str]) -> bool:
    """Removes the weights of the other linear layers, as compressed-tensors does, and runs the model's initializer."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and f"{name}.weight" not in kept_names:
            del module.weight
        vars(module).pop("_is_hf_initialized", None)
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            model.initialize_weights()
    except AttributeError:
        return False
    return True
