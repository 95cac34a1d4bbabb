"""Step 1, the tokens: text that the model samples itself, and the short sequences that cover the first positions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantmill.checkpoint.architectures.transformers_access import import_transformers
from quantmill.checkpoint.calibration.execution.streamed_model import StreamedModel
from quantmill.checkpoint.calibration.store import CalibrationStore

# The number of tokens that are sampled in one batch, which bounds the KV cache.
SAMPLING_BATCH_TOKENS = 24576
# The first positions of a sequence have atypical activations, and long sequences contain few of them.
SHORT_SEQUENCE_FRACTION, _SHORT_SEQUENCE_LENGTH = 1 / 24, 4


def cut_short_sequences(sequences: Tensor, prefix: list[int]) -> Tensor:
    """Returns short windows that are evenly spaced over `sequences`, each starting with the tokens `prefix`."""
    length = min(_SHORT_SEQUENCE_LENGTH, sequences.shape[1])
    windows = sequences.flatten().unfold(0, length, 1)
    count = max(1, round(sequences.numel() * SHORT_SEQUENCE_FRACTION / (1 - SHORT_SEQUENCE_FRACTION) / length))
    windows = windows[torch.linspace(0, len(windows) - 1, count, dtype=torch.float64).long()]
    return _prepend_tokens(prefix, windows)[:, :length]


def sample_sequences(
    model: StreamedModel,
    store: CalibrationStore,
    shape: tuple[int, int],
    prefix: list[int],
    seed: int,
    report_progress: Callable[[float], None],
) -> Tensor:
    """Samples after `prefix` and one random token. Every token uses every layer, so all weights are held in memory."""
    (sequence_count, sequence_length), generator = shape, torch.Generator().manual_seed(seed)
    first_tokens = torch.randint(model.vocabulary_size, (sequence_count, 1), generator=generator)
    prompts = _prepend_tokens(prefix, first_tokens)[:, :sequence_length]
    quantiles = torch.rand(sequence_count, sequence_length, generator=generator)
    batch_size, batches = max(1, SAMPLING_BATCH_TOKENS // sequence_length), []
    for start in range(0, sequence_count, batch_size):
        rows, key = slice(start, start + batch_size), f"tokens {start}"
        if stored := store.load_tensors(key):
            batch = stored["tokens"].cpu()
            report_progress(len(batch) / sequence_count)
        else:
            batch = _generate_batch(
                model.module, prompts[rows], quantiles[rows], lambda count: report_progress(count / quantiles.numel())
            )
            store.save_tensors(key, {"tokens": batch})
        batches.append(batch)
    model.release_weights()
    return torch.cat(batches)


def _prepend_tokens(prefix: list[int], sequences: Tensor) -> Tensor:
    return torch.cat([sequences.new_tensor(prefix).expand(len(sequences), -1), sequences], dim=1)


def _generate_batch(model: Any, prompts: Tensor, quantiles: Tensor, report_tokens: Callable[[int], None]) -> Tensor:
    """Samples at temperature 1 without truncation, so that rare tokens occur too."""
    report_tokens(prompts.numel())
    if not (new_token_count := quantiles.shape[1] - prompts.shape[1]):
        return prompts
    prompts, quantiles = prompts.to(model.device), quantiles.to(model.device)

    def sample_token(tokens: Tensor, logits: Tensor) -> Tensor:
        """Returns one-hot logits for greedy decoding. transformers' sampling would advance torch's global RNG."""
        cumulative = logits.softmax(dim=-1).cumsum(dim=-1)
        thresholds = quantiles[:, tokens.shape[1], None] * cumulative[:, -1:]
        report_tokens(len(logits))
        token_ids = torch.searchsorted(cumulative, thresholds).clamp_(max=logits.shape[1] - 1)
        return torch.zeros_like(logits).scatter_(1, token_ids, 1.0)

    # The model's generation config would stop at the end of a turn, and may penalize repetition.
    model.generation_config = import_transformers().GenerationConfig(max_new_tokens=new_token_count, do_sample=False)
    tokens: Tensor = model.generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=[sample_token])
    return tokens.cpu()
