"""Compares the plan's vLLM entry with what vLLM's loader does."""

import pytest
import torch
from safetensors.torch import load_file

from quantmill.checkpoint import quantize_checkpoint
from quantmill.formats.presets import PRESETS

from tests.support.models import compute_relative_error, copy_model, read_config, read_weights

pytestmark = pytest.mark.full

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOLLM2 |= {"head_dim": 64, "vocab_size": 384}
NARROW_HEADS = {"num_attention_heads": 4}
NARROW_EXPERTS = {"hidden_size": 192, "moe_intermediate_size": 96}
FOUR_RANKS = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
FUSED = {"fused": True}
KEEP_EXPERTS = {"keep": ["*.experts"]}
PARALLEL = {"tensor_parallel": 2}

# Each case is the model type, the changes to its config, the scheme and the other options.
LOADED_CASES = [
    *(("llama", {}, scheme, PARALLEL) for scheme in ("q2f,block=16", "q2f,block=row", "int4,block=row")),
    *(("llama", {}, scheme, {}) for scheme in ("int4,block=16", "int8,block=256")),
    *(("llama", SMOLLM2, scheme, {}) for scheme in PRESETS if scheme != "fp8-block"),
    *(("llama", SMOLLM2, scheme, {"tensor_parallel": 3}) for scheme in ("int4", "int8", "nvfp4")),
    *(("llama", FOUR_RANKS, scheme, {"tensor_parallel": 4}) for scheme in ("int4", "fp8-block")),
    *(("llama", {"dtype": dtype}, "int4", {}) for dtype in (torch.float16, torch.float32)),
    ("llama", {"hidden_size": 192}, "fp8-block", {}),
    ("llama", {}, "int4", {"overrides": {"*.0.self_attn": "fp8", "*.down_proj": "nvfp4"}, "keep": ["*.1.*.k_proj"]}),
    ("gpt_neox", NARROW_HEADS, "fp8-block", {}),
    ("gpt_neox", NARROW_HEADS, "int4", PARALLEL),
    ("phi3", NARROW_HEADS | {"num_key_value_heads": 2}, "fp8-block", {}),
    *(("qwen3_moe", NARROW_EXPERTS, scheme, {}) for scheme in ("int4", "fp8", "mxfp8", "mxfp4", "nvfp4")),
    *(("qwen3_moe", {}, scheme, PARALLEL) for scheme in ("int8,block=128", "int4,block=16", "q2f,block=32")),
    ("qwen3_moe", {}, "int4", {"overrides": {"*.0.mlp.experts": "fp8"}}),
    *((model_type, FUSED, "nvfp4", PARALLEL) for model_type in ("mixtral", "qwen3_moe", "granitemoehybrid")),
    *(
        (model_type, changes, scheme, KEEP_EXPERTS)
        for model_type in ("mixtral", "qwen3_moe", "granitemoe", "granitemoehybrid", "gemma4_text")
        for changes, scheme in (({}, "fp8"), (FUSED, "int4"))
    ),
    *(("gpt_oss", {}, scheme, KEEP_EXPERTS) for scheme in ("int4", "fp8")),
    ("gemma4_text", {"attention_k_eq_v": True}, "int4", {"keep": ["*.1.self_attn"]}),
    ("gemma4_text", {"attention_k_eq_v": True}, "nvfp4", {"overrides": {"*.0.self_attn": "fp8"}}),
    ("mixtral", FUSED, "int4", {"keep": ["*.layers.0.*.experts"]}),
    ("glm4_moe", {}, "int8", {"overrides": {"*.experts.*": "int4"}}),
    ("glm4_moe", {}, "int4", {"overrides": {"*.shared_experts": "fp8"}}),
    ("glm4_moe", {}, "int4", {"keep": ["*.shared_experts"]}),
]
FAILING_CASES = [
    ("llama", SMOLLM2, "fp8-block", {}),
    ("llama", {}, "int4", {"overrides": {"*.q_proj": "int8"}}),
    ("llama", SMOLLM2 | {"vocab_size": 256}, "int8", {"tensor_parallel": 3}),
    ("mixtral", FUSED, "int4", KEEP_EXPERTS),
    ("llama", SMOLLM2 | {"hidden_size": 384, "num_attention_heads": 6}, "int8", PARALLEL),
    ("falcon", NARROW_HEADS, "fp8-block", {}),
    ("llama4_text", {}, "fp8-block", {}),
    ("granitemoehybrid", {"mamba_n_groups": 1}, "int4", PARALLEL),
    ("granitemoehybrid", {"mamba_n_groups": 1}, "fp8-block", {}),
    *(("bloom", {"n_head": 4}, scheme, {}) for scheme in ("int4", "fp8-block", "nvfp4")),
    *(("qwen3_moe", {}, scheme, {}) for scheme in ("int8", "fp8,block=tensor")),
    ("qwen3_moe", {"hidden_size": 192}, "fp8-block", {}),
    ("qwen3_moe", {"moe_intermediate_size": 192}, "fp8-block", {}),
]


def quantize_and_load(loaders, source, output, scheme, options):
    """Returns the plan's vLLM entry, and the loader's errors on all GPUs."""
    support = quantize_checkpoint(source, output, scheme, method="absmax", **options)["runtimes"]["vllm"]
    rank_count = options.get("tensor_parallel", 1)
    results = {gpu: loader.check_directory(output, tensor_parallel=rank_count) for gpu, loader in loaders.items()}
    assert all(result["errors"] or result["kernels"] for result in results.values())
    return support, {gpu: result["errors"][:3] for gpu, result in results.items() if result["errors"]}


@pytest.mark.parametrize(("model_type", "changes", "scheme", "options"), LOADED_CASES, ids=str)
def test_loader_accepts_output_that_plan_accepts(loaders, get_source, tmp_path, model_type, changes, scheme, options):
    source = get_source(model_type, **changes)
    support, errors = quantize_and_load(loaders, source, tmp_path / "q", scheme, options | {"runtime": "vllm"})
    assert errors == {}
    assert support["loads"], support


@pytest.mark.parametrize(("model_type", "changes", "scheme", "options"), FAILING_CASES, ids=str)
def test_loader_rejects_output_that_plan_rejects(loaders, get_source, tmp_path, model_type, changes, scheme, options):
    source = get_source(model_type, **changes)
    support, errors = quantize_and_load(loaders, source, tmp_path / "q", scheme, options | {"runtime": "quantmill"})
    assert errors
    assert support["loads"] is False, support


@pytest.mark.parametrize("model_type", ["gemma4_text", "granitemoe", "granitemoeshared", "granitemoehybrid"])
def test_loader_places_stacked_experts_correctly(loaders, get_source, tmp_path, model_type):
    quantize_checkpoint(get_source(model_type), tmp_path / "q", "fp8", method="absmax", runtime="vllm")
    parameters_path = tmp_path / "parameters.safetensors"
    assert loaders["h100"].check_directory(tmp_path / "q", parameters_path=parameters_path)["errors"] == []
    parameters, original = load_file(parameters_path), read_weights(get_source(model_type, fused=True))
    stack_names = [name for name, tensor in original.items() if tensor.ndim == 3 and ".experts." in name]
    assert len(stack_names) == 4
    for name in stack_names:
        vllm_name = name.replace("gate_up_proj", "routed_experts.w13_weight")
        vllm_name = vllm_name.replace("down_proj", "routed_experts.w2_weight")
        actual = parameters[vllm_name].float() * parameters[f"{vllm_name}_scale"]
        assert compute_relative_error(actual, original[name]) < 0.04, name


def test_check_detects_silently_wrong_loads(loaders, get_source, tmp_path):
    output, name = tmp_path / "q", "model.layers.0.self_attn.q_proj.weight_global_scale"
    quantize_checkpoint(get_source("granitemoe"), output, "nvfp4", runtime="vllm", **KEEP_EXPERTS)
    copy_model(output, tmp_path / "unwritten", lambda tensors: tensors.pop("model.norm.weight"))
    copy_model(output, tmp_path / "unequal", lambda tensors: tensors[name].mul_(2))
    quantize_checkpoint(get_source("granitemoe"), output, "fp8", runtime="vllm", overwrite=True, **KEEP_EXPERTS)
    settings = read_config(output)["quantization_config"]
    settings["ignore"] = [pattern for pattern in settings["ignore"] if "experts" not in pattern]
    copy_model(output, tmp_path / "cast", quantization_config=settings)
    for error_kind in ("unwritten", "unequal", "cast"):
        assert loaders["h100"].check_directory(tmp_path / error_kind)["errors"][0].startswith(error_kind)
