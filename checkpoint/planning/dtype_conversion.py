"""Applies the option `dtype` to the tensors of a plan."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from quantmill.backends.dtypes import get_dtype_name
from quantmill.checkpoint.architectures.layers import KeepReason
from quantmill.checkpoint.architectures.structure import ModelStructure
from quantmill.checkpoint.plan import TensorPlan
from quantmill.ops.inputs import is_quantizable

# State-space dynamics, routing biases, attention sinks and rotary frequencies, which runtimes hold in float32.
# The value of `masked_bias` is outside the range of float16.
_FLOAT32_TENSOR = re.compile(
    r"(?:^|\.)(?:A_log|D|dt_bias|time_decay|time_first|e_score_correction_bias|expert_bias|sinks|inv_freq|masked_bias)$"
)


def convert_tensor_dtypes(
    tensors: Sequence[TensorPlan], dtype: torch.dtype, structure: ModelStructure | None
) -> list[TensorPlan]:
    """Gives each float tensor `dtype`, unless that would lose precision that the model depends on.

    A quantized tensor records `dtype` as the one that it dequantizes to.
    """
    float32_names = set(structure.float32_names.get(get_dtype_name(dtype), ()) if structure else ())
    element_counts: Counter[int] = Counter()
    for tensor in tensors:
        if is_quantizable(tensor.source.dtype):
            element_counts[tensor.source.dtype.itemsize] += tensor.element_count
    # The stored dtype counts, because a float32 training checkpoint can keep the config of its 16-bit base.
    common_itemsize = max(element_counts, key=element_counts.__getitem__, default=0)

    def convert_tensor(tensor: TensorPlan) -> TensorPlan:
        stored_dtype = tensor.source.dtype
        if not is_quantizable(stored_dtype):
            return tensor
        if not tensor.is_quantized and torch.promote_types(stored_dtype, dtype) != dtype:
            reason = None
            if stored_dtype.itemsize > common_itemsize:
                reason = "the source stores it wider than its other weights"
            elif tensor.name in float32_names or _needs_float32(tensor):
                reason = "the model needs its precision"
            if reason:
                return replace(tensor, note=f"{tensor.note}; stays {get_dtype_name(stored_dtype)}, since {reason}")
        return replace(tensor, target=replace(tensor.target, dtype=dtype))

    return list(map(convert_tensor, tensors))


def overflows_float16(structure: ModelStructure | None) -> bool:
    """Returns whether the model has modules that run in bfloat16, but not in float16."""
    float32_names = structure.float32_names if structure else {}
    return float32_names.get("float16") != float32_names.get("bfloat16")


def _needs_float32(tensor: TensorPlan) -> bool:
    return tensor.keep_reason is KeepReason.ROUTER or bool(_FLOAT32_TENSOR.search(tensor.name))
