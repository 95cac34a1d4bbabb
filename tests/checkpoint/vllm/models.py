"""Random models that are just wide enough for 128×128 tiles on each of two tensor-parallel ranks."""

import re

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.checkpoint.sweep.configs import build_tiny_config

ARCHITECTURE_NAMES = dict(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES) | dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_WIDTH_FACTOR = 4
_MAX_PARAMETER_COUNT = 40_000_000
_WIDTH_KEY = re.compile(
    r"\w*(hidden_size|intermediate_size|head_size|embedding_size|state_size|_dim|_rank|_width)\w*"
    r"|\w*d_(model|head|ff|kv|ssm|inner|state)|n_embd|n_inner|dim|kv_channels|mrope_section"
)
_GEMMA4_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
_GEMMA4_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 64}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
# Values that replace the widened ones, by model type. Most are keys of published configs that vLLM requires.
_OVERRIDES = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    "gemma4": {"vision_config": _GEMMA4_TOWER},
    "granitemoehybrid": {"mamba_n_groups": 2},
    "falcon_h1": {"mamba_n_groups": 2},
    "mamba2": {"n_groups": 2},
    "nemotron_h": {"n_groups": 2},
    "zamba2": {"mamba_ngroups": 2},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 256, "route_norm": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "lfm2": {"block_dim": 256},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid"},
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "falcon": {"ffn_hidden_size": None},
    "gpt_oss": {"num_key_value_heads": 2},
    "llama4_text": {"moe_layers": None},
    "gemma4_text": _GEMMA4_EXPERTS,
}


def save_model(model_type, directory, fused=False, dtype=torch.bfloat16, **changes):
    """With `fused`, saves transformers' in-memory names instead of the published ones."""
    tiny_config = build_tiny_config(model_type)
    values = _widen_value("", tiny_config.to_dict()) | changes
    config = type(tiny_config)(**{key: value for key, value in values.items() if key != "model_type"})
    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto_class = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        parameter_count = auto_class.from_config(config).num_parameters()
    if parameter_count > _MAX_PARAMETER_COUNT:
        raise ValueError(f"{model_type} has {parameter_count} parameters, expected at most {_MAX_PARAMETER_COUNT}")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=dtype)
    model.save_pretrained(directory, save_original_format=not fused)
    return directory


def _widen_value(key, value):
    if isinstance(value, dict):
        widened = {name: _widen_value(str(name), item) for name, item in value.items()}
        return widened | _OVERRIDES.get(value.get("model_type"), {})
    if isinstance(value, list | tuple):
        return type(value)(_widen_value(key, item) for item in value)
    return value * _WIDTH_FACTOR if type(value) is int and 1 < value <= 128 and _WIDTH_KEY.fullmatch(key) else value
