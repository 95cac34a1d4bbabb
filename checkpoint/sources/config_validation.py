"""Rejects values of config.json that were edited into another type or spelling, and would be read as absent."""

import math
import re
import reprlib
from typing import Any

from quantmill.checkpoint.architectures.families import MODEL_FAMILIES
from quantmill.checkpoint.architectures.model_config import Config, iter_nested_configs
from quantmill.checkpoint.storage.model_directory import CONFIG_FILE
from quantmill.formats.errors import CheckpointError

_INTEGER_KEY = re.compile(r"(?:hidden|intermediate|vocab)_size|head_dim|(?:num|n)_\w*(?:heads?|layers?|experts)")
_NUMBER_KEY = re.compile(r"\w+_(?:eps|theta|dropout|token_id)|max_position_embeddings")
_LOWERCASE_KEYS = ("dtype", "torch_dtype", "hidden_act", "hidden_activation")
_NAME = re.compile(r"[\w-]+(?:\.[\w-]+)*", re.ASCII)


def validate_config(config: Config, label: str) -> None:
    """Remote code defines its own types, so its config is not checked."""
    for nested in () if "auto_map" in config else iter_nested_configs(config):
        for key, value in nested.items():
            for element in value if isinstance(value, list) else [value]:
                if element is not None and (expected := _get_expected_form(key, element)):
                    raise CheckpointError(
                        f"{CONFIG_FILE} of {label} has {key}={reprlib.repr(value)}; expected {expected}"
                    )


def _get_expected_form(key: str, value: Any) -> str | None:
    """Returns None if `value` is valid."""
    is_name = isinstance(value, str) and bool(_NAME.fullmatch(value))
    if _INTEGER_KEY.fullmatch(key) and isinstance(value, str | float):
        return "an integer"
    if _NUMBER_KEY.fullmatch(key) and (
        isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value))
    ):
        return "a finite number"
    if key == "tie_word_embeddings" and not isinstance(value, int):
        return "true or false"
    if key in ("architectures", "model_type") and value and not is_name:
        return "a name without spaces or punctuation"
    is_lowercase = key in _LOWERCASE_KEYS or (key == "model_type" and str(value).lower() in MODEL_FAMILIES)
    if is_lowercase and isinstance(value, str) and not (is_name and value.islower()):
        return "a lowercase name"
    return None
