"""Shrinks a model type's default config by rules on the names of its keys."""

import re
from copy import deepcopy

import transformers

from tests.checkpoint.sweep.config_overrides import CONSTRUCTOR_ARGUMENTS, OVERRIDES

WIDTH = 64
HEAD_COUNT = 2
HEAD_DIM = WIDTH // HEAD_COUNT
VOCAB_SIZE = 256
# Special tokens have ids from here on, unless their default is lower. Inputs contain none of them.
MIN_SPECIAL_TOKEN_ID = 200

_LAYER_COUNT_KEY = re.compile(
    r"(num|n)_(hidden_|decoder_|encoder_|global_)?layers?|(\w+_)?(en|de)coder_(num_)?layers|depth|layers|num_blocks"
    r"|conf_num_hidden_layers|n_(input|output|recurrent)_layers|num_layers_per_stack"
)
# The first pattern that matches an integer's whole key gives its upper bound.
_UPPER_BOUNDS = {
    _LAYER_COUNT_KEY.pattern: 2,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|num_embeddings|codebook_size": VOCAB_SIZE,
    # Every expert is active, so each affects the output, and rounding cannot change which are selected.
    r"(moe_)?num_(local_)?experts|n_routed_experts|num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 4,
    r"n_group|topk_group|num_expert_group|n_groups|mamba_n_?groups|first_k_dense_replace|num_dense_layers": 1,
    r"zero_expert_num|o_groups|heads_per_ngram|split_ngram_parts|num_query_groups": 2,
    r"mamba_n_heads|mamba_num_heads": 2 * HEAD_COUNT,
    r"\w*(key_value|kv|kv_n)_heads|\w*(attention|num|n|key|value)_heads?|resampler_heads": HEAD_COUNT,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim|\w*(d_state|state_size)|time_step_rank|mamba_dt_rank": 16,
    r"\w*head_?(dim|size)|\w*(d|dim)_head|d_kv|kv_channels|query_pre_attn_scalar": HEAD_DIM,
    r"\w+_rank|hc_lowrank|hidden_size_per_layer_input|base_channels|latent_channels|conv_dim|downsample_channels": 32,
    r"(moe|expert|share|shared)_\w*(intermediate_size|hidden_size|expert_dim)": WIDTH,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|dim_ff|d_inner|n_inner|mlp_dim|mamba_d_ssm"
    r"|feed_forward_size": 2 * WIDTH,
    r"\w*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|output_dim|out_dim|in_dim|input_size)"
    r"|d_model|n_embd|emb_dim|dim|lru_width|projection_dim|word_embed_proj_dim|hidden_size_global|output_channels"
    r"|projector_input_dim|pooler_output_size|codebook_dim|\w+_(conv|out|in|mid)_channels?": WIDTH,
    r"\w*max_\w*position\w*|n_positions|n_ctx|max_seq_len|context_length|position_embedding_size": 128,
    r"(mamba_)?chunk_size": 8,
}
_UPPER_BOUND_PATTERNS = {re.compile(pattern): bound for pattern, bound in _UPPER_BOUNDS.items()}
_MULTIMODAL_ROPE_TYPES = re.compile(r"vl|omni|ocr|glm4v|qwen3_5|qwen4|cosmos")
_LAYER_INDEX_KEYS = re.compile(
    r"\w+_(indexes|idxs|indices|layer_ids)|(cross_attention|mlp_only|moe|index|spatial_target)_layers"
)


def build_tiny_config(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    # Some config classes modify their arguments.
    return _shrink_config(config_class(**deepcopy(CONSTRUCTOR_ARGUMENTS.get(model_type, {}))), {})


def _shrink_config(config, parent_overrides):
    overrides = deepcopy(OVERRIDES.get(config.model_type, {}) | parent_overrides)
    defaults = config.to_dict()
    values = {key: _shrink_value(key, value) for key, value in defaults.items()}
    values |= _select_layers(defaults)
    for key in ("num_key_value_heads", "swa_num_key_value_heads"):
        head_count = defaults.get(key.replace("key_value", "attention"))
        if isinstance(head_count, int) and isinstance(defaults.get(key), int) and defaults[key] < head_count:
            values[key] = 1
    if "qk_rope_head_dim" in defaults:
        values["num_key_value_heads"] = HEAD_COUNT
        if defaults.get("head_dim") == defaults["qk_rope_head_dim"]:
            values["head_dim"] = values["qk_rope_head_dim"]
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(values.get(key), dict):
            _fit_rope_sections(values[key], values)
    if "stage_names" in defaults:
        values |= dict.fromkeys(("stage_names", "out_features", "out_indices"), ...)
    values |= overrides
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            values[key] = _shrink_config(value, overrides.get(key, {})).to_dict()
    # `...` removes a key, so that the config class derives its value.
    return type(config)(**{key: value for key, value in values.items() if value is not ... and key != "model_type"})


def _shrink_value(key, value):
    if isinstance(value, dict):
        return {name: _shrink_value(str(name), item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        if _LAYER_INDEX_KEYS.fullmatch(key) and value:
            return type(value)([1])
        return type(value)(_shrink_value(key, item) for item in value)
    if type(value) is not int:
        return value
    if re.search(r"(token_ids?|token_index|_id|_idx|suppress_tokens)$", key) and value >= MIN_SPECIAL_TOKEN_ID:
        return MIN_SPECIAL_TOKEN_ID + value % (VOCAB_SIZE - MIN_SPECIAL_TOKEN_ID)
    bounds = (bound for pattern, bound in _UPPER_BOUND_PATTERNS.items() if pattern.fullmatch(key))
    return min(value, next(bounds, value))


def _select_layers(defaults):
    """Returns the layer count and the per-layer lists of a model that has one layer of each kind, and at least two."""
    count_key = next((key for key in ("num_hidden_layers", "num_layers", "n_layer", "depth") if key in defaults), None)
    layer_count = defaults.get(count_key) or len(defaults.get("layers_block_type") or ())
    if not isinstance(layer_count, int) or layer_count <= 2:
        return {}
    lists = {
        key: value
        for key, value in defaults.items()
        if isinstance(value, list | tuple) and len(value) == layer_count and not _LAYER_INDEX_KEYS.fullmatch(key)
    }
    first_indices = {}
    for index in range(layer_count):
        kind = tuple(value[index] for value in lists.values() if isinstance(value[index], str))
        first_indices.setdefault(kind, index)
    indices = list(first_indices.values()) if len(first_indices) > 1 else [0, 1]
    values = {key: _shrink_value(key, [value[index] for index in indices]) for key, value in lists.items()}
    if per_layer_config := defaults.get("per_layer_config"):
        values["per_layer_config"] = {
            indices.index(int(index)): _shrink_value("", layer_config)
            for index, layer_config in per_layer_config.items()
            if int(index) in indices
        }
    return values | ({count_key: len(indices)} if count_key else {})


def _fit_rope_sections(rope_parameters, values):
    """Multimodal RoPE splits a head's frequencies into three sections, whose default sizes are for a full-size head."""
    is_multimodal = "mrope_section" in rope_parameters or _MULTIMODAL_ROPE_TYPES.search(values["model_type"])
    if is_multimodal and "rope_theta" in rope_parameters and "vocab_size" in values:
        rotary_dim = values.get("qk_rope_head_dim", HEAD_DIM * rope_parameters.get("partial_rotary_factor", 1))
        frequency_count = int(rotary_dim) // 2
        size = frequency_count // 4
        rope_parameters["mrope_section"] = [frequency_count - 2 * size, size, size]
