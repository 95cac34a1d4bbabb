"""Groups the weights of an FP8 checkpoint with their scales."""

import itertools
from dataclasses import replace

import torch

from quantmill.checkpoint.architectures.model_config import Config, iter_nested_configs
from quantmill.checkpoint.architectures.model_dtype import infer_model_dtype
from quantmill.checkpoint.sources.quantized_source import ACTIVATION_SCALES, SCALE_NAMES, get_quantization_method
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor, StoredTensor
from quantmill.checkpoint.storage.tensor_encodings import NATIVE
from quantmill.formats.errors import CheckpointError, QuantmillError
from quantmill.formats.scheme import Scheme
from quantmill.formats.scheme_text import FULL_AXIS
from quantmill.ops.files.native_format import QuantizedSpec

FP8_METHODS = (None, "fp8", "fbgemm_fp8")
_VALUE_TYPES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
# Both are multipliers, despite the name `_scale_inv`.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_ACTIVATION_SUFFIXES = (*ACTIVATION_SCALES, ".activation_scale", ".input_scale_ub")
_DEFAULT_TILE = (128, 128)


def group_fp8_tensors(source: Source) -> Source:
    """Raises for an FP8 weight without matching scales, because its values cannot be reconstructed."""
    remaining = {name: tensor for name, tensor in source.tensors.items() if isinstance(tensor, StoredTensor)}
    fp8_names = [
        name for name, tensor in remaining.items() if tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1
    ]
    if not fp8_names or get_quantization_method(source.config, source.tensors) not in FP8_METHODS:
        return source
    tile, dtype = _get_declared_tile(source.config), infer_model_dtype(source.config, source.tensors)
    quantized = {}
    for name, suffix in itertools.product(fp8_names, _SCALE_SUFFIXES):
        codes, scales = remaining.get(name), remaining.get(name + suffix)
        if codes and scales and (weight := _group_buffers(codes, scales, tile, dtype)):
            quantized[name] = weight
            del remaining[name], remaining[name + suffix]
    if unscaled_names := [name for name in fp8_names if name in remaining]:
        raise CheckpointError(
            f"{source.label} has FP8 weights without a weight_scale_inv or weight_scale of matching shape, so their "
            f"values are unknown; start from a complete checkpoint: {', '.join(unscaled_names)}"
        )
    unquantized = {name: tensor for name, tensor in remaining.items() if not name.endswith(_ACTIVATION_SUFFIXES)}
    return replace(source, tensors={**unquantized, **quantized})


def _get_declared_tile(config: Config | None) -> tuple[int, ...]:
    for nested in iter_nested_configs(config):
        declared = nested.get("quantization_config")
        if isinstance(declared, dict) and isinstance(declared.get("weight_block_size"), list):
            return tuple(declared["weight_block_size"])
    return _DEFAULT_TILE


def _group_buffers(
    codes: StoredTensor, scales: StoredTensor, tile: tuple[int, ...], dtype: torch.dtype
) -> StoredQuantizedTensor | None:
    """Infers the block from the shape of `scales`: a tile, the tensor, a row, or one expert's matrix."""
    for block in (tile, None, (FULL_AXIS,), (FULL_AXIS, FULL_AXIS)):
        try:
            scheme = Scheme(_VALUE_TYPES[codes.dtype], block=block, scale=SCALE_NAMES[scales.dtype], store="native")
            spec = QuantizedSpec(scheme, codes.shape, dtype)
            expected = spec.get_buffer_specs()["scales"]
        except (KeyError, QuantmillError):
            continue
        is_reshaped = scales.strides is None and _squeeze_shape(scales.shape) == _squeeze_shape(expected.shape)
        if scales.shape == expected.shape or is_reshaped:
            buffers = {
                "data": replace(codes, dtype=torch.uint8),
                "scales": replace(scales, dtype=expected.dtype, shape=expected.shape),
            }
            return StoredQuantizedTensor(spec, buffers, NATIVE)
    return None


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
