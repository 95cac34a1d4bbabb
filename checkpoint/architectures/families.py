"""One record for each model family, with the facts that its files and its model in transformers do not reveal.

An architecture without a record gets the defaults of `ModelFamily`. To add a family, add one entry to `_RECORDS`.
"""

from dataclasses import dataclass, replace

from quantmill.checkpoint.architectures.model_config import Config, get_model_types


@dataclass(frozen=True)
class ExpertNaming:
    """The names under which loaders expect the separate experts of a quantized model."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    # Substring replacements from the names of a model with fused experts to those of one with separate experts.
    renames: tuple[tuple[str, str], ...] = ()
    # transformers loads each projection as its own linear layer, quantized or not, instead of fusing them.
    stays_separate: bool = False
    loads_in_transformers: bool = True
    # The published checkpoints fuse the experts as [experts, in_features, out_features].
    input_axis_first: bool = False

    @property
    def requires_fused_unquantized(self) -> bool:
        """Whether transformers loads an unquantized model only with fused experts."""
        return self.stays_separate or not self.loads_in_transformers

    @property
    def supports_packed_experts(self) -> bool:
        """Whether the stored experts can replace the fused parameters of transformers' model one by one."""
        return not self.input_axis_first

    def apply_renames(self, name: str) -> str:
        for old, new in self.renames:
            name = name.replace(old, new)
        return name


@dataclass(frozen=True)
class DecoderLayout:
    """How a family differs from Llama. A job checks its source against this, and does not import transformers."""

    class_name: str
    # None if it is the hidden size divided by the number of heads.
    default_head_size: int | None = None
    has_attention_biases: bool = False
    has_query_key_norms: bool = False
    has_mlp_norms: bool = False
    has_fused_projections: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    decoder_layout: DecoderLayout | None = None
    # None keeps fused experts unquantized in compressed-tensors: a loader initializes unknown names randomly.
    expert_naming: ExpertNaming | None = None
    # transformers computes `x @ weights[expert]` with experts of shape [experts, in_features, out_features].
    multiplies_experts_individually: bool = False
    # A subclass of `nn.Linear` that computes the same function, so that `QuantizedLinear` can replace it.
    linear_class_name: str | None = None
    # The `encoder` submodel is a vision or audio tower.
    encoder_is_tower: bool = False
    # The config omits `tie_word_embeddings` when it is true.
    is_tied_by_default: bool = False
    # tests/checkpoint/test_architectures.py compares the logits that transformers computes from an output.
    is_tested: bool = False
    # transformers finds the quantized layers by the config's `targets`, without `"dequantize": true`.
    is_matched_by_name: bool = False
    # Linear layers are `Conv1D` modules, whose weight is [in_features, out_features].
    uses_conv1d: bool = False
    # transformers splits, concatenates or transposes weights while loading, which fails for quantized ones.
    # It applies only where transformers is not installed. Otherwise the real model decides.
    rearranges_weights: bool = False


_SPARSE_BLOCK = (".mlp.", ".block_sparse_moe.")
_MIXTRAL_EXPERTS = ExpertNaming("w1", "w3", "w2", (_SPARSE_BLOCK,))
_PHIMOE_EXPERTS = ExpertNaming("w1", "w3", "w2", (_SPARSE_BLOCK, (".router.weight", ".gate.weight")))
_LLAMA4_EXPERTS = ExpertNaming(stays_separate=True, input_axis_first=True)
# vLLM reads Granite 4's router and unquantized experts only under their published names.
_GRANITE_EXPERTS = ExpertNaming(
    renames=(
        ("_moe.experts.gate_up_proj", "_moe.input_linear.weight"),
        ("_moe.experts.down_proj", "_moe.output_linear.weight"),
        ("_moe.router.weight", "_moe.router.layer.weight"),
    ),
    loads_in_transformers=False,
)
_TESTED = ModelFamily(is_tested=True, is_matched_by_name=True)
_TESTED_TIED = replace(_TESTED, is_tied_by_default=True)

# Each key is a space-separated list of config.json's `model_type` values. A model type is in one entry only.
_RECORDS = {
    "llama": replace(_TESTED, decoder_layout=DecoderLayout("LlamaForCausalLM")),
    "mistral": replace(_TESTED, decoder_layout=DecoderLayout("MistralForCausalLM")),
    "qwen2": replace(_TESTED, decoder_layout=DecoderLayout("Qwen2ForCausalLM", has_attention_biases=True)),
    "qwen3": replace(_TESTED, decoder_layout=DecoderLayout("Qwen3ForCausalLM", 128, has_query_key_norms=True)),
    "phi3": replace(_TESTED, decoder_layout=DecoderLayout("Phi3ForCausalLM", has_fused_projections=True)),
    "gemma": replace(_TESTED_TIED, decoder_layout=DecoderLayout("GemmaForCausalLM", 256)),
    "gemma2": replace(_TESTED_TIED, decoder_layout=DecoderLayout("Gemma2ForCausalLM", 256, has_mlp_norms=True)),
    "gemma3_text": replace(
        _TESTED_TIED,
        decoder_layout=DecoderLayout("Gemma3ForCausalLM", 256, has_query_key_norms=True, has_mlp_norms=True),
    ),
    "phi gpt_neox llava": _TESTED,
    "opt bert whisper": _TESTED_TIED,
    # These two cannot be matched by name, because their weight initializers fail on a packed layer.
    "falcon": ModelFamily(linear_class_name="FalconLinear", is_tied_by_default=True, is_tested=True),
    "t5": ModelFamily(is_tied_by_default=True, is_tested=True),
    "bart bloom": ModelFamily(is_tied_by_default=True),
    "gpt2": ModelFamily(uses_conv1d=True, is_tied_by_default=True, is_tested=True),
    "openai-gpt imagegpt decision_transformer gpt-sw3 clvp": ModelFamily(uses_conv1d=True),
    "vision-encoder-decoder speech-encoder-decoder": ModelFamily(encoder_is_tower=True),
    "qwen2_moe qwen3_moe deepseek_v3": ModelFamily(
        expert_naming=ExpertNaming(), is_tested=True, is_matched_by_name=True
    ),
    (
        "afmoe cohere2_moe deepseek_v2 deepseek_v32 dots1 ernie4_5_moe exaone_moe flex_olmo glm4_moe glm4_moe_lite "
        "glm4v_moe glm_moe_dsa hunyuan_v1_moe jamba longcat_flash olmoe qwen3_5_moe_text qwen3_next qwen3_omni_moe "
        "solar_open"
    ): ModelFamily(expert_naming=ExpertNaming()),
    "mixtral": ModelFamily(expert_naming=_MIXTRAL_EXPERTS, is_tested=True, is_matched_by_name=True),
    "minimax minimax_m2": ModelFamily(expert_naming=_MIXTRAL_EXPERTS),
    "phimoe": ModelFamily(expert_naming=_PHIMOE_EXPERTS, is_tested=True, is_matched_by_name=True),
    "lfm2_moe": ModelFamily(expert_naming=ExpertNaming("w1", "w3", "w2")),
    "llama4": ModelFamily(expert_naming=_LLAMA4_EXPERTS),
    "llama4_text": ModelFamily(expert_naming=_LLAMA4_EXPERTS, is_tested=True, is_matched_by_name=True),
    "qwen3_vl_moe": ModelFamily(expert_naming=ExpertNaming(loads_in_transformers=False, input_axis_first=True)),
    # It has no `expert_naming`, because vLLM reads no standard form of its quantized experts. See docs/vllm.md.
    "gpt_oss": ModelFamily(multiplies_experts_individually=True),
    "gemma4_text granitemoe_swa": ModelFamily(expert_naming=ExpertNaming(loads_in_transformers=False)),
    "granitemoe granitemoehybrid granitemoeshared": ModelFamily(expert_naming=_GRANITE_EXPERTS),
    (
        "bailing_hybrid dinov2 dinov2_with_registers glm5_next gte hrm_text kimi_linear minimax_m3_vl olmo_hybrid "
        "ovis2_5 param2moe qianfan_ocr sarvam_moe step3p7 unlimited_ocr"
    ): ModelFamily(rearranges_weights=True),
}
MODEL_FAMILIES = {model_type: family for key, family in _RECORDS.items() for model_type in key.split()}


def get_model_family(config: Config | None) -> ModelFamily:
    """Returns the record of `config`'s model type, combined with those of its nested language model configs."""
    families = [MODEL_FAMILIES.get(model_type, ModelFamily()) for model_type in get_model_types(config)]
    if not families:
        return ModelFamily()
    return replace(
        families[0],
        expert_naming=next((family.expert_naming for family in families if family.expert_naming), None),
        uses_conv1d=any(family.uses_conv1d for family in families),
        encoder_is_tower=any(family.encoder_is_tower for family in families),
        is_matched_by_name=all(family.is_matched_by_name for family in families),
        rearranges_weights=any(family.rearranges_weights for family in families),
    )


def get_expert_naming(config: Config | None) -> ExpertNaming | None:
    return get_model_family(config).expert_naming
