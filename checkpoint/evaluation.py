"""Measures the divergence of quantized models' predictions from the original's."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor, nn

from quantmill.checkpoint.architectures.model_config import (
    get_config_size,
    is_causal_language_model,
    limit_sequence_length,
)
from quantmill.checkpoint.architectures.model_dtype import infer_model_dtype
from quantmill.checkpoint.datasets.dataset import open_dataset
from quantmill.checkpoint.modeling.activation_quantization import add_activation_quantization
from quantmill.checkpoint.modeling.divergence import compute_token_metrics, summarize_metrics
from quantmill.checkpoint.modeling.pretrained import load_tokenizer
from quantmill.checkpoint.modeling.tokenization import read_first_tokens
from quantmill.checkpoint.modeling.two_phase_model import TwoPhaseModel
from quantmill.checkpoint.sources.adapters.merging import merge_adapter
from quantmill.checkpoint.sources.adapters.opening import open_adapted_source
from quantmill.checkpoint.sources.compressed_source import group_compressed_tensors
from quantmill.checkpoint.sources.hub import DownloadOptions
from quantmill.checkpoint.sources.quantized_source import get_quantization_method
from quantmill.checkpoint.sources.source import Location, Source, open_source
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.checkpoint.streaming.progress import ProgressCallback
from quantmill.formats.errors import CheckpointError
from quantmill.registry.devices import CPU, find_device

Report = dict[str, Any]
# Written by a language model for this purpose, and not used in any calibration.
DEFAULT_TEXT = Path(__file__).with_name("evaluation.txt")
_WINDOW_TOKENS = 256
# The weights are read once for each batch of windows. On a CPU, that is already a small part of the time.
_CPU_BATCH_WINDOWS, _GPU_BATCH_WINDOWS = 16, 64
# The original's logits are held for this many windows, while each quantized model's head is applied.
_HEAD_WINDOWS = 4
# Calibration reads the split `train`.
_DEFAULT_SPLITS = ("test", "valid", "dev", "train")


@overload
def evaluate(original: Location, quantized: Location, **options: Any) -> Report: ...
@overload
def evaluate(original: Location, quantized: list[Location] | list[str], **options: Any) -> list[Report]: ...
def evaluate(  # type: ignore[misc]
    original: Location,
    quantized: Location | Sequence[Location],
    *,
    text: Location | None = None,
    text_field: str | None = None,
    text_subset: str | None = None,
    text_split: str | None = None,
    max_tokens: int = 16384,
    max_kl: float | None = None,
    device: torch.device | str = "auto",
    progress: ProgressCallback | None = None,
) -> Report | list[Report]:
    """Compares a quantized language model with its original. For a list of models, returns a list of reports.

    Each model quantizes the activations that its config declares. With `max_kl`, a report has the key `passed`.
    """
    locations = [quantized] if isinstance(quantized, str | os.PathLike) else list(quantized)
    _validate_arguments(locations, max_tokens, max_kl)
    if text is None and (text_field, text_subset, text_split) != (None, None, None):
        raise CheckpointError("text_field, text_subset and text_split require --text")
    target_device = find_device(device)
    dataset = open_dataset(
        DEFAULT_TEXT if text is None else text,
        "--text",
        field=text_field,
        subset=text_subset,
        split=text_split,
        default_splits=_DEFAULT_SPLITS,
    )
    stored_sources = [open_adapted_source(original, None, True, DownloadOptions(True)), *map(open_source, locations)]
    sources = list(map(_parse_source, stored_sources))
    tokens = read_first_tokens(load_tokenizer(sources[0]), dataset, max_tokens)
    _check_vocabularies(sources, tokens)
    window_size = min(limit_sequence_length(source.config, _WINDOW_TOKENS) for source in sources)
    with ReadContext(CPU, None) as context:
        models = [
            TwoPhaseModel(source, context, _get_dtype(source, target_device), target_device) for source in sources
        ]
        layer_counts = list(map(add_activation_quantization, (model.streamer for model in models), stored_sources))
        metrics = _compare_models(models, tokens.to(target_device), window_size, progress)
    reports = []
    for source, layer_count, model_metrics in zip(sources[1:], layer_counts[1:], metrics, strict=True):
        report: Report = {
            "original": sources[0].label,
            "quantized": source.label,
            "text": "built-in" if text is None else dataset.label + (dataset.selection and f" ({dataset.selection})"),
            "original_bytes": sources[0].nbytes,
            "quantized_bytes": source.nbytes,
            "bits_per_weight": 8 * source.nbytes / sum(math.prod(tensor.shape) for tensor in source.tensors.values()),
            "layers_with_quantized_activations": layer_count,
        } | summarize_metrics(model_metrics, sources[0].label, source.label)
        if max_kl is not None:
            report |= {"max_kl": max_kl, "passed": report["kl_divergence"]["mean"] <= max_kl}
        reports.append(report)
    return reports[0] if isinstance(quantized, str | os.PathLike) else reports


@torch.no_grad()
def compare_models(original: Any, quantized: Any, tokens: Tensor) -> Report:
    """Compares two models that are in memory, such as those that transformers loads."""
    windows = zip(torch.split(tokens[:-1], _WINDOW_TOKENS), torch.split(tokens[1:], _WINDOW_TOKENS), strict=True)
    metrics = [
        compute_token_metrics(
            original(inputs[None], use_cache=False).logits[0],
            quantized(inputs[None], use_cache=False).logits[0],
            targets,
        )
        for inputs, targets in windows
    ]
    return summarize_metrics(metrics, "original", "quantized")


def _validate_arguments(locations: list[Location], max_tokens: int, max_kl: float | None) -> None:
    if not locations:
        raise CheckpointError("quantized must name at least one model, got an empty list")
    if not isinstance(max_tokens, int) or max_tokens < 2:
        raise CheckpointError(f"max_tokens must be an integer of at least 2, got {max_tokens!r}")
    if max_kl is not None and not (isinstance(max_kl, int | float) and 0 <= max_kl < math.inf):
        raise CheckpointError(f"max_kl must be a finite number of at least 0, got {max_kl!r}")


def _parse_source(stored_source: Source) -> Source:
    source = group_compressed_tensors(stored_source)
    if not is_causal_language_model(source.config):
        raise CheckpointError(f"{source.label} is not a causal language model directory, which evaluate requires")
    method = get_quantization_method(source.config, source.tensors)
    if method not in (None, "quantmill", "compressed-tensors"):
        raise CheckpointError(
            f"{source.label} is quantized with {method}; specify an unquantized, native or compressed-tensors model"
        )
    return merge_adapter(source)


def _check_vocabularies(sources: list[Source], tokens: Tensor) -> None:
    expected_size = get_config_size(sources[0].config, "vocab_size")
    for source in sources[1:]:
        if (size := get_config_size(source.config, "vocab_size")) != expected_size:
            raise CheckpointError(
                f"{sources[0].label} and {source.label} must have the same vocab_size, got {expected_size} and {size}"
            )
    if expected_size and (max_token := int(tokens.max())) >= expected_size:
        raise CheckpointError(
            f"the tokenizer of {sources[0].label} gives the token {max_token}, but its vocab_size is {expected_size}"
        )


def _get_dtype(source: Source, device: torch.device) -> torch.dtype:
    # On a CPU, float32 is faster, and it keeps arithmetic rounding errors out of the result.
    return torch.float32 if device.type == "cpu" else infer_model_dtype(source.config, source.tensors)


def _compare_models(
    models: list[TwoPhaseModel], tokens: Tensor, window_size: int, progress: ProgressCallback | None
) -> list[list[Tensor]]:
    """Returns the metrics of each window, for each model after the first."""
    window_size = min(window_size, len(tokens) - 1)
    # The models are causal, so the last window's padding affects only predictions that are discarded.
    inputs = nn.functional.pad(tokens[:-1], (0, -(len(tokens) - 1) % window_size)).view(-1, window_size)
    targets, batch_size = (
        torch.split(tokens[1:], window_size),
        _CPU_BATCH_WINDOWS if tokens.is_cpu else _GPU_BATCH_WINDOWS,
    )
    if progress:
        _add_progress_hooks(models, -(-len(inputs) // batch_size), len(tokens) - 1, progress)
    metrics: list[list[Tensor]] = [[] for _ in models[1:]]
    for batch_start in range(0, len(inputs), batch_size):
        batch = inputs[batch_start : batch_start + batch_size]
        outputs = [model.run_decoder(batch) for model in models]
        for start in range(0, len(batch), _HEAD_WINDOWS):
            indices = range(start, min(start + _HEAD_WINDOWS, len(batch)))
            expected = list(models[0].iter_logits(outputs[0], indices))
            for model, output, model_metrics in zip(models[1:], outputs[1:], metrics, strict=True):
                for actual, index in zip(model.iter_logits(output, indices), indices, strict=True):
                    model_metrics.append(
                        compute_token_metrics(expected[index - start], actual, targets[batch_start + index])
                    )
            del expected
    if progress:
        progress(len(tokens) - 1, len(tokens) - 1)
    return metrics


def _add_progress_hooks(models: list[TwoPhaseModel], batch_count: int, total: int, progress: ProgressCallback) -> None:
    """Reports the fraction of the blocks that have run, scaled to `total`."""
    blocks, call_count = [block for model in models for block in model.blocks], 0

    def report_block(*_: Any) -> None:
        nonlocal call_count
        call_count += 1
        progress(min(total - 1, total * call_count // (batch_count * len(blocks) + 1)), total)

    for block in blocks:
        block.register_forward_hook(report_block)
