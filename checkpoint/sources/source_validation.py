"""Validates that a source can be quantized: its weights are unquantized, or FP8 with scales."""

import copy
import itertools
import re
from dataclasses import replace

import torch

from quantmill.checkpoint.architectures.model_config import iter_nested_configs
from quantmill.checkpoint.architectures.tied_weights import find_heads_without_embedding
from quantmill.checkpoint.sources.adapters.merging import merge_adapter
from quantmill.checkpoint.sources.config_validation import validate_config
from quantmill.checkpoint.sources.fp8_source import FP8_METHODS, group_fp8_tensors
from quantmill.checkpoint.sources.quantized_source import QUANTIZATION_KEYS, UNNAMED_METHOD, get_quantization_method
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.model_directory import CONFIG_FILE
from quantmill.checkpoint.storage.stored_tensors import StoredTensors
from quantmill.checkpoint.storage.tensor_encodings import COMPRESSED_TENSORS
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.formats.errors import CheckpointError

# Names that identify a format that no config declares. They hold packed codes, so a float tensor does not match.
_CODE_TENSOR_FORMATS = {
    "qweight": "GPTQ or AWQ",
    "weight_packed": COMPRESSED_TENSORS.name,
    "gate_up_proj_blocks": "mxfp4",
    "trellis": "EXL3",
    "q_weight": "EXL2",
    "W_q": "HQQ",
}
# These hold a format's scales or settings, in any dtype.
_STATE_TENSOR_FORMATS = {"SCB": "bitsandbytes", "quant_map": "bitsandbytes", "view_as_float": "HQQ"}
_CODE_DTYPES = (torch.int8, torch.uint8, torch.int32, torch.uint32)
# These always store codes. Others, such as BitNet, can store floats and quantize them at run time.
_PACKED_METHODS = (
    *("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit", "gptq", "awq", "auto-round", "aqlm", "eetq", "hqq"),
    *("quanto", "torchao", "mxfp4", "fp8", "fbgemm_fp8", "exl2", "exl3", COMPRESSED_TENSORS.name, UNNAMED_METHOD),
)
_QUANTIZATION_STATE = re.compile(
    r"\.(?:(?:weight|input|output|[qkv])_(?:global_)?(?:scale\w*|zero_point)|scales|q?zeros|absmax)$|\.weight\.|\._scale$"
)
_INTEGER_BUFFER = re.compile(r"(?:_ids|_index|mask|\.bias|num_batches_tracked)$")


def prepare_for_quantization(source: Source) -> Source:
    """Returns the unquantized tensors to plan: with FP8 weights grouped with their scales, and the adapter merged."""
    validate_config(source.config or {}, source.label)
    source = _remove_stale_quantization_config(source)
    declared = get_quantization_method(source.config, source.tensors)
    if method := _detect_undeclared_format(source.tensors) if declared in FP8_METHODS else declared:
        can_dequantize = declared in ("quantmill", COMPRESSED_TENSORS.name)
        advice = "run `quantmill dequantize` first" if can_dequantize else "start from the original weights"
        if source.adapter:
            advice += ", and give that model as the source, with --adapter"
        elif _has_only_unquantized_tensors(source.tensors):
            advice += f". Its weights are floats: if they need no quantization_config, remove that from {CONFIG_FILE}"
        raise CheckpointError(f"{source.label} is already quantized, with {method}; {advice}")
    return merge_adapter(_rename_tied_heads(group_fp8_tensors(source)))


def _rename_tied_heads(source: Source) -> Source:
    """safetensors' `save_model` keeps only the head of a tied pair, and vLLM reads only the embedding."""
    new_names = find_heads_without_embedding(source.config, source.tensors) if source.config else {}
    if not new_names:
        return source
    notes = (f"{head} is stored as {embedding}, to which it is tied" for head, embedding in new_names.items())
    tensors = {new_names.get(name, name): tensor for name, tensor in source.tensors.items()}
    return replace(source, tensors=tensors, notes=(*source.notes, *notes))


def _remove_stale_quantization_config(source: Source) -> Source:
    """`save_pretrained` keeps the `quantization_config` of a model that was dequantized, as for a QLoRA merge."""
    method = get_quantization_method(source.config, source.tensors)
    if source.config is None or method not in _PACKED_METHODS or not _has_only_unquantized_tensors(source.tensors):
        return source
    config = copy.deepcopy(source.config)
    for nested, key in itertools.product(list(iter_nested_configs(config)), QUANTIZATION_KEYS):
        # Rotations are folded into float weights, and the model is wrong without the run-time half of them.
        if isinstance(declared := nested.pop(key, None), dict) and declared.get("transform_config"):
            return source
    note = f"{CONFIG_FILE} declares quantization with {method}, but no weight is quantized, so that entry is ignored"
    return replace(source, config=config, notes=(*source.notes, note))


def _has_only_unquantized_tensors(tensors: StoredTensors) -> bool:
    def is_quantized(name: str, tensor: TensorReader) -> bool:
        is_float = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
        return bool(_QUANTIZATION_STATE.search(name) or not (is_float or _INTEGER_BUFFER.search(name)))

    return not _detect_undeclared_format(tensors) and not any(itertools.starmap(is_quantized, tensors.items()))


def _detect_undeclared_format(tensors: StoredTensors) -> str | None:
    for name, tensor in tensors.items():
        leaf = name.rpartition(".")[2]
        if leaf in _STATE_TENSOR_FORMATS:
            return _STATE_TENSOR_FORMATS[leaf]
        if leaf in _CODE_TENSOR_FORMATS and not (tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1):
            return _CODE_TENSOR_FORMATS[leaf]
    integer_names = (name for name, tensor in tensors.items() if tensor.dtype in _CODE_DTYPES and len(tensor.shape) > 1)
    return next((f"integer codes in {name!r}" for name in integer_names if name.endswith(".weight")), None)
