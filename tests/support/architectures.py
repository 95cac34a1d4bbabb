"""A tiny random model of each architecture that the rules are tested on."""

from dataclasses import dataclass, field

import torch
import transformers

from tests.support.models import TOKENS

DECODER = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "vocab_size": 100,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED_QUERY = DECODER | {"num_key_value_heads": 2, "head_dim": 32}
EXPERTS = GROUPED_QUERY | {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
SPEECH = {
    f"{stack}_{key}": size
    for stack in ("encoder", "decoder")
    for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 192))
}


@dataclass(frozen=True)
class Architecture:
    config: dict
    auto_class_name: str = "AutoModelForCausalLM"
    # Returns the keyword arguments of `forward` for a model.
    build_inputs: object = field(default=lambda model: {"input_ids": TOKENS})


def _generate_noise(model, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)


def build_image_inputs(model):
    return {
        "input_ids": torch.cat([torch.full((1, 4), 99), TOKENS], 1),
        "pixel_values": _generate_noise(model, 1, 3, 16, 16),
    }


def build_speech_inputs(model):
    features = _generate_noise(model, 1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": features, "decoder_input_ids": TOKENS}


ARCHITECTURES = {
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3"), Architecture(GROUPED_QUERY)
    ),
    **dict.fromkeys(("phi", "gpt_neox"), Architecture(DECODER)),
    "opt": Architecture(DECODER | {"ffn_dim": 192, "word_embed_proj_dim": 64}),
    "falcon": Architecture(DECODER),
    "mixtral": Architecture(GROUPED_QUERY | {"num_local_experts": 4}),
    "phimoe": Architecture(GROUPED_QUERY | {"num_local_experts": 4}),
    "qwen2_moe": Architecture(EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 128}),
    "qwen3_moe": Architecture(EXPERTS | {"num_experts": 4}),
    "llama4_text": Architecture(GROUPED_QUERY | {"num_local_experts": 4, "intermediate_size_mlp": 256}),
    "deepseek_v3": Architecture(
        DECODER
        | LATENT
        | {"moe_intermediate_size": 64, "num_experts_per_tok": 2, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
        | {"num_key_value_heads": 4, "first_k_dense_replace": 1}
    ),
    "llava": Architecture(
        {
            "text_config": GROUPED_QUERY | {"model_type": "llama"},
            "vision_config": TOWER | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8},
            "image_token_index": 99,
        },
        "AutoModelForImageTextToText",
        build_image_inputs,
    ),
    "bert": Architecture(DECODER, "AutoModelForMaskedLM"),
    "t5": Architecture(
        {"d_model": 128, "d_kv": 32, "d_ff": 192, "num_layers": 2, "num_heads": 4, "vocab_size": 100},
        "AutoModelForSeq2SeqLM",
        lambda model: {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
    ),
    "whisper": Architecture(
        SPEECH
        | {"d_model": 128, "vocab_size": 100, "max_source_positions": 16, "decoder_start_token_id": 1}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None},
        "AutoModelForSpeechSeq2Seq",
        build_speech_inputs,
    ),
    "gpt2": Architecture(
        {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 100, "bos_token_id": 1, "eos_token_id": 2}
    ),
}
# Architectures that have no model family record.
UNLISTED = {
    "electra": Architecture(DECODER, "AutoModelForMaskedLM"),
    "gpt_bigcode": ARCHITECTURES["gpt2"],
    "nomic_bert": Architecture(DECODER, "AutoModelForMaskedLM"),
}
_ALL_ARCHITECTURES = ARCHITECTURES | UNLISTED
WITH_EXPERTS = ["mixtral", "phimoe", "qwen2_moe", "qwen3_moe", "deepseek_v3"]


def get_auto_class(model_type):
    return getattr(transformers, _ALL_ARCHITECTURES[model_type].auto_class_name)


def save_tiny_model(model_type, directory, dtype=torch.bfloat16, fused=False, **changes):
    """With `fused`, saves transformers' in-memory names and 3-D experts instead of the published layout."""
    config = transformers.AutoConfig.for_model(model_type, **_ALL_ARCHITECTURES[model_type].config | changes)
    torch.manual_seed(0)
    get_auto_class(model_type).from_config(config).to(dtype).save_pretrained(directory, save_original_format=not fused)
    return directory


@torch.no_grad()
def compute_model_logits(model):
    return model(**_ALL_ARCHITECTURES[model.config.model_type].build_inputs(model)).logits.float()
