"""Builds the `quantization_config` of compressed-tensors, and validates that it can represent a scheme."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from quantmill.backends.dtypes import FLOAT_TYPES, get_dtype_name
from quantmill.checkpoint.architectures.layers import get_experts_module
from quantmill.checkpoint.output_formats.compressed_tensors.module_patterns import build_ignore_list, build_target_list
from quantmill.formats.errors import SchemeError
from quantmill.formats.floats import FLOATS
from quantmill.formats.scheme import Scheme
from quantmill.formats.scheme_text import FULL_AXIS
from quantmill.ops.files.native_format import QuantizedSpec

# The formats that imply one scheme, with the scale dtype that each declares.
FIXED_FORMATS = {
    Scheme.parse("mxfp8"): ("mxfp8-quantized", "torch.uint8"),
    Scheme.parse("mxfp4"): ("mxfp4-pack-quantized", "torch.uint8"),
    Scheme.parse("nvfp4"): ("nvfp4-pack-quantized", "torch.float8_e4m3fn"),
}
_FP8_ACTIVATIONS = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True}


def validate_scheme(scheme: Scheme, model_dtype: torch.dtype) -> Scheme:
    """Returns `scheme` with the format's store type. Raises if loaders would reject it or change its values."""
    is_float, stored_scheme = scheme.value_type.minifloat is not None, _apply_store_type(scheme)
    if stored_scheme in FIXED_FORMATS:
        return stored_scheme
    block = scheme.block or (FULL_AXIS,)
    is_tiled = len(block) == 2 and is_float and FULL_AXIS not in block
    has_float_scales = scheme.scale in FLOATS and not scheme.two_level
    has_supported_layout = (len(block) == 1 or is_tiled) and not scheme.packed_dim
    if scheme.value in ("e5m2", "e2m1") or not has_float_scales or not has_supported_layout:
        raise SchemeError(
            f"compressed-tensors does not support scheme {scheme}. It supports presets, integers in row blocks, "
            "and e4m3 in such blocks or in tiles; for anything else use --format native"
        )
    model_scale = FLOAT_TYPES[model_dtype].name
    if scheme.scale != model_scale and model_dtype != torch.float32:
        raise SchemeError(
            f"loaders would round {scheme.scale} scales to the model's {get_dtype_name(model_dtype)}, changing the "
            f"weights; omit the scale, set scale={model_scale}, or use --format native"
        )
    return stored_scheme


def is_fixed_format(scheme: Scheme) -> bool:
    return _apply_store_type(scheme) in FIXED_FORMATS


def build_quantization_config(quantized: Mapping[str, QuantizedSpec], unquantized: Collection[str]) -> dict[str, Any]:
    """The keys of `quantized` and the elements of `unquantized` are names of linear layers or of fused experts."""
    experts = {module: spec for module, spec in quantized.items() if get_experts_module(module)}
    # The projections of one layer's experts must agree on their activations.
    weight_only_experts = {
        get_experts_module(module) for module, spec in experts.items() if not has_quantized_activations(spec)
    }
    groups: dict[tuple[Scheme, bool], list[str]] = defaultdict(list)
    # transformers reads all experts with the first group that targets an expert, so that group comes first.
    for module, spec in (experts | dict(quantized)).items():
        has_activations = has_quantized_activations(spec) and get_experts_module(module) not in weight_only_experts
        groups[spec.scheme, has_activations].append(module)
    entries = [
        {
            "targets": build_target_list(modules, quantized.keys() - set(modules)),
            "format": _get_format_name(scheme),
            "weights": _build_weight_arguments(scheme),
            "input_activations": _build_activation_arguments(scheme) if has_activations else None,
            "output_activations": None,
        }
        for (scheme, has_activations), modules in groups.items()
    ]
    formats = {str(entry["format"]) for entry in entries}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": entry for index, entry in enumerate(entries)},
        "ignore": build_ignore_list(unquantized, quantized.keys()),
    }


def _apply_store_type(scheme: Scheme) -> Scheme:
    return replace(scheme, store="native" if scheme.value_type.minifloat else "u32")


def _get_format_name(scheme: Scheme) -> str:
    if scheme in FIXED_FORMATS:
        return FIXED_FORMATS[scheme][0]
    return "float-quantized" if scheme.value_type.minifloat else "pack-quantized"


def _build_weight_arguments(scheme: Scheme) -> dict[str, Any]:
    weights: dict[str, Any] = {
        "type": "float" if scheme.value_type.minifloat else "int",
        "num_bits": scheme.value_type.bits,
        "symmetric": True,
        "dynamic": False,
    }
    if scheme in FIXED_FORMATS:
        weights["scale_dtype"] = FIXED_FORMATS[scheme][1]
    if scheme.block is None:
        return weights | {"strategy": "tensor"}
    if scheme.block == (FULL_AXIS,):
        return weights | {"strategy": "channel"}
    if len(scheme.block) == 2:
        return weights | {"strategy": "block", "block_structure": list(scheme.block)}
    return weights | {"strategy": "tensor_group" if scheme.two_level else "group", "group_size": scheme.block[0]}


def has_quantized_activations(spec: QuantizedSpec) -> bool:
    """FP8 kernels require FP8 activations. The forward pass fails if their group size does not divide the row."""
    if spec.scheme.value != "e4m3":
        return False
    return spec.scheme.block == (FULL_AXIS,) or (spec.scheme.block == (128, 128) and spec.shape[-1] % 128 == 0)


def _build_activation_arguments(scheme: Scheme) -> dict[str, Any]:
    is_per_token = scheme.block == (FULL_AXIS,)
    return _FP8_ACTIVATIONS | ({"strategy": "token"} if is_per_token else {"strategy": "group", "group_size": 128})
