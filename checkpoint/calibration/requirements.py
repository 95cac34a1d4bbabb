"""Derives the amount of calibration data, and the memory and disk space that it needs, from a model's headers."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quantmill.checkpoint.architectures.layers import get_experts_module
from quantmill.checkpoint.architectures.model_config import Config, get_config_size, limit_sequence_length
from quantmill.checkpoint.calibration.fisher import LOGITS_CHUNK_TOKENS, get_gradient_block_size
from quantmill.checkpoint.calibration.self_calibration import SAMPLING_BATCH_TOKENS, SHORT_SEQUENCE_FRACTION
from quantmill.checkpoint.plan import TensorPlan
from quantmill.formats.geometry import ceil_div
from quantmill.ops.files.native_format import QuantizedSpec
from quantmill.registry.selection import REGISTRY

_DEFAULT_SEQUENCE_LENGTH = 256
# A well-conditioned Hessian needs several tokens for each input feature. Below 8 bits, more tokens still pay.
_MIN_TOKEN_COUNT, _MIN_TOKENS_PER_FEATURE = 6144, 4
_LOW_PRECISION_TOKEN_COUNT, _LOW_PRECISION_TOKENS_PER_FEATURE = 24576, 16
# G converges with fewer tokens than H, because it is damped more.
_GRADIENT_TOKEN_FRACTION, _GRADIENT_BATCH_TOKENS = 1 / 3, 2048
# Each batch of the quantization pass occupies two threads.
_MIN_BATCH_TOKENS, _MAX_BATCH_COUNT = 2048, 12
_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def is_low_precision(target: object) -> bool:
    """The loss of 8-bit schemes is too small to justify the backward pass and equalization."""
    return isinstance(target, QuantizedSpec) and target.scheme.value_type.bits < 8


def needs_gradients(plan: TensorPlan) -> bool:
    """An expert receives too few tokens to estimate G."""
    return is_low_precision(plan.target) and len(plan.source.shape) == 2 and not get_experts_module(plan.name)


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Prefers bfloat16, which takes half the memory and a quarter of the time if the processor supports it."""
    has_bfloat16 = device.type != "cpu" or "avx512bf16" in REGISTRY.get_device_properties(device).features
    return torch.bfloat16 if has_bfloat16 else torch.float32


def get_memory_capacity(device: torch.device) -> int:
    """Returns the total memory, since the free memory can change between planning and running."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits)


@dataclass(frozen=True)
class Workload:
    """The shape of the calibration data, excluding the short sequences that are cut from it."""

    sequence_count: int
    sequence_length: int
    uses_gradients: bool

    @classmethod
    def from_options(
        cls, config: Config | None, plans: list[TensorPlan], token_count: int | None, sequence_length: int | None
    ) -> "Workload":
        if token_count is None:
            features = _get_max_features(plans)
            token_count = max(_MIN_TOKEN_COUNT, _MIN_TOKENS_PER_FEATURE * features)
            if any(is_low_precision(plan.target) for plan in plans):
                preferred_count = min(_LOW_PRECISION_TOKEN_COUNT, _LOW_PRECISION_TOKENS_PER_FEATURE * features)
                token_count = max(token_count, preferred_count)
        if sequence_length is None:
            sequence_length = max(2, min(token_count, limit_sequence_length(config, _DEFAULT_SEQUENCE_LENGTH)))
        sequence_count = max(1, round(token_count * (1 - SHORT_SEQUENCE_FRACTION) / sequence_length))
        return cls(sequence_count, sequence_length, any(map(needs_gradients, plans)))

    @property
    def gradient_batch_size(self) -> int:
        return max(1, _GRADIENT_BATCH_TOKENS // self.sequence_length)

    @property
    def batch_size(self) -> int:
        return max(_MIN_BATCH_TOKENS // self.sequence_length, ceil_div(self.sequence_count, _MAX_BATCH_COUNT))

    def split_into_batches(self, tokens: Tensor) -> list[Tensor]:
        return list(torch.split(tokens, self.batch_size))

    def split_for_gradients(self, tokens: Tensor) -> list[Tensor]:
        """Returns batches of sequences that are evenly spaced over `tokens`."""
        batch_count = max(1, round(self.sequence_count * _GRADIENT_TOKEN_FRACTION / self.gradient_batch_size))
        rows = torch.linspace(0, len(tokens) - 1, min(len(tokens), batch_count * self.gradient_batch_size))
        return list(torch.split(tokens[rows.round().long()], self.gradient_batch_size))


def estimate_pass_memory(config: Config | None, plans: list[TensorPlan], workload: Workload, itemsize: int) -> int:
    """Returns the bytes of the unquantized tensors, one decoder block, its statistics and its activations."""
    features, hidden_size = _get_max_features(plans), _get_hidden_size(config)
    block_elements: Counter[str] = Counter()
    for plan in filter(_is_streamed, plans):
        block_elements[re.sub(r"(\.\d+)\..*", r"\1", plan.name)] += plan.element_count
    # A block's weights are held in the original and in the quantized form.
    weight_elements = sum(plan.element_count for plan in plans if not _is_streamed(plan))
    weight_elements += 2 * max(block_elements.values(), default=0)
    # The float32 copies of H and of one weight that factoring and rounding make.
    max_elements = max((plan.element_count for plan in filter(_is_streamed, plans)), default=0)
    statistics_bytes = 4 * (6 * features**2 + 8 * max_elements)
    # Both models hold one layer's inputs and a few hidden states for every token. One batch has temporaries too.
    sequence_elements = workload.sequence_length * (2 * features + 10 * hidden_size)
    activation_bytes = (workload.sequence_count + 3 * workload.batch_size) * sequence_elements * itemsize
    if workload.uses_gradients:
        logits_bytes = 6 * 4 * LOGITS_CHUNK_TOKENS * (get_config_size(config, "vocab_size") or 0)
        backward_bytes = 4 * workload.gradient_batch_size * sequence_elements * itemsize + logits_bytes
        activation_bytes = max(activation_bytes, backward_bytes)
    return weight_elements * itemsize + statistics_bytes + activation_bytes


def estimate_sampling_memory(config: Config | None, plans: list[TensorPlan], workload: Workload, itemsize: int) -> int:
    """Returns the bytes of the whole model and of the KV cache."""
    head_count = get_config_size(config, "num_attention_heads", "n_head") or 1
    kv_size = _get_hidden_size(config) * (get_config_size(config, "num_key_value_heads") or head_count) // head_count
    batch_size = min(workload.sequence_count, max(1, SAMPLING_BATCH_TOKENS // workload.sequence_length))
    cache_elements = 2 * _get_layer_count(config) * kv_size * batch_size * workload.sequence_length
    return (sum(plan.element_count for plan in plans) + cache_elements) * itemsize


def estimate_gradient_disk_bytes(config: Config | None, plans: list[TensorPlan], workload: Workload) -> int:
    """Returns the bytes of every G, and of the blocks' inputs for one batch."""
    row_counts = (plan.source.shape[0] for plan in plans if needs_gradients(plan))
    batch_tokens = workload.gradient_batch_size * workload.sequence_length * workload.uses_gradients
    input_elements = _get_layer_count(config) * _get_hidden_size(config) * batch_tokens
    return 4 * (sum(count * get_gradient_block_size(count) for count in row_counts) + input_elements)


def _is_streamed(plan: TensorPlan) -> bool:
    return plan.is_quantized and len(plan.source.shape) == 2


def _get_hidden_size(config: Config | None) -> int:
    return get_config_size(config, "hidden_size", "n_embd", "d_model") or 0


def _get_layer_count(config: Config | None) -> int:
    return get_config_size(config, "num_hidden_layers", "n_layer", "n_layers") or 0


def _get_max_features(plans: list[TensorPlan]) -> int:
    return max((plan.source.shape[-1] for plan in plans if plan.is_quantized), default=0)
