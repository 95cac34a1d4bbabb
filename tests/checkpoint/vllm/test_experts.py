"""Stacked experts that transformers cannot load quantized, and shared experts beside routed ones."""

import pytest
import torch

from quantmill.checkpoint import dequantize_checkpoint, load_model, quantize_checkpoint

from tests.support.models import assert_rejected, compute_logits, compute_relative_error, load_strict, read_weights

full = pytest.mark.full


def assert_experts_round_trip(source, directory, scheme, **options):
    """Checks the dequantized weights against the original's, and `load_model` against the dequantized model."""
    report = quantize_checkpoint(source, directory / "q", scheme, method="absmax", **options)
    dequantize_checkpoint(directory / "q", directory / "dequantized")
    original, dequantized = load_strict(source), load_strict(directory / "dequantized")
    packed = load_model(directory / "q")
    stacks = {name: weight for name, weight in original.named_parameters() if weight.ndim == 3 and "experts" in name}
    assert len(stacks) == 4
    for name, weight in stacks.items():
        assert 0 < compute_relative_error(dequantized.get_parameter(name).detach(), weight.detach()) < 0.15, name
    assert not stacks.keys() & dict(packed.named_parameters()).keys()
    assert compute_relative_error(compute_logits(packed), compute_logits(dequantized)) < 1e-3
    return report


@pytest.mark.parametrize(
    ("model_type", "fused", "scheme"),
    [
        ("granitemoe", False, "int4"),
        pytest.param("granitemoe", True, "fp8", marks=full),
        pytest.param("granitemoeshared", False, "fp8-block", marks=full),
        pytest.param("granitemoehybrid", False, "int4", marks=full),
        pytest.param("gemma4_text", False, "int4", marks=full),
    ],
)
def test_stacked_experts_are_quantized_for_vllm(get_source, tmp_path, model_type, fused, scheme):
    source = get_source(model_type, fused=fused, dtype=torch.float32)
    assert_rejected("transformers would not run.*--runtime vllm", tmp_path, source, tmp_path / "q", scheme)
    runtimes = assert_experts_round_trip(source, tmp_path, scheme, runtime="vllm")["runtimes"]
    assert (runtimes["transformers"]["loads"], runtimes["vllm"]["loads"]) == (False, True)
    assert read_weights(tmp_path / "dequantized").keys() == read_weights(get_source(model_type)).keys()


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [
        ("gpt_oss", "int4"),
        *(pytest.param("gpt_oss", scheme, marks=full) for scheme in ("int8", "fp8-block", "nvfp4", "fp8,block=tensor")),
        *(pytest.param(name, "int4", marks=full) for name in ("granitemoe", "granitemoehybrid", "gemma4_text")),
    ],
)
def test_stacked_experts_are_quantized_in_native_format(get_source, tmp_path, model_type, scheme):
    assert_experts_round_trip(get_source(model_type, dtype=torch.float32), tmp_path, scheme, format="native")


@pytest.mark.parametrize(
    ("changes", "scheme", "overrides"),
    [({}, "int8", {"*.experts.*": "int4"}), pytest.param({"moe_intermediate_size": 192}, "int4", {}, marks=full)],
    ids=["override", "smaller-block"],
)
@pytest.mark.parametrize(
    "model_type", ["glm4_moe", *(pytest.param(name, marks=full) for name in ("deepseek_v2", "ernie4_5_moe"))]
)
def test_shared_experts_use_the_dense_scheme_in_transformers(
    get_source, tmp_path, model_type, changes, scheme, overrides
):
    source = get_source(model_type, n_shared_experts=2, **changes)
    report = quantize_checkpoint(source, tmp_path / "q", scheme, method="absmax", overrides=overrides)
    assert any("shared_experts" in name and entry["quantized"] for name, entry in report["tensors"].items())
    dequantize_checkpoint(tmp_path / "q", tmp_path / "dequantized")
    actual, expected = (compute_logits(load_strict(tmp_path / name)) for name in ("q", "dequantized"))
    assert compute_relative_error(actual, expected) < 1e-4
