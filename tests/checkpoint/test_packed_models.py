"""load_model gives the dequantized model's logits, from weights that stay packed."""

import io
import subprocess
import sys

import pytest
import torch
import transformers

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, load_model, quantize_checkpoint
from quantmill.checkpoint.modeling.pretrained import load_pretrained
from quantmill.checkpoint.sources.source import open_source
from quantmill.formats.presets import PRESETS

from tests.support.architectures import ARCHITECTURES, compute_model_logits, get_auto_class, save_tiny_model
from tests.support.helpers import assert_same_bits, mark_full_except, run_in_subprocess
from tests.support.models import compute_relative_error, copy_model, load_strict, read_weights, save_llama

TEXT = "The harbour was empty that morning, and the ferry had already left for the island."


def count_weight_bytes(model):
    """Excludes each packed layer's metadata, which is in the `state_dict` but takes no memory in the model."""
    state = model.state_dict()
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return sum({tensor.data_ptr(): tensor.nbytes for name, tensor in tensors.items() if name in state}.values())


def assert_matches_dequantized_model(source, directory, model_type, scheme, **options):
    report = quantize_checkpoint(source, directory / "q", scheme, **options)
    dequantize_checkpoint(directory / "q", directory / "dequantized")
    packed, dequantized = (
        load_model(directory / "q"),
        load_strict(directory / "dequantized", get_auto_class(model_type)),
    )
    assert compute_relative_error(compute_model_logits(packed), compute_model_logits(dequantized)) < (
        1e-4 if dequantized.dtype == torch.float32 else 0.03
    )
    layer_count = sum(isinstance(module, qm.QuantizedLinear) for module in packed.modules())
    assert layer_count == sum(entry["quantized"] for entry in report["tensors"].values())


@pytest.mark.parametrize("format", ["native", "compressed-tensors"])
@pytest.mark.parametrize("preset", PRESETS)
def test_packed_model_matches_for_each_preset_and_format(tmp_path, preset, format):
    assert_matches_dequantized_model(
        save_llama(tmp_path / "in", torch.float32), tmp_path, "llama", preset, format=format
    )


@pytest.mark.parametrize(
    "model_type", mark_full_except(["gpt2", "mixtral", "t5"], sorted(ARCHITECTURES.keys() - {"llama4_text"}))
)
def test_packed_model_matches_for_each_architecture(tmp_path, model_type):
    source = save_tiny_model(model_type, tmp_path / "in", torch.float32)
    assert_matches_dequantized_model(source, tmp_path, model_type, "int4,block=32", format="native")


def test_fused_experts_stay_packed(tmp_path):
    quantize_checkpoint(
        save_tiny_model("qwen3_moe", tmp_path / "in", torch.float32, fused=True),
        tmp_path / "q",
        "nvfp4",
        format="native",
    )
    dequantize_checkpoint(tmp_path / "q", tmp_path / "dequantized")
    packed = load_model(tmp_path / "q")
    assert (
        compute_relative_error(
            compute_model_logits(packed), compute_model_logits(load_strict(tmp_path / "dequantized"))
        )
        < 1e-4
    )
    assert count_weight_bytes(packed) == sum(tensor.nbytes for tensor in read_weights(tmp_path / "q").values())


def test_layers_that_float16_would_overflow_run_in_float32(tmp_path):
    assert_matches_dequantized_model(
        save_tiny_model("t5", tmp_path / "in", torch.float16), tmp_path, "t5", "int8", runtime="quantmill"
    )


def test_invalid_loads_and_save_pretrained_are_rejected(llama, tmp_path):
    with pytest.raises(qm.QuantmillError, match="not a native or compressed-tensors model"):
        load_model(llama)
    quantize_checkpoint(llama, tmp_path / "q")
    with pytest.raises(qm.QuantmillError, match="random weights"):
        load_model(tmp_path / "q").save_pretrained(tmp_path / "saved")
    with pytest.raises(qm.QuantmillError, match=r"lacks 1 weights .* model\.norm\.weight"):
        load_model(copy_model(tmp_path / "q", tmp_path / "damaged", lambda tensors: tensors.pop("model.norm.weight")))


@pytest.mark.parametrize(("model_type", "dtype"), [("mixtral", torch.bfloat16), ("t5", torch.float16)])
def test_loaded_model_torch_save_round_trip(tmp_path, model_type, dtype):
    quantize_checkpoint(save_tiny_model(model_type, tmp_path / "in", dtype), tmp_path / "q", "int8", format="native")
    model = load_model(tmp_path / "q")
    expected = compute_model_logits(model)
    torch.save(model, file := io.BytesIO())
    assert_same_bits(compute_model_logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), expected)


# The threads import transformers concurrently. The hook runs during each model's construction.
CONCURRENT_LOADS = """
import os, torch
from concurrent.futures import ThreadPoolExecutor
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars
from quantmill.checkpoint import load_model

def get_global_state():
    from transformers import PreTrainedModel
    dtypes = torch.get_default_dtype(), torch.zeros(1).dtype
    return *dtypes, PreTrainedModel.tie_weights.__name__, torch.linspace.__name__, are_progress_bars_disabled()

def record_global_state(_module, name, _submodule):
    if name == "lm_head":
        states.append(observer.submit(get_global_state).result())

states, observer, functions = [], ThreadPoolExecutor(1), (torch.get_default_dtype, torch.nn.init.normal_)
disable_progress_bars()
torch.nn.modules.module.register_module_module_registration_hook(record_global_state)
with ThreadPoolExecutor(8) as threads:
    models = list(threads.map(load_model, [os.environ["MODEL"]] * 8))
assert [*states, get_global_state()] == [(torch.float32, torch.float32, "tie_weights", "linspace", True)] * 9, states
assert (torch.get_default_dtype, torch.nn.init.normal_) == functions
expected = load_model(os.environ["MODEL"])(torch.arange(9)[None]).logits
for model in models:
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_bits(model(torch.arange(9)[None]).logits, expected)
print(len(models), expected.dtype)
"""


def test_concurrent_loads_change_no_global_state(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path / "q")
    assert run_in_subprocess(CONCURRENT_LOADS, MODEL=str(tmp_path / "q")) == "8 torch.bfloat16\n"


# Beside the usual factory functions, these use `torch.normal`, `torch.Tensor(size)` and `torch.get_default_dtype()`.
@pytest.mark.parametrize("model_type", ["gemma2", "diffllama", "imagegpt", "xglm"])
def test_loaded_tensors_equal_those_of_from_pretrained(tmp_path, model_type):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=100, intermediate_size=32, **sizes)
    transformers.AutoModel.from_config(config).bfloat16().save_pretrained(tmp_path)
    expected = transformers.AutoModel.from_pretrained(tmp_path)
    actual = load_pretrained(open_source(tmp_path), read_weights(tmp_path), torch.bfloat16)
    assert type(actual) is type(expected)
    actual_tensors, expected_tensors = (
        model.state_dict() | dict(model.named_buffers()) for model in (actual, expected)
    )
    torch.testing.assert_close(actual_tensors, expected_tensors, rtol=0, atol=0)


PEAK_MEMORY_SCRIPT = """
import re, sys, transformers
from quantmill.checkpoint import load_model
get_peak_bytes = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
load_model(sys.argv[1])
baseline_bytes = get_peak_bytes()
load_model(sys.argv[2])
print(get_peak_bytes() - baseline_bytes)
"""


@pytest.mark.parametrize("size", mark_full_except(["135M"], ["135M", "360M"]))
def test_loaded_model_memory_matches_file_size(llama, tmp_path, size):
    source = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    quantize_checkpoint(source, tmp_path / "q", method="absmax")
    dequantize_checkpoint(tmp_path / "q", tmp_path / "dequantized", dtype="float32")
    packed, dequantized = (
        load_model(tmp_path / "q"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dequantized", dtype=torch.float32),
    )
    stored_bytes = sum(
        tensor.nbytes for name, tensor in read_weights(tmp_path / "q").items() if not name.endswith("weight_shape")
    )
    assert count_weight_bytes(packed) == stored_bytes
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "q")(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        for length in (5, None):
            assert (
                compute_relative_error(
                    packed.float()(tokens[:, :length]).logits, dequantized(tokens[:, :length]).logits
                )
                < 1e-3
            )
    quantize_checkpoint(llama, tmp_path / "small")
    peak_increase = int(
        subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, tmp_path / "small", tmp_path / "q"])
    )
    assert peak_increase < 1.2 * stored_bytes
