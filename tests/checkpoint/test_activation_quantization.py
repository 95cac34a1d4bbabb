"""`evaluate` quantizes the activations that a model's config declares."""

import pytest
import torch
import transformers

import quantmill as qm
from quantmill.checkpoint import evaluate, quantize_checkpoint
from quantmill.checkpoint.evaluation import DEFAULT_TEXT, compare_models

from tests.support.architectures import save_tiny_model
from tests.support.models import copy_model, copy_tokenizer, read_config, save_ascii_tokenizer, save_llama

TOKEN_COUNT = 100
OPTIONS = {"dtype": torch.float32, "vocab_size": 49152, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """`fp8-block` quantizes activations only for `down_proj`, whose `in_features` is a multiple of 128."""
    directory = tmp_path_factory.mktemp("original")
    return copy_tokenizer(save_llama(directory, hidden_size=48, intermediate_size=128, **OPTIONS))


def assert_loss_equals_transformers(original, quantized, layer_count, model_class=transformers.AutoModelForCausalLM):
    tokens = transformers.AutoTokenizer.from_pretrained(original)(DEFAULT_TEXT.read_text()).input_ids[:TOKEN_COUNT]
    models = [model_class.from_pretrained(directory) for directory in (original, quantized)]
    expected = compare_models(*models, torch.tensor(tokens))["kl_divergence"]["mean"]
    report = evaluate(original, quantized, max_tokens=TOKEN_COUNT, device="cpu")
    assert report["kl_divergence"]["mean"] == pytest.approx(expected, rel=0.03)
    assert report["layers_with_quantized_activations"] == layer_count


@pytest.mark.parametrize(
    ("scheme", "options", "layer_count"),
    [("fp8", {}, 14), ("fp8-block", {}, 2), ("int8", {"overrides": {"*.mlp": "fp8"}, "keep": ["*.0.mlp"]}, 3)],
)
def test_dynamic_activations(original, tmp_path, scheme, options, layer_count):
    quantize_checkpoint(original, tmp_path / "q", scheme, **options)
    assert_loss_equals_transformers(original, tmp_path / "q", layer_count)


def test_static_activation_scales(original, tmp_path):
    def add_scales(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name.replace("weight", "input")] = torch.tensor([0.004 if "mlp" in name else 0.02])

    quantize_checkpoint(original, tmp_path / "q", "fp8")
    config = read_config(tmp_path / "q")["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"] |= {"dynamic": False, "strategy": "tensor"}
    static = copy_model(tmp_path / "q", tmp_path / "static", add_scales, quantization_config=config)
    assert_loss_equals_transformers(original, static, 14)
    with pytest.raises(qm.QuantmillError, match=r"lacks model\.layers\.0\.self_attn\.q_proj\.input_scale"):
        evaluate(original, copy_model(tmp_path / "q", tmp_path / "incomplete", quantization_config=config))
    config["kv_cache_scheme"] = {"type": "float", "num_bits": 8}
    with pytest.raises(qm.QuantmillError, match="kv_cache_scheme"):
        evaluate(original, copy_model(static, tmp_path / "kv-cache", quantization_config=config))


def test_expert_activations_are_quantized_only_in_compressed_tensors(tmp_path):
    original = copy_tokenizer(save_tiny_model("mixtral", tmp_path / "in", hidden_size=32, **OPTIONS))
    reports = {}
    for format in ("compressed-tensors", "native"):
        plan = quantize_checkpoint(original, tmp_path / format, "fp8", format=format, keep=["*.self_attn"])
        reports[format] = evaluate(original, tmp_path / format, max_tokens=TOKEN_COUNT, device="cpu")
    expert_layer_count = sum(tensor["quantized"] for tensor in plan["tensors"].values())
    assert [report["layers_with_quantized_activations"] for report in reports.values()] == [expert_layer_count, 0]
    assert reports["compressed-tensors"]["kl_divergence"]["mean"] > reports["native"]["kl_divergence"]["mean"]


@pytest.mark.full
def test_multimodal_model_matches_transformers(tmp_path):
    original = save_ascii_tokenizer(save_tiny_model("llava", tmp_path / "in", dtype=torch.float32))
    quantize_checkpoint(original, tmp_path / "q", "fp8")
    assert_loss_equals_transformers(original, tmp_path / "q", 14, transformers.AutoModelForImageTextToText)


@pytest.mark.full
def test_activations_of_stacked_experts_are_rejected(tmp_path):
    original = save_ascii_tokenizer(save_tiny_model("llama4_text", tmp_path / "in"))
    quantize_checkpoint(original, tmp_path / "q", "fp8")
    with pytest.raises(qm.QuantmillError, match=r"quantizes the activations of .*experts\.0\.down_proj"):
        evaluate(original, tmp_path / "q")
