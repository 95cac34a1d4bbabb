"""The merged weights, compared with peft's."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import quantmill as qm
from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.storage.chunking import get_full_region, split_region
from quantmill.checkpoint.storage.tensor_reader import ReadContext

from tests.support.adapters import build_peft_model, prepare_source, read_source_tensors, save_adapter
from tests.support.models import (
    TOKENS,
    compute_logits,
    compute_relative_error,
    copy_model,
    load_strict,
    read_config,
    read_weight_files,
    read_weights,
    save_llama,
    store_as_head,
    write_files,
)

full = pytest.mark.full
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT_SIZES = SIZES | {"vocab_size": 100}
EXPERT_PARAMETERS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def save_model(directory, class_name, save_options=(), **sizes):
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model_class(model_class.config_class(**sizes)).save_pretrained(directory, **dict(save_options))
    return directory


def load_merged_model(location, directory):
    """Loads the tensors and the config that the planner receives, and checks that it accepts them."""
    source = prepare_source(location)
    directory.mkdir()
    save_file(read_source_tensors(source), directory / "model.safetensors", {"format": "pt"})
    (directory / "config.json").write_text(json.dumps(source.config))
    quantize_checkpoint(location, directory / "unused", "int8", format="native", dry_run=True)
    return load_strict(directory, getattr(transformers, source.config["architectures"][0]))


def assert_same_weights(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-6, atol=1e-7)


@pytest.fixture(scope="module")
def untied_llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("untied"), torch.float32, tie_word_embeddings=False, attention_bias=True)


@pytest.fixture(scope="module")
def tied_llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tied"), torch.float32)


@pytest.mark.parametrize(
    "options",
    [
        {
            "target_modules": "all-linear",
            "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\.mlp\..*": 7, "proj": 3},
            "alpha_pattern": {"layers.0.self_attn.q_proj": 5, "down_proj": 0.5},
            "use_rslora": True,
        },
        {"modules_to_save": ["lm_head", "input_layernorm", "mlp"], "bias": "all"},
        {"bias": "lora_only", "init_lora_weights": "gaussian", "layers_to_transform": [1]},
        {"target_modules": ["embed_tokens", "lm_head"], "vocab_size": 108},
        {"vocab_size": 92},
    ],
)
def test_merged_weights_equal_those_of_peft(untied_llama, tmp_path, options):
    expected = save_adapter(untied_llama, tmp_path / "adapter", **options).merge_and_unload()
    assert_same_weights(load_merged_model(tmp_path / "adapter", tmp_path / "merged"), expected)


@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}])
def test_base_that_stores_only_its_tied_head_computes_what_was_trained(tied_llama, tmp_path, options):
    trained = save_adapter(copy_model(tied_llama, tmp_path / "base", store_as_head), tmp_path / "adapter", **options)
    merged = load_merged_model(tmp_path / "adapter", tmp_path / "merged")
    assert compute_relative_error(compute_logits(merged), compute_logits(trained)) < 1e-5


def test_nested_config_that_omits_its_defaults_is_resized_and_untied(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    text_config, vision_config = sizes | {"num_key_value_heads": 1}, sizes | {"image_size": 256}
    base = save_model(
        tmp_path / "base", "Gemma3ForConditionalGeneration", text_config=text_config, vision_config=vision_config
    )
    write_files(base, {"config.json": read_config(base) | {"text_config": text_config}})
    options = {"vocab_size": 100, "modules_to_save": ["embed_tokens", "lm_head"], "target_modules": ["q_proj"]}
    save_adapter(base, tmp_path / "adapter", model_class=transformers.AutoModelForImageTextToText, **options)
    merged_config = load_merged_model(tmp_path / "adapter", tmp_path / "merged").config.text_config
    assert (merged_config.vocab_size, merged_config.tie_word_embeddings) == (100, False)


def test_bfloat16_weights_differ_from_those_of_peft_only_in_rare_roundings(llama, tmp_path):
    expected = save_adapter(llama, tmp_path, target_modules="all-linear").merge_and_unload().state_dict()
    for name, actual in read_source_tensors(prepare_source(tmp_path)).items():
        torch.testing.assert_close(actual, expected[name], rtol=2**-7, atol=1e-7)
        assert (actual != expected[name]).float().mean() < 1e-3


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"vocab_size": 104}, True),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"], "vocab_size": 104}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_tied_model_computes_what_was_trained(tied_llama, tmp_path, options, stays_tied):
    trained = save_adapter(tied_llama, tmp_path / "adapter", **options)
    merged = load_merged_model(tmp_path / "adapter", tmp_path / "merged")
    assert merged.config.tie_word_embeddings is stays_tied
    assert compute_relative_error(compute_logits(merged), compute_logits(trained)) < 1e-5


@pytest.mark.parametrize(
    ("class_name", "sizes", "options"),
    [
        ("GPT2LMHeadModel", TEXT_SIZES, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("GPTNeoXForCausalLM", TEXT_SIZES, {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("MixtralForCausalLM", TEXT_SIZES | {"num_key_value_heads": 1, "num_local_experts": 3}, EXPERT_PARAMETERS),
        pytest.param(
            "MixtralForCausalLM",
            TEXT_SIZES | {"num_key_value_heads": 1, "num_local_experts": 3},
            {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]},
            marks=full,
        ),
        *(
            pytest.param(
                "Qwen3MoeForCausalLM",
                TEXT_SIZES
                | {"num_key_value_heads": 1, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
                | {"save_options": {"save_original_format": is_separate}},
                EXPERT_PARAMETERS | {"rank_pattern": {"experts.down_proj": 2}},
                marks=full,
            )
            for is_separate in (True, False)
        ),
        pytest.param(
            "GptOssForCausalLM",
            TEXT_SIZES | {"intermediate_size": 64, "num_key_value_heads": 1, "num_local_experts": 4},
            EXPERT_PARAMETERS,
            marks=full,
        ),
        (
            "ViTForImageClassification",
            SIZES | {"image_size": 16, "patch_size": 8},
            {"target_modules": r".*(_proj|projection|fc1)", "modules_to_save": ["classifier"]},
        ),
        pytest.param(
            "LlavaForConditionalGeneration",
            {"text_config": TEXT_SIZES, "vision_config": SIZES | {"image_size": 16, "patch_size": 8}},
            {"target_modules": ["q_proj", "linear_1"], "modules_to_save": ["lm_head"]},
            marks=full,
        ),
        # The loader splits this model's fused projections.
        pytest.param("GteModel", TEXT_SIZES, {"target_modules": ["k_proj", "up_proj"]}, marks=full),
        pytest.param(
            "T5ForConditionalGeneration",
            {"d_model": 64, "d_ff": 96, "d_kv": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 100},
            {"task_type": "SEQ_2_SEQ_LM"},
            marks=full,
        ),
    ],
)
def test_architecture_equals_the_merge_of_peft(tmp_path, class_name, sizes, options):
    base, model_class = save_model(tmp_path / "base", class_name, **sizes), getattr(transformers, class_name)
    expected = save_adapter(base, tmp_path / "adapter", model_class=model_class, **options).merge_and_unload()
    assert_same_weights(load_merged_model(tmp_path / "adapter", tmp_path / "merged"), expected)
    # Experts are split and `Conv1D` weights are transposed here, so the merge is read in other regions.
    output_options = {"format": "native"} if class_name == "GptOssForCausalLM" else {"runtime": "quantmill"}
    for name in ("adapter", "merged"):
        quantize_checkpoint(tmp_path / name, tmp_path / f"{name}-int8", "int8", **output_options)
    assert read_weight_files(tmp_path / "adapter-int8") == read_weight_files(tmp_path / "merged-int8")


def test_adapter_of_separate_experts_is_merged_into_fused_ones(tmp_path):
    sizes = TEXT_SIZES | {"num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 1}
    base = save_model(
        tmp_path / "base", "Qwen3MoeForCausalLM", {"save_original_format": False}, **sizes, moe_intermediate_size=16
    )
    lora_a, lora_b, experts = torch.randn(2, 64), torch.randn(16, 2), "model.layers.1.mlp.experts"
    (adapter := tmp_path / "adapter").mkdir()
    factors = {f"{experts}.1.up_proj.lora_A.weight": lora_a, f"{experts}.1.up_proj.lora_B.weight": lora_b}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 1}))
    expected = read_weights(base)
    expected[f"{experts}.gate_up_proj"][1, 16:] += lora_b @ lora_a / 2
    torch.testing.assert_close(read_source_tensors(prepare_source(base, adapter=adapter)), expected)


@pytest.mark.parametrize(
    ("class_name", "task_type", "task"),
    [
        ("LlamaForCausalLM", "SEQ_CLS", "SequenceClassification"),
        pytest.param("BertForMaskedLM", "QUESTION_ANS", "QuestionAnswering", marks=full),
        pytest.param("GPT2LMHeadModel", "TOKEN_CLS", "TokenClassification", marks=full),
        pytest.param("BertForPreTraining", "SEQ_CLS", "SequenceClassification", marks=full),
        pytest.param("ModernBertForMaskedLM", "SEQ_CLS", "SequenceClassification", marks=full),
        pytest.param("RobertaForMaskedLM", "SEQ_CLS", "SequenceClassification", marks=full),
    ],
)
def test_task_head_replaces_the_language_head(tmp_path, class_name, task_type, task):
    base, label_count = (
        save_model(tmp_path / "base", class_name, **TEXT_SIZES, pad_token_id=1),
        2 if task_type == "QUESTION_ANS" else 3,
    )
    options = {"target_modules": "all-linear"} if class_name.startswith("Modern") else {}
    options |= {
        "model_class": getattr(transformers, f"AutoModelFor{task}"),
        "load_options": {"num_labels": label_count},
    }
    expected = save_adapter(base, tmp_path / "adapter", task_type=task_type, **options).merge_and_unload()
    assert_same_weights(load_merged_model(tmp_path / "adapter", tmp_path / "merged"), expected)


@full
def test_pooler_that_the_base_lacks_must_be_in_the_adapter(tmp_path):
    base = save_model(tmp_path / "base", "BertForMaskedLM", **TEXT_SIZES)
    options = {"model_class": transformers.AutoModelForSequenceClassification, "task_type": "SEQ_CLS"}
    expected = save_adapter(base, tmp_path / "saved", modules_to_save=["pooler"], **options).merge_and_unload()
    assert_same_weights(load_merged_model(tmp_path / "saved", tmp_path / "merged"), expected)
    save_adapter(base, tmp_path / "lost", **options)
    with pytest.raises(qm.QuantmillError, match=r"needs 'bert\.pooler\.dense"):
        prepare_source(tmp_path / "lost")


def test_classifier_output_has_the_trained_labels_and_logits(llama, tmp_path):
    model_class, labels = transformers.AutoModelForSequenceClassification, {0: "no", 1: "yes", 2: "unsure"}
    options = {"model_class": model_class, "load_options": {"id2label": labels}, "task_type": "SEQ_CLS"}
    trained = save_adapter(llama, tmp_path / "adapter", **options)
    trained.config.save_pretrained(tmp_path / "adapter")
    quantize_checkpoint(tmp_path / "adapter", tmp_path / "output", "int8")
    model = load_strict(tmp_path / "output", model_class)
    assert model.config.id2label == labels
    assert compute_relative_error(compute_logits(model), compute_logits(trained)) < 0.1


def test_adapter_of_the_model_without_its_head(tied_llama, tmp_path):
    options = {"model_class": transformers.AutoModel, "task_type": "FEATURE_EXTRACTION"}
    expected = save_adapter(tied_llama, tmp_path / "adapter", **options).merge_and_unload()
    assert_same_weights(load_merged_model(tmp_path / "adapter", tmp_path / "merged").model, expected)


def test_peft_state_dict_is_merged_with_its_config(untied_llama, tmp_path):
    model = build_peft_model(untied_llama, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    source = copy_model(untied_llama, tmp_path / "source")
    save_file(copy.deepcopy(model.state_dict()), source / "model.safetensors")
    with pytest.raises(qm.QuantmillError, match=r"state dict of a PEFT model.*no adapter_config\.json"):
        prepare_source(source)
    model.peft_config["default"].save_pretrained(source)
    assert_same_weights(load_merged_model(source, tmp_path / "merged"), model.merge_and_unload())


def test_update_is_added_to_dequantized_fp8_weights(llama, tmp_path):
    name = "model.layers.0.self_attn.q_proj.weight"
    codes, scales = (50 * torch.randn(192, 192)).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2.0], [4.0, 8.0]]) / 4096
    fp8_tensors = {name: codes, f"{name}_scale_inv": scales}
    base = copy_model(
        llama,
        tmp_path / "fp8",
        lambda tensors: tensors.update(fp8_tensors),
        quantization_config={"quant_method": "fp8"},
    )
    save_adapter(llama, tmp_path / "adapter")
    factors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    lora_a, lora_b = (factors[f"base_model.model.{name}".replace("weight", f"lora_{key}.weight")] for key in "AB")
    weight = (codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192, :192]).bfloat16()
    actual = read_source_tensors(prepare_source(base, adapter=tmp_path / "adapter"))[name]
    torch.testing.assert_close(actual, (weight + 3 * lora_b @ lora_a).bfloat16(), rtol=2**-7, atol=1e-7)
    quantize_checkpoint(base, tmp_path / "output", "int8", adapter=tmp_path / "adapter")
    assert read_config(tmp_path / "output")["quantization_config"]["quant_method"] == "compressed-tensors"
    assert load_strict(tmp_path / "output")(TOKENS).logits.isfinite().all()


def test_merged_bytes_do_not_depend_on_chunks_or_threads(untied_llama, tmp_path):
    save_adapter(untied_llama, tmp_path, target_modules=["embed_tokens", "down_proj"], r=129)
    source, thread_count = prepare_source(tmp_path), torch.get_num_threads()
    expected = read_source_tensors(source)
    torch.set_num_threads(thread_count + 1)
    try:
        with ReadContext(torch.device("cpu"), None) as context:
            for name in ("model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight"):
                reader = source.tensors[name]
                for size in ((1, 999), (999, 3), (37, 53)):
                    for region in split_region(get_full_region(reader.shape), size):
                        actual_bits = context.read_values(reader, region).view(torch.int32)
                        assert actual_bits.equal(expected[name][region.get_slices()].view(torch.int32))
    finally:
        torch.set_num_threads(thread_count)
