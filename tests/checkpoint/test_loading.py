"""transformers loads quantmill's outputs and computes the expected logits."""

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, quantize_checkpoint
from quantmill.checkpoint.sources.source import open_source
from quantmill.formats.presets import PRESETS

from tests.support.helpers import DTYPES, assert_same_bits
from tests.support.models import (
    SMOLLM_ID,
    TOKENS,
    compute_logits,
    compute_relative_error,
    load_strict,
    read_config,
    read_weights,
    save_llama,
)


def build_expected_model(source, report, dtype):
    """Quantizes and dequantizes each layer in memory, which shares no file handling code with the job."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).eval()
    original = read_weights(open_source(source).path)
    for name, entry in report["tensors"].items():
        if entry["quantized"]:
            scheme, options = qm.Scheme.parse(entry["stored_as"]), {}
            if scheme.two_level:
                layer, leaf, _ = name.rsplit(".", 2)
                fused = next((group for group in (["q", "k", "v"], ["gate", "up"]) if leaf[:-5] in group), [leaf[:-5]])
                joined = torch.cat([original[f"{layer}.{projection}_proj.weight"] for projection in fused])
                options["global_scale"] = qm.quantize(joined, scheme).global_scale
            qm.dequantize(qm.quantize(original[name], scheme, **options), out=model.get_parameter(name))
    return model


def assert_loads_correctly(source, output, scheme, tokens=TOKENS, **options):
    report = quantize_checkpoint(source, output, scheme, method="absmax", **options)
    loaded = load_strict(output)
    # The first forward pass dequantizes the weights. Later ones run without fp8's activation quantization.
    assert compute_logits(loaded).isfinite().all()
    for module in loaded.modules():
        module.quantization_enabled = False
    expected_model = build_expected_model(source, report, loaded.dtype)
    # The loader divides by the reciprocal of the global scale, which can change a weight by one ULP.
    is_exact = not qm.Scheme.parse(scheme).two_level
    for name, expected in expected_model.named_parameters():
        torch.testing.assert_close(loaded.get_parameter(name), expected, rtol=0 if is_exact else 2**-7, atol=0)
    assert compute_relative_error(compute_logits(loaded, tokens), compute_logits(expected_model, tokens)) <= (
        0 if is_exact else 0.05
    )
    return loaded


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("preset", PRESETS)
def test_preset_loads_in_each_dtype(tmp_path, preset, dtype):
    assert_loads_correctly(save_llama(tmp_path / "in", dtype), tmp_path / "out", preset)


@pytest.mark.parametrize("scheme", ["int4,block=32", "q4s,block=row", "q2f,block=16", "q8f", "e4m3", "e4m3,block=32"])
def test_custom_scheme_loads(llama, tmp_path, scheme):
    assert_loads_correctly(llama, tmp_path / "out", scheme)


def test_sharded_source_and_output_with_untied_head(tmp_path):
    source = save_llama(tmp_path / "in", max_shard_size="80kB", tie_word_embeddings=False)
    assert_loads_correctly(source, tmp_path / "out", "nvfp4", shard_bytes=20_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 10


def test_kept_layers_are_unchanged(llama, tmp_path):
    loaded = assert_loads_correctly(llama, tmp_path / "out", "int4", keep=["model.layers.0.mlp", "*.1.*.q_proj"])
    for name in ("layers.0.mlp.down_proj", "layers.1.self_attn.q_proj", "layers.1.self_attn.v_proj", "embed_tokens"):
        assert_same_bits(loaded.get_parameter(f"model.{name}.weight"), read_weights(llama)[f"model.{name}.weight"])


@pytest.mark.parametrize("format", ["compressed-tensors", "native"])
@pytest.mark.parametrize("preset", PRESETS)
def test_dequantize_gives_an_unquantized_model(llama, tmp_path, preset, format):
    report = quantize_checkpoint(llama, tmp_path / "q", preset, method="absmax", format=format, shard_bytes=200_000)
    dequantize_checkpoint(tmp_path / "q", tmp_path / "dequantized")
    assert read_config(tmp_path / "dequantized") == read_config(llama)
    dequantized = load_strict(tmp_path / "dequantized")
    for name, expected in build_expected_model(llama, report, torch.bfloat16).named_parameters():
        torch.testing.assert_close(
            dequantized.get_parameter(name), expected, rtol=2**-7 if preset == "nvfp4" else 0, atol=0
        )


def test_transformers_rejects_a_native_directory(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path / "out", "fp8", format="native")
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    "preset", [name if name == "int4" else pytest.param(name, marks=pytest.mark.full) for name in PRESETS]
)
def test_quantized_hub_model_generates_correct_text(tmp_path, preset):
    # On arbitrary tokens a trained model is unstable: one ULP of a weight can change its logits by 50%.
    sentence = "The river runs past the old mill, and the miller grinds wheat into flour every morning."
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM_ID)(sentence, return_tensors="pt").input_ids
    model = assert_loads_correctly(SMOLLM_ID, tmp_path / "out", preset, tokens)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])


@pytest.mark.parametrize("preset", ["W4A16", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_dequantize_reads_what_the_compressed_tensors_library_writes(tmp_path, preset):
    """llm-compressor saves its models through the same library."""
    model = load_strict(save_llama(tmp_path / "in", hidden_size=384))
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.uniform_(0.001, 0.01)
            module.weight_zero_point.data.zero_()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "q")
    compressor.update_config(tmp_path / "q")
    dequantize_checkpoint(tmp_path / "q", tmp_path / "dequantized")
    compute_logits(reference_model := load_strict(tmp_path / "q"))
    for name, weight in load_strict(tmp_path / "dequantized").named_parameters():
        assert torch.equal(weight, reference_model.get_parameter(name)), name
