"""Calibration of the kinds of model that users have, checked on the logits of the loaded output."""

import pytest
import torch
import transformers

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, plan_checkpoint, quantize_checkpoint
from quantmill.checkpoint.calibration import fisher
from quantmill.checkpoint.evaluation import DEFAULT_TEXT

from tests.support.architectures import EXPERTS, GROUPED_QUERY, get_auto_class, save_tiny_model
from tests.support.helpers import mark_full_except
from tests.support.models import (
    assert_rejected,
    compute_logits,
    compute_relative_error,
    copy_model,
    copy_tokenizer,
    load_strict,
    read_weights,
)

SCHEME = "int4,block=32"
OPTIONS = {"method": "calibrated", "calibration_tokens": 1024, "sequence_length": 16}
MAMBA = {"mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_n_heads": 8, "mamba_d_head": 32}
LINEAR_ATTENTION = {f"linear_{name}": 32 for name in ("key_head_dim", "value_head_dim")} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "use_mamba_kernels": False},
    "qwen3_5_text": LINEAR_ATTENTION | {"layer_types": ["linear_attention", "full_attention"]},
    # The other types' weight scale. At Mamba's default of 0.1, a random model does not gain with every seed.
    "mamba": {"state_size": 8, "time_step_rank": 32, "initializer_range": 0.02},
}
DECODERS = ["gpt2", "qwen2", "opt", "falcon", "phi3", "gemma2", "gpt_neox", "qwen3_moe", "deepseek_v3", "llava"]


def list_fallbacks(report):
    return {name: entry["fell_back"] for name, entry in report["tensors"].items() if "fell_back" in entry}


def compare_with_search(source, directory, model_class=transformers.AutoModelForCausalLM, **options):
    """Returns the report, and the logit error of `calibrated` as a fraction of that of `search`."""
    expected, errors = compute_logits(load_strict(source, model_class).float()), []
    for name, method_options in (("search", {}), ("calibrated", OPTIONS)):
        report = quantize_checkpoint(source, directory / name, SCHEME, format="native", **method_options, **options)
        dequantize_checkpoint(directory / name, output := directory / f"{name}-float32", dtype="float32")
        errors.append(compute_relative_error(compute_logits(load_strict(output, model_class)), expected))
    return report, errors[1] / errors[0]


def randomize_vectors(tensors):
    """Norms and biases are initialized to constants, which would hide a missing or misaligned fold."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.ndim == 1:
            noise = torch.randn(len(tensor), generator=generator)
            tensor.copy_(noise / 20 if name.endswith("bias") else (noise / 2).exp())


@pytest.mark.parametrize("model_type", mark_full_except(["gpt2", "qwen2", "llava"], DECODERS))
def test_calibration_has_lower_logit_error_than_search(tmp_path, model_type):
    source = copy_model(save_tiny_model(model_type, tmp_path / "in"), tmp_path / "edited", randomize_vectors)
    report, error_ratio = compare_with_search(source, tmp_path, get_auto_class(model_type))
    assert not list_fallbacks(report)
    assert "equalization rescaled" in report["notes"][-1]
    assert error_ratio < 0.95
    # The report measures the error from the rescaled weights.
    assert 0.05 < report["relative_error"] < 0.2


@pytest.mark.parametrize("model_type", mark_full_except(["lfm2"], HYBRIDS))
def test_hybrid_models_are_calibrated(tmp_path, model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **GROUPED_QUERY | HYBRIDS[model_type])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path / "in")
    report, error_ratio = compare_with_search(tmp_path / "in", tmp_path)
    # Mamba's mixer multiplies by the weight of this layer instead of calling it.
    assert all(".dt_proj." in name for name in list_fallbacks(report))
    assert not any("without gradients" in note for note in report["notes"])
    assert error_ratio < 1


def test_experts_without_routed_tokens_are_calibrated(tmp_path):
    def zero_routers(tensors):
        """A router with equal rows sends every token to the same two experts."""
        for name in (name for name in tensors if name.endswith("moe.gate.weight")):
            tensors[name].zero_()

    source = copy_model(save_tiny_model("mixtral", tmp_path / "in"), tmp_path / "edited", zero_routers)
    report, error_ratio = compare_with_search(source, tmp_path)
    assert sum(entry["quantized"] for name, entry in report["tensors"].items() if ".experts." in name) == 24
    assert not list_fallbacks(report)
    assert error_ratio < 1


@pytest.mark.parametrize("model_type", mark_full_except(["gpt_oss"], ["gpt_oss", "granitemoe", "qwen3_moe"]))
def test_stacked_experts_are_calibrated(tmp_path, model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **EXPERTS, num_local_experts=4)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(tmp_path / "in", save_original_format=model_type != "qwen3_moe")
    report, error_ratio = compare_with_search(tmp_path / "in", tmp_path)
    stacks = [entry for entry in report["tensors"].values() if len(entry["shape"]) == 3]
    assert len(stacks) == 4
    assert all(0.05 < entry["relative_error"] < 0.2 for entry in stacks)
    assert not list_fallbacks(report)
    assert error_ratio < 1


def test_norm_of_a_kept_layer_is_unchanged(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path / "out", SCHEME, format="native", keep=["*.0.self_attn.k_proj*"], **OPTIONS)
    original, output = read_weights(llama), read_weights(tmp_path / "out")
    names = [f"model.layers.{index}.input_layernorm.weight" for index in (0, 1)]
    assert [torch.equal(original[name], output[name]) for name in names] == [True, False]


def test_eight_bit_schemes_skip_gradients_and_equalization(llama, tmp_path, monkeypatch):
    monkeypatch.delattr(fisher, "accumulate_gradient_covariances")
    quantize_checkpoint(llama, tmp_path / "out", "int8", **OPTIONS)
    original, output = read_weights(llama), read_weights(tmp_path / "out")
    assert all(torch.equal(tensor, output[name]) for name, tensor in original.items() if tensor.ndim == 1)


def test_two_of_four_sparsity_survives(llama, tmp_path):
    def prune_weights(tensors):
        for groups in (tensor.view(-1, 4) for name, tensor in tensors.items() if "_proj" in name):
            groups.scatter_(1, groups.abs().argsort(dim=1)[:, :2], 0)

    source = copy_model(llama, tmp_path / "in", prune_weights)
    report, error_ratio = compare_with_search(source, tmp_path)
    output = read_weights(tmp_path / "calibrated-float32")
    assert not any(output[name][tensor == 0].any() for name, tensor in read_weights(source).items())
    assert not list_fallbacks(report)
    assert error_ratio < 1


def test_weights_on_the_grid_of_the_scheme_stay_exact(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path / "first", "mxfp4")
    dequantize_checkpoint(tmp_path / "first", tmp_path / "in")
    report = quantize_checkpoint(tmp_path / "in", tmp_path / "out", "mxfp4", **OPTIONS)
    assert report["relative_error"] == 0
    assert set(list_fallbacks(report).values()) == {"the scheme already represents its weights"}


def test_layer_with_zero_inputs_falls_back_to_search_and_is_reported(llama, tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    source = copy_model(llama, tmp_path / "in", lambda tensors: tensors[name.replace("down", "up")].zero_())
    report = quantize_checkpoint(source, tmp_path / "out", **OPTIONS)
    assert list_fallbacks(report) == {name: "its inputs are all zero"}
    assert f"such as {name}, fell back to search: its inputs are all zero" in report["notes"][-1]


def test_plan_rejects_a_model_without_a_tokenizer_for_the_data(llama):
    with pytest.raises(qm.QuantmillError, match="has no tokenizer"):
        plan_checkpoint(llama, method="calibrated", calibration=DEFAULT_TEXT)


def test_tokenizer_with_a_larger_vocabulary_is_rejected(llama, tmp_path):
    source = copy_tokenizer(copy_model(llama, tmp_path / "in"))
    assert_rejected("has only 100 embeddings", tmp_path, source, tmp_path / "out", calibration=DEFAULT_TEXT, **OPTIONS)


def test_config_that_transformers_cannot_run_is_rejected(tmp_path):
    source = save_tiny_model("llama", tmp_path / "in", num_key_value_heads=3)
    assert_rejected("transformers cannot run", tmp_path, source, tmp_path / "out", **OPTIONS)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cupy"])
def test_calibration_on_gpu(llama, tmp_path, backend):
    report, error_ratio = compare_with_search(llama, tmp_path, device="cuda", backend=backend)
    assert not list_fallbacks(report)
    assert not any("without gradients" in note for note in report["notes"])
    assert error_ratio < 1
