"""The plan's vLLM entry. These tests do not need vLLM; test_loader.py compares the entry with its loader."""

import re

import pytest

from quantmill.checkpoint import plan_checkpoint, quantize_checkpoint
from quantmill.checkpoint.output_formats.compressed_tensors.vllm_records import LayerKind, load_records
from quantmill.checkpoint.output_formats.compressed_tensors.vllm_rules import UNQUANTIZABLE_NOTE
from quantmill.checkpoint.publishing.summaries import build_overview_rows
from quantmill.formats.presets import PRESETS

from tests.support.models import assert_rejected, copy_model, read_config

DENSE_TYPES = ("qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "gpt_neox")


def get_support(source, scheme="int4", **options):
    return plan_checkpoint(source, scheme=scheme, **{"runtime": "quantmill"} | options).runtimes["vllm"]


@pytest.mark.parametrize("tensor_parallel", [1, 2])
@pytest.mark.parametrize(
    "model_type",
    ["llama", "mixtral", *(pytest.param(name, marks=pytest.mark.full) for name in (*DENSE_TYPES, "qwen3_moe"))],
)
def test_common_architectures_are_offered_in_each_preset(get_source, model_type, tensor_parallel):
    presets = [
        name for name in PRESETS if get_support(get_source(model_type), name, tensor_parallel=tensor_parallel).loads
    ]
    assert presets == [name for name in PRESETS if name != "int8" or model_type not in ("mixtral", "qwen3_moe")]


@pytest.mark.parametrize(
    ("model_type", "changes", "scheme", "message"),
    [
        ("mixtral", {}, "int8", "int8,block=128, for integer experts.*work here: int4, fp8"),
        ("mixtral", {}, "fp8,block=tensor", "for FP8 experts"),
        (
            "bloom",
            {},
            "int4",
            "fails on this architecture with integers in blocks.*work here: fp8, fp8-block, mxfp8, mxfp4;",
        ),
        ("falcon", {"num_attention_heads": 4}, "fp8-block", "partial tile, such as .*query_key_value"),
    ],
)
def test_output_that_loader_fails_on_is_rejected(get_source, tmp_path, model_type, changes, scheme, message):
    assert_rejected(message, tmp_path, get_source(model_type, **changes), tmp_path / "q", scheme, runtime="vllm")


def test_unregistered_architecture_is_rejected(llama, tmp_path):
    source = copy_model(llama, tmp_path / "in", architectures=["NovelForCausalLM"], model_type="novel")
    assert get_support(source).loads is False
    assert_rejected("no model class for .*NovelForCausalLM", tmp_path, source, tmp_path / "q", runtime="vllm")


def test_untested_architecture_is_accepted_with_a_caveat(llama, tmp_path):
    architecture = "InternLM2ForCausalLM"
    assert architecture in set(load_records().registered) - load_records().tested.keys()
    source = copy_model(llama, tmp_path / "in", architectures=[architecture], model_type="internlm2")
    report = quantize_checkpoint(source, tmp_path / "q", runtime="vllm")
    assert report["runtimes"]["vllm"]["loads"] is None
    assert re.match(r"may load it \(not tested .*could not be tested", dict(build_overview_rows(report))["vllm"])


def test_layer_that_loader_cannot_quantize_is_kept(llama, monkeypatch):
    layers = load_records().tested["LlamaForCausalLM"].layers
    monkeypatch.setitem(layers, "layers.*.mlp.down_proj", LayerKind.UNQUANTIZED)
    assert get_support(llama).loads is False
    plan = plan_checkpoint(llama, runtime="vllm")
    assert plan.runtimes["vllm"].loads
    assert {tensor.note for tensor in plan.tensors if "down_proj" in tensor.name} == {UNQUANTIZABLE_NOTE}


def test_layer_without_a_record_makes_support_unknown(llama, monkeypatch):
    monkeypatch.delitem(load_records().tested["LlamaForCausalLM"].layers, "layers.*.mlp.down_proj")
    support = get_support(llama)
    assert support.loads is None
    assert "down_proj.weight were not quantized in the test" in support.reasons[0]


def test_kept_stacked_experts_are_ignored(get_source, tmp_path):
    quantize_checkpoint(get_source("granitemoe"), tmp_path / "q", "fp8", keep=["*.layers.0.*.experts"], runtime="vllm")
    patterns = [
        entry[3:] for entry in read_config(tmp_path / "q")["quantization_config"]["ignore"] if entry[:3] == "re:"
    ]
    for layer_index, is_ignored in ((0, True), (1, False)):
        vllm_name = f"model.layers.{layer_index}.block_sparse_moe.experts.0.gate_proj"
        assert any(re.match(pattern, vllm_name) for pattern in patterns) == is_ignored
