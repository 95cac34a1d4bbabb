"""Accessors for a model's config.json, in which a composite model nests the configs of its submodels."""

from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]
_NESTED_CONFIG_KEYS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")


def iter_nested_configs(config: Config | None) -> Iterator[Config]:
    """Yields `config`, then the nested configs of its language model."""
    if config is not None:
        yield config
        for key in _NESTED_CONFIG_KEYS:
            if isinstance(config.get(key), dict):
                yield from iter_nested_configs(config[key])


def get_model_types(config: Config | None) -> list[str]:
    return [nested["model_type"] for nested in iter_nested_configs(config) if isinstance(nested.get("model_type"), str)]


def get_config_size(config: Config | None, *keys: str) -> int | None:
    """Returns the first positive integer under any of `keys`, searching nested configs too."""
    values = (nested.get(key) for nested in iter_nested_configs(config) for key in keys)
    return next((value for value in values if type(value) is int and value > 0), None)


def limit_sequence_length(config: Config | None, max_length: int) -> int:
    """Returns the smaller of `max_length` and the model's context length."""
    return min(max_length, get_config_size(config, "max_position_embeddings", "n_positions") or max_length)


def is_causal_language_model(config: Config | None) -> bool:
    """Also true for a multimodal model that contains one."""
    names, configs = (config or {}).get("architectures"), list(iter_nested_configs(config))
    name = str(names[0]) if isinstance(names, list) and names else ""
    if name.endswith("ForConditionalGeneration"):
        has_tower = any(key in configs[0] for key in ("vision_config", "audio_config"))
        return (has_tower or len(configs) > 1) and not any(nested.get("is_encoder_decoder") for nested in configs)
    return name.endswith(("ForCausalLM", "LMHeadModel"))


def get_declared_dtype(config: Config | None) -> Any:
    return config and (config.get("dtype") or config.get("torch_dtype"))


def remove_quantization_config(config: Config) -> Config:
    return {
        key: remove_quantization_config(value) if key in _NESTED_CONFIG_KEYS and isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def replace_config_dtype(config: Config, dtype: str) -> Config:
    return config | ({key: dtype for key in ("dtype", "torch_dtype") if key in config} or {"dtype": dtype})


def replace_all_config_dtypes(config: Config, dtype: str) -> Config:
    """Also replaces the dtype of each submodel's config that declares one."""

    def replace_nested(parent: Config) -> Config:
        replaced = dict(parent)
        for key, value in parent.items():
            is_config = isinstance(value, dict) and (key.endswith(("_config", "_cfg")) or "model_type" in value)
            if is_config and key != "quantization_config":
                nested = replace_nested(value)
                replaced[key] = replace_config_dtype(nested, dtype) if get_declared_dtype(nested) else nested
        return replaced

    return replace_config_dtype(replace_nested(config), dtype)
