"""Detects the format of an already quantized source, and lists names that such formats share."""

import torch

from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.checkpoint.architectures.model_config import Config, iter_nested_configs
from quantmill.checkpoint.storage.stored_tensors import StoredTensors, has_quantized_tensors

SCALE_NAMES = {torch.uint8: "ue8m0", torch.float8_e8m0fnu: "ue8m0", torch.float8_e4m3fn: "ue4m3"} | {
    dtype: float_type.name for dtype, float_type in FLOAT_TYPES.items()
}
# Quantization parameters of activations and the KV cache, which a dequantized model does not use.
ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".input_zero_point", ".q_scale", ".k_scale", ".v_scale")
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
UNNAMED_METHOD = "an unnamed format"


def get_quantization_method(config: Config | None, tensors: StoredTensors) -> str | None:
    """Returns the `quant_method` of an already quantized source, or None."""
    if has_quantized_tensors(tensors):
        return "quantmill"
    declared = next(
        (nested[key] for nested in iter_nested_configs(config) for key in QUANTIZATION_KEYS if nested.get(key)), None
    )
    if not declared:
        return None
    return str(declared.get("quant_method", UNNAMED_METHOD)) if isinstance(declared, dict) else str(declared)
