"""Detects structure in a source's weights that calibration must preserve."""

import torch
from torch import Tensor

from quantmill.formats.scheme import Scheme
from quantmill.ops.quantization import dequantize, quantize

_MIN_SPARSITY = 0.02
# Above the rounding error of bfloat16, and below the quantization error of any scheme.
_MAX_GRID_ERROR, _GRID_SAMPLE_ROWS = 0.003, 128


def mask_correction(correction: Tensor, weight: Tensor) -> Tensor:
    """Keeps pruned weights at zero. A sparse weight is not corrected: part of a correction can raise the loss."""
    is_sparse = torch.count_nonzero(weight) < (1 - _MIN_SPARSITY) * weight.numel()
    return torch.zeros_like(weight) if is_sparse else correction.masked_fill(weight == 0, 0)


def is_already_quantized(weight: Tensor, scheme: Scheme, global_scale: float | None, backend: str | None) -> bool:
    """Whether `search` reproduces `weight`, as after quantization-aware training. Equalization would prevent that."""
    sample = weight[:_GRID_SAMPLE_ROWS].float()
    quantized = quantize(sample, scheme, "search", global_scale=global_scale, backend=backend)
    return bool((dequantize(quantized, backend=backend) - sample).norm() < _MAX_GRID_ERROR * sample.norm())
