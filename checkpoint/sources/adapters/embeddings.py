"""Keeps the embedding, the output head and the config consistent when an adapter changes or resizes one of them."""

import copy
import re
from collections.abc import Collection
from typing import Any

from quantmill.checkpoint.architectures.layers import TIED_HEADS
from quantmill.checkpoint.architectures.model_config import Config, iter_nested_configs
from quantmill.checkpoint.architectures.structure import ModelStructure
from quantmill.checkpoint.architectures.tied_weights import find_tied_copies
from quantmill.checkpoint.storage.stored_tensors import StoredTensors

_EMBEDDING = re.compile(r"(?:^|\.)(?:shared|embed_tokens|embed_in|wte|word_embeddings|tok_embeddings)\.weight$")
_HEAD = re.compile(rf"(?:^|\.)(?:{TIED_HEADS})\.weight$")
_HEAD_BIAS = re.compile(rf"(?:^|\.)(?:{TIED_HEADS}|predictions)\.bias$")
_LANGUAGE_MODEL_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")


def is_output_head(name: str) -> bool:
    return bool(_HEAD.search(name))


def is_vocabulary_tensor(name: str) -> bool:
    """Returns whether the tensor's first axis is the vocabulary."""
    return bool(_EMBEDDING.search(name) or _HEAD.search(name) or _HEAD_BIAS.search(name))


def find_tied_pair(
    config: Config, structure: ModelStructure | None, tensors: StoredTensors, adapter_names: Collection[str]
) -> tuple[str, str] | None:
    """Returns the names of the embedding and of the head that is tied to it, which need not be stored."""
    if any(map(is_output_head, tensors)):
        return next(
            ((embedding, head) for head, embedding in find_tied_copies(config, structure, tensors).items()), None
        )
    is_language_model = str(next(iter(config.get("architectures") or ()), "")).endswith(_LANGUAGE_MODEL_SUFFIXES)
    embedding = min(filter(_EMBEDDING.search, tensors), key=lambda name: (len(name), name), default=None)
    # A head that is neither stored nor tied is missing, which the check against the model reports.
    is_tied = not structure.missing_names if structure else config.get("tie_word_embeddings") is not False
    if not (embedding and is_language_model and is_tied):
        return None
    return embedding, next(filter(is_output_head, adapter_names), "lm_head.weight")


def untie_config(config: Config) -> Config:
    """Sets the key in the language model's nested config too, where it can be true by default."""
    untied = copy.deepcopy(_replace_values(config, "tie_word_embeddings", True, False))
    for nested in iter_nested_configs(untied):
        nested["tie_word_embeddings"] = False
    return untied


def resize_config(config: Config, old_size: int, new_size: int) -> Config:
    resized = copy.deepcopy(_replace_values(config, "vocab_size", old_size, new_size))
    # A nested config can omit a `vocab_size` that is its default, as Gemma 3's does.
    *_, language_config = iter_nested_configs(resized)
    language_config.setdefault("vocab_size", new_size)
    return resized


def _replace_values(config: Config, key: str, old_value: Any, new_value: Any) -> Config:
    nested = {
        name: _replace_values(value, key, old_value, new_value)
        for name, value in config.items()
        if isinstance(value, dict)
    }
    return config | nested | ({key: new_value} if config.get(key) == old_value else {})
