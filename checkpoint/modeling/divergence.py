"""Compares the predictions of two language models, token by token."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantmill.formats.errors import CheckpointError

# Adjacent tokens are correlated, so standard errors are computed from the means of batches of this length.
_BATCH_MEAN_TOKENS = 32
# On a CPU, the temporaries of this many logits stay in the cache.
_CPU_TILE_ELEMENTS = 1 << 19


def compute_token_metrics(expected_logits: Tensor, actual_logits: Tensor, targets: Tensor) -> Tensor:
    """Returns [4, token_count]: the KL divergence, the top-1 agreement, and both models' losses."""
    tile_rows = max(1, _CPU_TILE_ELEMENTS // expected_logits.shape[1]) if targets.is_cpu else len(targets)
    tiles = (torch.split(tensor[: len(targets)], tile_rows) for tensor in (expected_logits, actual_logits, targets))
    return torch.cat(list(map(_compare_tile, *tiles)), dim=1)


def _compare_tile(expected_logits: Tensor, actual_logits: Tensor, targets: Tensor) -> Tensor:
    expected, actual = (logits.float().log_softmax(dim=-1) for logits in (expected_logits, actual_logits))
    # A model may mask tokens with a logit of -inf.
    divergence = (expected - actual).masked_fill_(expected == -math.inf, 0).mul_(expected.exp()).sum(dim=-1)
    losses = (-log_probabilities.gather(1, targets[:, None])[:, 0] for log_probabilities in (expected, actual))
    return torch.stack([divergence, expected.argmax(dim=-1) == actual.argmax(dim=-1), *losses])


def summarize_metrics(metrics: Sequence[Tensor], original_label: str, quantized_label: str) -> dict[str, Any]:
    """`metrics` has results of `compute_token_metrics`."""
    divergence, agreement, *losses = torch.cat(list(metrics), dim=1)
    for label, values in ((original_label, losses[0]), (quantized_label, losses[1] + divergence)):
        if not values.isfinite().all():
            raise CheckpointError(f"the logits of {label} contain NaN or infinity")
    original_loss, quantized_loss = map(_estimate_mean, losses)
    return {
        "tokens": len(divergence),
        "kl_divergence": _estimate_mean(divergence),
        "top1_agreement": _estimate_mean(agreement),
        "original_perplexity": _compute_perplexity(original_loss),
        "quantized_perplexity": _compute_perplexity(quantized_loss),
        # The losses are paired by token, so this standard error is much smaller than either perplexity's.
        "perplexity_ratio": _compute_perplexity(_estimate_mean(losses[1] - losses[0])),
    }


def _estimate_mean(values: Tensor) -> dict[str, Any]:
    """Returns the mean, and its standard error if there are at least two batches."""
    batch_count = len(values) // _BATCH_MEAN_TOKENS
    batch_means = values[: batch_count * _BATCH_MEAN_TOKENS].view(-1, _BATCH_MEAN_TOKENS).double().mean(dim=1)
    error = (batch_means.std() / math.sqrt(batch_count)).item() if batch_count > 1 else None
    return {"mean": values.double().mean().item(), "standard_error": error}


def _compute_perplexity(loss: dict[str, Any]) -> dict[str, Any]:
    mean = math.exp(min(loss["mean"], 700))
    return {"mean": mean, "standard_error": loss["standard_error"] and mean * loss["standard_error"]}
