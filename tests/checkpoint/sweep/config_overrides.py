"""Exceptions to the rules that shrink a config. Most supply a value that the default config lacks."""

_BERT = {"model_type": "bert"}
_HEAD_DIM = {"head_dim": 32}
_NO_SHARED_KV = {"num_kv_shared_layers": 0}
_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 250, "<|extra_200|>": 251, "IMGIMGAZ": 252}}
_COMPASS_ROPE = {"full_attention": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 4, 4]}}

# Arguments for the config classes that cannot be constructed from their defaults.
CONSTRUCTOR_ARGUMENTS = {
    "encoder-decoder": {"encoder": _BERT, "decoder": _BERT | {"is_decoder": True, "add_cross_attention": True}},
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit"},
        "decoder": _BERT | {"is_decoder": True, "add_cross_attention": True},
    },
}

# Values that replace the rules' results, by model type. A dict under a nested config's key applies to that config.
OVERRIDES = {
    "apertus1p5": {
        "image_token_offset": 256,
        "audio_token_offset": 512,
        "text_config": {"vocab_size": 768},
        "audio_config": {"num_filters": 4},
    },
    "blip-2": {"image_token_index": 250},
    "chameleon": _IMAGE_TOKENS,
    "cohere_compass_text": {"rope_parameters": _COMPASS_ROPE},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": {
        "text_config": _DENSE_THEN_SPARSE | {"num_experts_per_tok": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 4},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 64},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": ...},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 4},
    "emu3": _IMAGE_TOKENS,
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 6, 4]}
    },
    "esm": {"vocab_size": 256, "pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_head": 32},
    "gemma3n_text": _NO_SHARED_KV,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": _HEAD_DIM,
    "hunyuan_v1_moe": _HEAD_DIM | {"num_experts": 4, "moe_topk": 4},
    "hunyuan_vl": {"text_config": _HEAD_DIM},
    "instructblip": {"image_token_index": 250},
    "instructblipvideo": {"video_token_index": 250},
    "kolibri1_1": {"kv_source_layers": [0, 1]},
    "kosmos-2": {"latent_query_num": 4},
    "led": {"attention_window": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "ministral": _HEAD_DIM,
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 64, "indexer_compress_ratio": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [32, 32], "axial_pos_shape": [8, 16]}
    | {"attn_layers": ["local", "lsh"]},
    "siglip_text_model": {"projection_size": 64},
    "step3p7": {"text_config": {"sliding_window": 64}},
    "swin": {"embed_dim": 32, "depths": [2, 2], "num_heads": [2, 2], "image_size": 56},
    "vibevoice_asr": {
        f"{name}_tokenizer_encoder_config": {"num_filters": 2, "depths": [1] * 7} for name in ("acoustic", "semantic")
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 128, "attention_head_dim": 64},
    "zamba2": {"n_mamba_heads": 4, "attention_hidden_size": 128, "attention_head_dim": 64},
}
