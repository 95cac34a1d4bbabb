"""Model directories as training and conversion tools leave them."""

import pytest
import torch

from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.sources.wrapper_names import remove_wrapper_names

from tests.support.models import (
    assert_rejected,
    copy_model,
    read_config,
    read_weight_files,
    read_weights,
    save_llama,
    write_files,
)

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def expected_output(llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("expected") / "output"
    quantize_checkpoint(llama, output)
    return read_weight_files(output), read_config(output)


def quantize_and_compare(source, expected_output):
    report = quantize_checkpoint(source, output := source.with_name("output"))
    assert (read_weight_files(output), read_config(output)) == expected_output
    return " ".join(report["notes"])


@pytest.mark.parametrize(
    ("prefix", "inner_wrapper"),
    [
        ("_orig_mod.", ""),
        ("module._orig_mod.base_model.model.", ""),
        ("_fsdp_wrapped_module.", "_fsdp_wrapped_module._checkpoint_wrapped_module."),
        ("", "module."),
    ],
)
def test_training_wrappers_are_removed(llama, expected_output, tmp_path, prefix, inner_wrapper):
    def wrap_names(tensors):
        for name in list(tensors):
            tensors[prefix + name.replace("self_attn.", f"{inner_wrapper}self_attn.")] = tensors.pop(name)

    notes = quantize_and_compare(copy_model(llama, tmp_path / "source", wrap_names), expected_output)
    assert "training wrappers are removed" in notes
    assert all(wrapper in notes for wrapper in (prefix + inner_wrapper).split("."))


@pytest.mark.parametrize("config", [{"model_type": "levit"}, {"auto_map": {}}])
def test_submodule_that_is_named_like_a_wrapper_is_kept(config):
    tensors = {"module.stage.module.weight": 1, "module._orig_mod.head.weight": 2}
    assert remove_wrapper_names(tensors, "model", config)[0] == {"stage.module.weight": 1, "head.weight": 2}


@pytest.mark.parametrize(
    ("name", "message"),
    [("module.model.norm.weight", "differ only by a training wrapper"), ("model._flat_param", "FSDP's flattened")],
)
def test_ambiguous_wrapper_is_rejected(llama, tmp_path, name, message):
    source = copy_model(llama, tmp_path / "source", lambda tensors: tensors.update({name: torch.ones(192)}))
    assert_rejected(message, tmp_path, source, tmp_path / "output")


def test_two_sets_of_weights_are_rejected(llama, tmp_path):
    source = save_llama(tmp_path / "source", max_shard_size="700kB")
    (source / "model.safetensors").write_bytes((llama / "model.safetensors").read_bytes())
    message = f"two sets of weights: model.safetensors, and {INDEX} with shards such as model-00001"
    assert_rejected(message, tmp_path, source, tmp_path / "output")


@pytest.mark.parametrize(
    "files",
    [
        {"pytorch_model.bin": "", "pytorch_model.bin.index.json": "", "consolidated.safetensors": ""},
        {INDEX: {"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}}},
        {INDEX: {"weight_map": {"model.norm.weight": "model.safetensors"}}},
    ],
)
def test_harmless_duplicates_pass(llama, expected_output, tmp_path, files):
    write_files(source := copy_model(llama, tmp_path / "source"), files)
    quantize_and_compare(source, expected_output)


@pytest.mark.parametrize(
    "config",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": {"load_in_8bit": True}},
        {"quantization_config": {"quant_method": "gptq", "bits": 4}},
        {"quantization": {"bits": 4, "group_size": 64}},
    ],
)
def test_stale_quantization_config_is_ignored(llama, expected_output, tmp_path, config):
    notes = quantize_and_compare(copy_model(llama, tmp_path / "source", **config), expected_output)
    assert "no weight is quantized, so that entry is ignored" in notes


@pytest.mark.parametrize(
    ("declared", "extra_name", "message"),
    [
        ({"quant_method": "bitnet"}, None, "with bitnet.*remove that from config.json"),
        ({"quant_method": "compressed-tensors", "transform_config": {"r": {}}}, None, "remove that from config.json"),
        ({"quant_method": "bitsandbytes"}, "model.layers.0.mlp.up_proj.weight.absmax", "the original weights$"),
    ],
)
def test_quantization_config_that_may_apply_is_rejected(llama, tmp_path, declared, extra_name, message):
    tensors = read_weights(llama) | ({extra_name: torch.ones(4)} if extra_name else {})
    source = copy_model(llama, tmp_path / "source", lambda stored: stored.update(tensors), quantization_config=declared)
    assert_rejected(message, tmp_path, source, tmp_path / "output")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("model_index.json unet/config.json", "diffusers pipeline.*text_encoder"),
        ("config.json diffusion_pytorch_model.safetensors", "diffusers model"),
        ("adapter_model.safetensors", "without their adapter_config.json"),
        ("adapter_config.json", "not a PEFT adapter"),
        ("config.json model-00001-of-00002.safetensors", f"restore their {INDEX}"),
        ("config.json model.fp16.safetensors", "the variant model.fp16.safetensors"),
        ("params.json consolidated.00.pth", "Meta's or Mistral's own format"),
        ("__0_0.distcp", "sharded training checkpoint"),
        ("model-Q4_K_M.gguf", "model-Q4_K_M.gguf is not read"),
        ("checkpoint-500/config.json", "a subdirectory that has a model, such as checkpoint-500"),
        ("snapshots/abc/config.json", "such as snapshots/abc"),
    ],
)
def test_other_directory_is_identified(tmp_path, names, message):
    write_files(tmp_path / "source", dict.fromkeys(names.split(), "{}"))
    assert_rejected(message, tmp_path, tmp_path / "source", tmp_path / "output")


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("num_hidden_layers", "2", "an integer"),
        ("hidden_size", 192.0, "an integer"),
        ("eos_token_id", ["2", "3"], "a finite number"),
        ("rms_norm_eps", float("nan"), "a finite number"),
        ("tie_word_embeddings", "true", "true or false"),
        ("architectures", [" LlamaForCausalLM "], "a name without"),
        ("model_type", "LLAMA", "a lowercase name"),
        ("dtype", "bfloat16.", "a lowercase name"),
    ],
)
def test_config_value_of_another_type_or_spelling_is_rejected(llama, tmp_path, key, value, expected):
    source = copy_model(llama, tmp_path / "source", **{key: value})
    assert_rejected(f"has {key}=.*; expected {expected}", tmp_path, source, tmp_path / "output")
