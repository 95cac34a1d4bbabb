"""Job planning, input validation and the files of an output."""

import json
import sys

import pytest
import torch

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, inspect_checkpoint, plan_checkpoint, quantize_checkpoint
from quantmill.checkpoint.publishing.report import JobReport

from tests.support.architectures import save_tiny_model
from tests.support.helpers import make_weights
from tests.support.models import assert_rejected, copy_model, read_config, read_weights, save_llama

Q_PROJ, DOWN_PROJ = "model.layers.1.self_attn.q_proj.weight", "model.layers.1.mlp.down_proj.weight"


def plan_tensors(source, scheme="int4", **options):
    return JobReport(plan_checkpoint(source, scheme, **options), "cpu").to_dict()["tensors"]


def test_int4_preset_reduces_block_size_only_for_indivisible_layers(llama):
    plan = plan_tensors(llama)
    assert plan[DOWN_PROJ]["stored_as"].startswith("q4f,block=128,")
    assert plan[Q_PROJ]["stored_as"].startswith("q4f,block=64,")
    assert plan[Q_PROJ]["note"] == "block 64, since 128 does not divide 192 inputs"
    assert plan["model.embed_tokens.weight"]["note"] == "an embedding"
    assert plan["model.norm.weight"]["note"] == "a norm"


def test_indivisible_layer_is_kept_for_preset_and_rejected_for_explicit_block(tmp_path):
    source = save_llama(tmp_path, hidden_size=384, intermediate_size=4304)
    assert plan_tensors(source)[DOWN_PROJ]["note"] == "no block that loaders take divides 4304 inputs"
    assert plan_tensors(source, format="native")[DOWN_PROJ]["quantized"]
    for explicit in ("int4,block=128", qm.Scheme.parse("int4")):
        with pytest.raises(
            qm.QuantmillError, match=r"does not divide 4304.*layers\.0\.mlp\.down.*layers\.1\.mlp\.down"
        ):
            plan_tensors(source, explicit)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, "f16"), (torch.float32, "f32")])
def test_preset_float_scales_use_model_dtype(tmp_path, dtype, scale):
    source = save_llama(tmp_path, dtype)
    assert f"scale={scale}" in plan_tensors(source, "int4,block=32")[Q_PROJ]["stored_as"]
    assert "scale=bf16" in plan_tensors(source, "int4,scale=bf16", format="native")[Q_PROJ]["stored_as"]
    assert "now says bfloat16" in plan_checkpoint(source, "mxfp4").notes[0]


def test_only_configs_tokenizer_templates_and_licence_are_copied(llama, tmp_path):
    source = copy_model(llama, tmp_path / "in")
    copied_names = [
        "LICENSE",
        "tokenizer.json",
        "tokenizer.model",
        "chat_template.jinja",
        "additional_chat_templates/a.jinja",
        "1_Pooling/config.json",
    ]
    for name in [
        *copied_names,
        ".env",
        "optimizer.pt",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "onnx/config.json",
        "hf_quant_config.json",
        "1_run/credentials.json",
        "x_tokenizer/hf_token.txt",
        "2_secrets/a.json",
    ]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    quantize_checkpoint(source, tmp_path / "out")
    manifest = (tmp_path / "out/quantmill.json").read_text()
    assert json.loads(manifest)["files"] == sorted(
        [*copied_names, "README.md", "config.json", "generation_config.json", "model.safetensors", "quantmill.html"]
    )
    assert [(tmp_path / "out" / name).read_text() for name in copied_names] == copied_names
    assert str(tmp_path) not in manifest
    assert read_config(source).items() < read_config(tmp_path / "out").items()


def test_output_is_independent_of_backend_and_source_sharding(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path / "a", "nvfp4")
    quantize_checkpoint(
        save_llama(tmp_path / "in", max_shard_size="80kB"), tmp_path / "b", "nvfp4", backend="reference"
    )
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_report_and_progress_match_output(llama, tmp_path):
    progress_calls = []
    report = quantize_checkpoint(llama, tmp_path / "out", "nvfp4", progress=lambda *state: progress_calls.append(state))
    assert report["output_bytes"] == sum(tensor.nbytes for tensor in read_weights(tmp_path / "out").values())
    assert report["bits_per_quantized_weight"] == pytest.approx(4.5, abs=0.01)
    assert report["kernels"] == ["numba/vector"]
    assert progress_calls == sorted(progress_calls)
    assert (progress_calls[0][0], progress_calls[-1][0]) == (0, progress_calls[-1][1])
    inspected = inspect_checkpoint(tmp_path / "out")
    assert (inspected["format"], inspected["bytes"]) == ("compressed-tensors", report["output_bytes"])
    assert inspected["tensors"][Q_PROJ]["scheme"] == str(qm.Scheme.parse("nvfp4"))


def test_single_file_source_produces_native_file(tmp_path):
    tensors = {
        "w": make_weights(8, 128),
        "embed.weight": make_weights(8, 128),
        "b": make_weights(8),
        "ids": torch.ones(2, 2).int(),
    }
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3), "flags": torch.ones(3, dtype=torch.bool)}
    qm.save_file(tensors, tmp_path / "in.safetensors")
    quantize_checkpoint(tmp_path / "in.safetensors", f"{tmp_path}/directory/")
    loaded = qm.load_file(tmp_path / "directory/in.safetensors")
    assert [name for name, value in loaded.items() if isinstance(value, qm.QuantizedTensor)] == ["w"]
    assert loaded.keys() == tensors.keys()
    assert all(torch.equal(loaded[name], tensors[name]) for name in tensors.keys() - {"w"})


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
@pytest.mark.parametrize(("name", "value"), [(Q_PROJ, "nan"), (Q_PROJ, "inf"), ("model.embed_tokens.weight", "nan")])
def test_non_finite_weight_is_rejected_without_output(llama, tmp_path, scheme, name, value):
    source = copy_model(llama, tmp_path / "in", lambda tensors: tensors[name][3, 5].fill_(float(value)))
    assert_rejected(
        rf"tensor '{name}': found {value} at index \[3, 5\]", tmp_path, source, tmp_path / "new/out", scheme
    )


def test_error_names_truncated_or_missing_shard(tmp_path):
    source = save_llama(tmp_path / "in", max_shard_size="400kB")
    shard = sorted(source.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_rejected(f"{shard.name} is truncated", tmp_path, source, tmp_path / "out")
    shard.unlink()
    assert_rejected(f"{shard.name}: No such file", tmp_path, source, tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int5"}, "unknown scheme 'int5'"),
        ({"scheme": "e5m2"}, "use --format native"),
        ({"scheme": "int4,scale=f16"}, "loaders would round f16 scales"),
        ({"format": "gguf"}, "unknown format"),
        ({"device": "cuda:99"}, "absent device"),
        ({"keep": ["*"]}, "nothing in .* would be quantized"),
        ({"keep": ["*.qproj.*"]}, "matches no tensor"),
    ],
)
def test_invalid_options_are_rejected(llama, tmp_path, options, message):
    assert_rejected(message, tmp_path, llama, tmp_path / "out", **options)


def test_quantized_source_is_rejected_with_format_name(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path / "q")
    assert_rejected("already quantized, with compressed-tensors", tmp_path, tmp_path / "q", tmp_path / "out")
    codes = {"model.layers.0.mlp.up_proj.qweight": torch.zeros(24, 256, dtype=torch.int32)}
    gptq = copy_model(
        llama, tmp_path / "gptq", lambda tensors: tensors.update(codes), quantization_config={"quant_method": "gptq"}
    )
    assert_rejected("already quantized, with gptq", tmp_path, gptq, tmp_path / "out")
    assert_rejected("holds no quantized tensor", tmp_path, llama, tmp_path / "out", job=dequantize_checkpoint)


def test_output_that_contains_source_is_rejected(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path / "q")
    (tmp_path / "link").symlink_to(tmp_path / "q")
    for output in (tmp_path / "q", tmp_path / "link", tmp_path / "q/../q", tmp_path):
        assert_rejected(
            "(is|contains) the source", tmp_path, tmp_path / "q", output, job=dequantize_checkpoint, overwrite=True
        )


def test_overwrite_replaces_only_files_in_manifest(llama, tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    quantize_checkpoint(llama, output, shard_bytes=100_000)
    assert_rejected("pass --overwrite", tmp_path, llama, output)
    quantize_checkpoint(llama, output, "fp8", overwrite=True)
    assert [file.name for file in output.glob("*.safetensors*")] == ["model.safetensors"]
    assert list(tmp_path.iterdir()) == [output]
    (output / "notes.txt").write_text("mine")
    assert_rejected(r"notes\.txt was not written by quantmill", tmp_path, llama, output, overwrite=True)
    (output / "quantmill.json").unlink()
    assert_rejected("not an output of quantmill", tmp_path, llama, output, overwrite=True)


def test_output_is_absent_and_locked_until_complete(llama, tmp_path):
    output_existence = []

    def check_lock(done, _):
        if done and not output_existence:
            output_existence.append((tmp_path / "out").exists())
            with pytest.raises(qm.QuantmillError, match="another run is writing"):
                quantize_checkpoint(llama, tmp_path / "out")

    quantize_checkpoint(llama, tmp_path / "out", progress=check_lock)
    assert output_existence == [False]
    assert Q_PROJ + "_packed" in read_weights(tmp_path / "out")


def test_overwrite_rejects_edited_model_card(llama, tmp_path):
    (copy_model(llama, tmp_path / "in") / "README.md").write_text("theirs")
    quantize_checkpoint(tmp_path / "in", tmp_path / "out")
    (tmp_path / "out/README.md").write_text("my own")
    assert_rejected(r"README\.md was edited", tmp_path, tmp_path / "in", tmp_path / "out", overwrite=True)


def test_excluded_files_are_reported_and_transformers_weights_key_is_removed(llama, tmp_path):
    source = copy_model(llama, tmp_path / "in", transformers_weights="model.safetensors")
    for name in ("adapter_config.json", "adapter_model.safetensors", "hf_token.txt", "optimizer.pt", "vocab.bpe"):
        (source / name).write_text("x")
    excluded_files = quantize_checkpoint(source, tmp_path / "out", keep="lm_head", adapter="none")["excluded_files"]
    assert excluded_files == ["adapter_config.json", "adapter_model.safetensors", "hf_token.txt", "optimizer.pt"]
    assert (tmp_path / "out/vocab.bpe").exists()
    assert "transformers_weights" not in read_config(tmp_path / "out")
    other = copy_model(llama, tmp_path / "other", transformers_weights="tuned.safetensors")
    assert_rejected("transformers_weights='tuned", tmp_path, other, tmp_path / "rejected")


@pytest.mark.parametrize(
    ("options", "message"), [({"shard_size": 5}, "mean 'shard_bytes'"), ({"keep": [3]}, "takes string patterns")]
)
def test_error_names_invalid_keyword(llama, tmp_path, options, message):
    assert_rejected(message, tmp_path, llama, tmp_path / "out", **options)


def test_dequantize_error_names_unknown_keyword(llama, tmp_path):
    assert_rejected("mean 'backend'", tmp_path, llama, tmp_path / "out", job=dequantize_checkpoint, backnd="numba")


def test_plan_reports_unmet_calibration_requirements(llama, tmp_path, monkeypatch):
    source = save_tiny_model("llama4_text", tmp_path / "in")
    for keep in ([], ["*.experts.*"]):
        with pytest.raises(qm.QuantmillError, match="experts individually; use `search`"):
            plan_checkpoint(source, method="calibrated", runtime="vllm", keep=keep)
    assert plan_checkpoint(source, method="calibrated", format="native").method == "calibrated"
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(qm.QuantmillError, match="`calibrated` needs transformers"):
        plan_checkpoint(llama, method="calibrated")
