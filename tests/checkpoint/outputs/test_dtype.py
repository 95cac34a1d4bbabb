"""The option `dtype` of a quantization job."""

import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, load_model, quantize_checkpoint
from quantmill.cli.main import app

from tests.support.helpers import make_weights
from tests.support.models import (
    assert_rejected,
    compute_logits,
    compute_relative_error,
    copy_model,
    load_strict,
    read_config,
    read_weight_files,
    read_weights,
    save_llama,
)

EMBEDDING, LAYER = "model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def float32_llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("float32"), torch.float32)


def save_t5(directory, dtype):
    config = transformers.T5Config(d_model=64, d_ff=64, d_kv=16, num_heads=4, num_layers=1, vocab_size=32)
    transformers.T5ForConditionalGeneration(config).to(dtype).save_pretrained(directory)


def get_float_dtypes(directory):
    return {tensor.dtype for tensor in read_weights(directory).values() if tensor.is_floating_point()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)])
@pytest.mark.parametrize("output_format", ["compressed-tensors", "native"])
def test_dtype_applies_to_kept_tensors_scales_and_config(float32_llama, tmp_path, dtype, output_format):
    report = quantize_checkpoint(float32_llama, output := tmp_path / "out", "int8", dtype=dtype, format=output_format)
    assert get_float_dtypes(output) == {dtype}
    assert torch.equal(read_weights(output)[EMBEDDING], read_weights(float32_llama)[EMBEDDING].to(dtype))
    assert f"torch.{read_config(output)['dtype']}" == f"torch.{report['dtype']}" == str(dtype)
    model = load_model(output) if output_format == "native" else load_strict(output)
    assert model.dtype == dtype
    assert compute_relative_error(compute_logits(model), compute_logits(load_strict(float32_llama))) < 0.03
    dequantize_checkpoint(output, tmp_path / "dequantized")
    assert get_float_dtypes(tmp_path / "dequantized") == {dtype}


def test_codes_are_computed_from_the_original_values(tmp_path):
    weights = make_weights(8, 128).float() * 1.001
    qm.save_file({"w": weights}, tmp_path / "in")
    quantize_checkpoint(tmp_path / "in", tmp_path / "out", "int8", dtype="bfloat16")
    actual, expected = qm.load_file(tmp_path / "out")["w"], qm.quantize(weights, "int8,scale=bf16", method="search")
    assert actual.dtype == torch.bfloat16
    assert torch.equal(actual.data, expected.data)
    assert torch.equal(actual.scales, expected.scales)


def test_nested_configs_get_the_dtype(llama, tmp_path):
    def build_nested_configs(dtype):
        return {
            "vision_config": {"torch_dtype": dtype, "backbone": {"model_type": "vit", "dtype": dtype}},
            "audio_config": {"dtype": None, "features": {"dtype": "int16"}},
        }

    source = copy_model(llama, tmp_path / "in", **build_nested_configs("bfloat16"))
    quantize_checkpoint(source, tmp_path / "out", dtype="float32")
    assert read_config(tmp_path / "out").items() >= build_nested_configs("float32").items()
    assert get_float_dtypes(tmp_path / "out") == {torch.float32}
    dequantize_checkpoint(tmp_path / "out", tmp_path / "dequantized", dtype="float16")
    assert read_config(tmp_path / "dequantized").items() >= build_nested_configs("float16").items()


@pytest.mark.parametrize(
    ("source_dtype", "bias_dtype"), [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)]
)
def test_integers_and_tensors_that_need_float32_are_not_narrowed(tmp_path, source_dtype, bias_dtype):
    unchanged = {
        "positions": torch.arange(70_000, 70_008),
        "mixer.A_log": torch.rand(8),
        "gate.e_score_correction_bias": torch.rand(8),
        "mlp.gate.weight": torch.rand(4, 128),
        "statistics": torch.rand(8, dtype=torch.float64),
    }
    mask = torch.tensor([0, -torch.inf], dtype=source_dtype)
    others = {"w": make_weights(64, 128).to(source_dtype), "bias": torch.rand(8), "mask": mask}
    qm.save_file(unchanged | others, tmp_path / "in")
    report = quantize_checkpoint(tmp_path / "in", tmp_path / "out", dtype="float16")
    actual = qm.load_file(tmp_path / "out")
    torch.testing.assert_close({name: actual[name] for name in unchanged}, unchanged, rtol=0, atol=0)
    torch.testing.assert_close(actual["mask"], mask.half())
    assert actual["bias"].dtype == bias_dtype
    assert "stays float32, since" in report["tensors"]["mixer.A_log"]["note"]


@pytest.mark.full
def test_a_float32_checkpoint_with_a_16_bit_config_is_converted(float32_llama, tmp_path):
    quantize_checkpoint(copy_model(float32_llama, tmp_path / "in", dtype="bfloat16"), tmp_path / "out", dtype="bf16")
    assert get_float_dtypes(tmp_path / "out") == {torch.bfloat16}


@pytest.mark.parametrize("name", [EMBEDDING, LAYER])
def test_overflow_is_an_error_that_names_the_tensor(llama, tmp_path, name):
    source = copy_model(llama, tmp_path / "in", lambda tensors: tensors[name][3, 5].fill_(-(2.0**17)))
    message = f"'{name}' has the value -131072, which overflows dtype float16"
    assert_rejected(message, tmp_path, source, tmp_path / "out", "int8", dtype="float16")
    if name == LAYER:
        quantize_checkpoint(source, output := tmp_path / "out", "int8")
        message = f"'{name}' has the value .* overflows dtype float16"
        assert_rejected(message, tmp_path, output, tmp_path / "float16", job=dequantize_checkpoint, dtype="float16")


def test_schemes_that_fix_the_load_dtype_accept_only_that_dtype(float32_llama, tmp_path):
    output = tmp_path / "out"
    assert_rejected("transformers needs bfloat16", tmp_path, float32_llama, output, "mxfp4", dtype="float16")
    assert_rejected("float dtype 'int8'", tmp_path, float32_llama, output, dtype="int8")
    quantize_checkpoint(float32_llama, output, "mxfp4", dtype="bfloat16", method="absmax")
    assert get_float_dtypes(output) == {torch.bfloat16}


@pytest.mark.full
def test_a_job_with_another_dtype_does_not_resume(float32_llama, tmp_path):
    def interrupt_job(done_bytes, total_bytes):
        if done_bytes > 0.7 * total_bytes:
            raise KeyboardInterrupt

    options = {"scheme": "int8", "shard_bytes": 100_000}
    quantize_checkpoint(float32_llama, tmp_path / "expected", dtype="float16", **options)
    for first_dtype in ("bfloat16", "float16"):
        with pytest.raises(KeyboardInterrupt):
            quantize_checkpoint(
                float32_llama, tmp_path / first_dtype, dtype=first_dtype, progress=interrupt_job, **options
            )
        report = quantize_checkpoint(float32_llama, tmp_path / first_dtype, dtype=torch.float16, **options)
        assert bool(report["resumed_shards"]) == (first_dtype == "float16")
        assert read_weight_files(tmp_path / first_dtype) == read_weight_files(tmp_path / "expected")


@pytest.mark.full
def test_calibrated_job_applies_the_dtype(float32_llama, tmp_path):
    quantize_checkpoint(float32_llama, output := tmp_path / "out", "int8", method="calibrated", dtype="float16")
    assert get_float_dtypes(output) == {torch.float16}
    assert compute_relative_error(*(compute_logits(load_strict(path)) for path in (output, float32_llama))) < 0.03


def test_command_accepts_dtype(float32_llama, tmp_path):
    arguments = ["quantize", str(float32_llama), str(tmp_path / "out"), "--dtype", "bfloat16", "--json"]
    assert json.loads(CliRunner().invoke(app, arguments).stdout)["dtype"] == "bfloat16"
    assert get_float_dtypes(tmp_path / "out") == {torch.bfloat16}


@pytest.mark.full
def test_tensors_that_the_model_class_loads_in_float32_are_not_narrowed(tmp_path):
    save_t5(tmp_path / "in", torch.float32)
    report = quantize_checkpoint(
        tmp_path / "in", tmp_path / "out", "int8", dtype="float16", keep="*.wo", format="native"
    )
    float32_names = [name for name, tensor in report["tensors"].items() if tensor["stored_as"] == "float32"]
    assert [name.split(".")[-2] for name in float32_names] == ["wo", "wo"]


@pytest.mark.full
def test_a_model_that_overflows_in_float16_is_written_in_bfloat16_for_transformers(tmp_path):
    save_t5(source := tmp_path / "in", torch.float16)
    assert_rejected("transformers needs bfloat16", tmp_path, source, tmp_path / "out", "int8", dtype="float16")
    quantize_checkpoint(source, tmp_path / "out", "int8")
    assert load_strict(tmp_path / "out", transformers.T5ForConditionalGeneration).dtype == torch.bfloat16
