"""Builds a transformers model around tensors that quantmill has read."""

from collections.abc import Mapping
from typing import Any

import torch

from quantmill.checkpoint.architectures.transformers_access import (
    find_model_class,
    import_transformers,
    lock_transformers,
)
from quantmill.checkpoint.modeling.model_construction import call_from_pretrained
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.json_files import read_json
from quantmill.formats.errors import CheckpointError


@lock_transformers()
def load_architecture(source: Source) -> tuple[Any, Any]:
    """Returns the model class, and its config without `quantization_config`. Remote code is never executed."""
    transformers = import_transformers()
    try:
        with source.open_loader_directory() as directory:
            config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    # The validation of a config's fields raises exceptions of many classes.
    except Exception as error:
        raise CheckpointError(f"transformers cannot build {source.label}: {_summarize_error(error)}") from None
    for nested in (config, config.get_text_config()):
        vars(nested).pop("quantization_config", None)
    if not (model_class := find_model_class(config.architectures)):
        raise CheckpointError(f"{source.label} has architectures={config.architectures}, which transformers lacks")
    return model_class, config


@lock_transformers()
def load_tokenizer(source: Source) -> Any:
    transformers = import_transformers()
    try:
        with source.open_loader_directory() as directory:
            tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    # The tokenizers library raises `Exception` itself.
    except Exception as error:
        raise CheckpointError(
            f"{source.label} has no tokenizer that transformers reads: {_summarize_error(error)}"
        ) from None
    # Older multimodal models have their template only in this file of the processor.
    if not tokenizer.chat_template and "chat_template.json" in source.auxiliary_files:
        tokenizer.chat_template = read_json(source.get_file_path("chat_template.json")).get("chat_template")
    return tokenizer


def _summarize_error(error: Exception) -> str:
    """Returns the first paragraph, because transformers appends installation advice."""
    return " ".join(str(error).strip().partition("\n\n")[0].split())[:500] or type(error).__name__


@lock_transformers()
def load_pretrained(source: Source, tensors: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Raises if a weight is missing or has the wrong shape, which transformers would initialize randomly."""
    transformers, (model_class, config) = import_transformers(), load_architecture(source)
    model, loading_info = call_from_pretrained(
        model_class, dtype, config=config, state_dict=dict(tensors), ignore_mismatched_sizes=True
    )
    if invalid_keys := sorted(map(str, [*loading_info["missing_keys"], *loading_info["mismatched_keys"]])):
        raise CheckpointError(
            f"{source.label} lacks {len(invalid_keys)} weights in the shapes of its config, such as {invalid_keys[0]}"
        )
    if "generation_config.json" in source.auxiliary_files:
        model.generation_config = transformers.GenerationConfig.from_pretrained(
            source.get_file_path("generation_config.json").parent
        )
    return model.eval().requires_grad_(False)
