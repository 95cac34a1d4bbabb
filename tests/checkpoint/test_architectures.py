"""For each architecture, transformers loads the output and computes the expected logits, or the job is rejected."""

import pytest
import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, plan_checkpoint, quantize_checkpoint
from quantmill.checkpoint.architectures.families import _RECORDS, MODEL_FAMILIES

from tests.support.architectures import (
    ARCHITECTURES,
    UNLISTED,
    WITH_EXPERTS,
    compute_model_logits,
    get_auto_class,
    save_tiny_model,
)
from tests.support.helpers import assert_same_bits
from tests.support.models import (
    assert_rejected,
    compute_relative_error,
    copy_model,
    load_strict,
    read_config,
    read_weights,
)

full = pytest.mark.full
# Linear layers that are not quantized.
KEPT_LINEAR = ("lm_head", "embed_out", "proj_out", "cls.", "vision_tower", "projector", "router", "shared_expert_gate")


def assert_output_correct(model_type, source, directory, scheme="int4", **options):
    """Compares transformers' logits with the dequantized model's, and the dequantized weights with the original's."""
    report = quantize_checkpoint(source, directory / "q", scheme, method="absmax", **options)
    dequantize_checkpoint(directory / "q", directory / "dequantized")
    model_class = get_auto_class(model_type)
    original, loading_info = model_class.from_pretrained(source, output_loading_info=True)
    # A published file may have tensors that the model class does not use, such as BERT's second head.
    unused = loading_info["unexpected_keys"]
    dequantized = load_strict(directory / "dequantized", model_class, unused)
    if report["format"] != "native":
        loaded = load_strict(directory / "q", model_class, unused)
        assert compute_model_logits(loaded).isfinite().all()
        for module in loaded.modules():
            module.quantization_enabled = False
        assert compute_relative_error(compute_model_logits(loaded), compute_model_logits(dequantized)) < (
            0.03 if scheme == "nvfp4" else 1e-4
        )
    changed = {}
    for name, weight in original.named_parameters():
        if not torch.equal(dequantized.get_parameter(name), weight):
            changed[name] = weight.numel()
            assert compute_relative_error(dequantized.get_parameter(name).detach(), weight.detach()) < 0.2, name
    assert sum(changed.values()) == sum(
        torch.Size(entry["shape"]).numel() for entry in report["tensors"].values() if entry["quantized"]
    )
    return original, set(changed), report


def assert_only_linear_layers_changed(model, changed):
    linear = (torch.nn.Linear, transformers.Conv1D)
    weights = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, linear)}
    weights |= {name for name, weight in model.named_parameters() if weight.ndim == 3 and ".experts." in name}
    assert changed == {name for name in weights if not any(part in name for part in KEPT_LINEAR)}


@pytest.mark.parametrize("scheme", ["int4", *(pytest.param(name, marks=full) for name in ("fp8", "mxfp4"))])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture_output_loads_in_transformers(tmp_path, model_type, scheme):
    source = save_tiny_model(model_type, tmp_path / "in")
    original, changed, _ = assert_output_correct(model_type, source, tmp_path, scheme)
    assert_only_linear_layers_changed(original, changed)


def test_model_types_reported_as_tested_have_a_test():
    assert ARCHITECTURES.keys() >= {name for name, family in MODEL_FAMILIES.items() if family.is_tested}


def test_each_model_type_has_one_record():
    assert " ".join(_RECORDS).split() == list(MODEL_FAMILIES)


@pytest.mark.parametrize("format", ["compressed-tensors", "native"])
@pytest.mark.parametrize("model_type", WITH_EXPERTS)
def test_fused_experts_are_quantized_in_each_format(tmp_path, model_type, format):
    source = save_tiny_model(model_type, tmp_path / "in", fused=True)
    assert read_weights(source)["model.layers.1.mlp.experts.down_proj"].ndim == 3
    original, changed, _ = assert_output_correct(model_type, source, tmp_path, format=format)
    assert_only_linear_layers_changed(original, changed)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_fused_and_separate_experts_give_identical_output(tmp_path, model_type):
    for fused in (False, True):
        source = save_tiny_model(model_type, tmp_path / f"in-{fused}", fused=fused)
        quantize_checkpoint(source, tmp_path / str(fused), "nvfp4", runtime="vllm")
    assert (tmp_path / "True/model.safetensors").read_bytes() == (tmp_path / "False/model.safetensors").read_bytes()


def test_expert_namings_match_transformers_conversion_mapping():
    for model_type, family in MODEL_FAMILIES.items():
        if not (naming := family.expert_naming):
            continue
        patterns = [
            pattern for rule in get_checkpoint_conversion_mapping(model_type) or () for pattern in rule.source_patterns
        ]
        assert (
            any(f"experts.*.{naming.gate}.weight" in pattern for pattern in patterns)
            != naming.requires_fused_unquantized
        ), model_type


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "fp8-block"])
def test_expert_schemes_unsupported_by_transformers_require_a_runtime(tmp_path, scheme):
    source = save_tiny_model("mixtral", tmp_path / "in", intermediate_size=256, num_key_value_heads=4)
    message = "transformers would not run.* experts.*work here: int8, int4, fp8, mxfp4; .*--runtime vllm"
    assert_rejected(message, tmp_path, source, tmp_path / "q", scheme)
    runtimes = quantize_checkpoint(source, tmp_path / "q", scheme, runtime="vllm")["runtimes"]
    assert (runtimes["transformers"]["loads"], runtimes["vllm"]["loads"]) == (False, True)
    # If this fails, transformers has fixed the bug and the rule can be removed.
    dequantize_checkpoint(tmp_path / "q", tmp_path / "dequantized")
    with pytest.raises((AssertionError, RuntimeError)):
        torch.testing.assert_close(
            *(compute_model_logits(load_strict(tmp_path / name)) for name in ("q", "dequantized")), atol=0.1, rtol=0
        )


def test_expert_overrides_and_keep_patterns(tmp_path):
    separate, fused = (
        save_tiny_model("deepseek_v3", tmp_path / "a"),
        save_tiny_model("deepseek_v3", tmp_path / "b", fused=True),
    )
    assert_output_correct(
        "deepseek_v3", separate, tmp_path / "1", overrides={"*.self_attn": "fp8", "*.shared_experts": "int8"}
    )
    assert_output_correct("deepseek_v3", separate, tmp_path / "2", "fp8", keep=["*.experts"])
    assert_output_correct("deepseek_v3", fused, tmp_path / "3", keep=["*.experts.down_proj"])
    assert_rejected("cannot load kept experts.*work here: fp8", tmp_path, separate, tmp_path / "q", keep=["*.experts"])
    assert_rejected("all experts with one scheme", tmp_path, fused, tmp_path / "q", overrides={"*.experts.2": "int8"})


def test_fused_experts_of_an_unknown_model_are_kept_only_on_request(tmp_path):
    source = copy_model(save_tiny_model("qwen3_moe", tmp_path / "moe", fused=True), tmp_path / "in", model_type="novel")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert_rejected(f"67% .* unquantized: .*{name}.*--format native.*--keep", tmp_path, source, tmp_path / "q")
    assert name not in plan_checkpoint(source, keep=["*.experts"]).quantized
    assert name in plan_checkpoint(source, format="native").quantized


@pytest.mark.parametrize("model_type", ["llava", "bert", "mixtral"])
def test_patterns_match_modules_that_the_loader_renames(tmp_path, model_type):
    source = save_tiny_model(model_type, tmp_path / "in")
    patterns = {"bert": ("*.0.output", "*.1.attention")}.get(model_type, ("*.0.self_attn.*o*_proj", "*.1.self_attn"))
    assert_output_correct(model_type, source, tmp_path, keep=patterns[:1], overrides={patterns[1]: "int8"})


@pytest.mark.parametrize("model_type", UNLISTED)
def test_unlisted_architectures_with_renamed_layers(tmp_path, model_type):
    _, changed, report = assert_output_correct(model_type, save_tiny_model(model_type, tmp_path / "in"), tmp_path)
    assert report["runtimes"]["transformers"]["basis"] == "by rule, not by test"
    assert len(changed) >= 4
    assert len({entry["stored_as"] for entry in report["tensors"].values() if entry["quantized"]}) == 1


@pytest.mark.parametrize(("model_type", "pattern"), [("t5", "*.wo"), ("whisper", "*.fc2")])
def test_single_scheme_architecture_rejects_overrides(tmp_path, model_type, pattern):
    source = save_tiny_model(model_type, tmp_path / "in")
    assert_rejected("only if all have one scheme", tmp_path, source, tmp_path / "q", overrides={pattern: "int8"})


def test_routers_towers_and_prediction_heads_are_kept_and_ignored(tmp_path):
    def add_head(tensors):
        tensors |= {
            name.replace("layers.1", "layers.2"): tensor.clone()
            for name, tensor in tensors.items()
            if "layers.1" in name
        }

    source = copy_model(
        save_tiny_model("deepseek_v3", tmp_path / "moe"), tmp_path / "in", add_head, num_nextn_predict_layers=1
    )
    cases = {
        "model.layers.1.mlp.gate": (source, "a router"),
        "model.layers.2.self_attn.o_proj": (source, "a multi-token-prediction head"),
        "vision_tower.encoder.layers.0.mlp.fc1": (
            save_tiny_model("llava", tmp_path / "vl"),
            "part of a vision or audio tower",
        ),
    }
    for module, (model, reason) in cases.items():
        report = quantize_checkpoint(model, tmp_path / module)
        assert report["tensors"][f"{module}.weight"]["note"] == reason
        assert module in read_config(tmp_path / module)["quantization_config"]["ignore"]
        assert_same_bits(*(read_weights(path)[f"{module}.weight"] for path in (tmp_path / module, model)))


def test_conv1d_is_quantized_along_in_features_in_native_format(tmp_path):
    source, name = save_tiny_model("gpt2", tmp_path / "in"), "transformer.h.0.mlp.c_fc.weight"
    assert_rejected(
        "no calibrated Conv1D layer; use --format native", tmp_path, source, tmp_path / "q", method="calibrated"
    )
    quantize_checkpoint(source, tmp_path / "q", "int4,block=32", method="absmax", format="native")
    stored = qm.load_file(tmp_path / "q/model.quantmill.safetensors")[name]
    assert_same_bits(qm.dequantize(stored).T, qm.dequantize(qm.quantize(read_weights(source)[name].T, "int4,block=32")))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("whisper", "openai/whisper-tiny"),
        pytest.param("gpt2", "openai-community/gpt2", marks=full),
        pytest.param("t5", "google/flan-t5-small", marks=full),
        pytest.param("bert", "google-bert/bert-base-uncased", marks=full),
    ],
)
def test_pretrained_model_output_loads_in_transformers(tmp_path, model_type, name):
    original, changed, _ = assert_output_correct(model_type, name, tmp_path, "int4,block=32")
    assert_only_linear_layers_changed(original, changed)
