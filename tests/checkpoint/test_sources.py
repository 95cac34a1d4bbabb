"""Each kind of source gives the same output as its safetensors equivalent, or a descriptive error."""

import json
import os
import shutil

import huggingface_hub
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, quantize_checkpoint
from quantmill.checkpoint.sources.source import open_source
from quantmill.checkpoint.storage.chunking import Region
from quantmill.checkpoint.storage.pickle_reader import read_pickled_tensors
from quantmill.checkpoint.storage.tensor_io import TensorFiles

from tests.support.architectures import save_tiny_model
from tests.support.helpers import assert_same_bits, assert_same_quantized, make_weights
from tests.support.models import (
    assert_rejected,
    copy_model,
    load_strict,
    read_config,
    read_weight_files,
    read_weights,
    save_llama,
)

Q_PROJ, EMBEDDING = "model.layers.1.self_attn.q_proj.weight", "model.embed_tokens.weight"


def assert_same_output(source, reference, directory, scheme="nvfp4", **options):
    report = quantize_checkpoint(source, directory / "actual", scheme, **options)
    quantize_checkpoint(reference, directory / "expected", scheme, **options)
    assert read_weight_files(directory / "actual") == read_weight_files(directory / "expected")
    assert read_config(directory / "actual") == read_config(directory / "expected")
    return report


def copy_as_pickle(source, directory, tensors=None, **options):
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tensors or read_weights(source), directory / "pytorch_model.bin", **options)
    return directory


def test_pickled_weights_with_views_and_shared_storage(llama, tmp_path):
    tensors = read_weights(llama)
    tensors["lm_head.weight"] = tensors[EMBEDDING]
    views = [
        lambda w: w.T.contiguous().T,
        lambda w: w.repeat_interleave(2, 0)[::2],
        lambda w: torch.cat([w.new_zeros(3), w.flatten()])[3:].view(w.shape),
        torch.nn.Parameter,
    ]
    for name, view in zip((name for name in tensors if "_proj" in name), views, strict=False):
        tensors[name] = view(tensors[name])
    source = copy_as_pickle(llama, tmp_path / "in", tensors)
    assert_same_output(source, llama, tmp_path)
    assert_rejected("pickles are not read here", tmp_path, source, tmp_path / "out", allow_pickle=False)
    file = source / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:-1000])
    assert_rejected(r"pytorch_model\.bin is truncated", tmp_path, source, tmp_path / "out")


@settings(max_examples=60)
@given(st.data())
def test_read_region_of_any_pickled_view(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    strides = [data.draw(st.integers(0, 12)) for _ in shape]
    view = torch.arange(200.0).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    start = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    size = tuple(data.draw(st.integers(1, length - offset)) for length, offset in zip(shape, start, strict=True))
    torch.save({"w": view}, path := tmp_path_factory.getbasetemp() / "view.bin")
    with TensorFiles() as files:
        actual = files.read_region(read_pickled_tensors(path)["w"], Region(start, size), torch.empty(size))
    assert torch.equal(
        actual, view[tuple(slice(offset, offset + length) for offset, length in zip(start, size, strict=True))]
    )


@pytest.mark.parametrize("scheme", ["nvfp4", "int8", "fp8-block"])
def test_transposed_multi_chunk_experts_round_trip(tmp_path, scheme):
    (source := tmp_path / "in").mkdir()
    (source / "config.json").write_text('{"model_type": "llama4_text"}')
    gate_up, down = make_weights(2, 2304, 1280), make_weights(2, 640, 2304, seed=1)
    save_file({"a.experts.gate_up_proj": gate_up, "a.experts.down_proj": down}, source / "model.safetensors")
    quantize_checkpoint(source, tmp_path / "q", scheme, method="absmax")
    dequantize_checkpoint(tmp_path / "q", tmp_path / "dequantized")
    dequantized = read_weights(tmp_path / "dequantized")
    for name, fused in (("a.experts.gate_up_proj", gate_up), ("a.experts.down_proj", down)):
        expected = torch.stack([qm.dequantize(qm.quantize(expert.T, scheme)).T for expert in fused])
        torch.testing.assert_close(dequantized[name], expected, rtol=2**-7 if scheme == "nvfp4" else 0, atol=0)


def test_sharded_pickles(llama, tmp_path):
    source, tensors = copy_as_pickle(llama, tmp_path / "in"), read_weights(llama)
    (source / "pytorch_model.bin").unlink()
    index = {name: f"part-{tensor_index % 2}.bin" for tensor_index, name in enumerate(tensors)}
    for shard in set(index.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if index[name] == shard}, source / shard)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    assert_same_output(source, llama, tmp_path)


def test_non_zip_pickle_is_rejected_until_converted(llama, tmp_path):
    source = copy_as_pickle(llama, tmp_path / "in", _use_new_zipfile_serialization=False)
    assert_rejected(r"pytorch_model\.bin is a pickle in the non-zip format", tmp_path, source, tmp_path / "out")
    path = source / "pytorch_model.bin"
    torch.save(torch.load(path, weights_only=False), path)
    assert_same_output(source, llama, tmp_path)


def test_pickle_with_code_execution_payload_is_rejected(llama, tmp_path):
    class CodeExecutionPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = copy_as_pickle(llama, tmp_path / "in", {"w": CodeExecutionPayload()})
    assert_rejected("objects other than tensors", tmp_path, source, tmp_path / "out")


def test_remote_code_is_copied_and_never_executed(llama, tmp_path):
    source = copy_model(llama, tmp_path / "in", auto_map={"AutoConfig": "custom.Config"})
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    quantize_checkpoint(source, tmp_path / "out")
    assert ((tmp_path / "out/custom.py").exists(), (tmp_path / "ran").exists()) == (True, False)


def to_fp8(tensors, block, dequantized):
    """Implemented in torch, so that it shares no code with the reader."""
    for name in [name for name in tensors if "_proj" in name]:
        weight = tensors[name].float()
        grid = [-(-size // block) for size in weight.shape[-2:]] if block else []
        scales = (1 + torch.rand([*weight.shape[:-2], *grid] if block else [])) * weight.abs().max() / 448
        element_scales = scales.repeat_interleave(block, -1).repeat_interleave(block, -2) if block else scales
        element_scales = element_scales[..., : weight.shape[-2], : weight.shape[-1]] if block else element_scales
        tensors[name], tensors[f"{name}_scale_inv"] = (weight / element_scales).to(torch.float8_e4m3fn), scales
        dequantized[name] = (tensors[name].float() * element_scales).bfloat16()


@pytest.mark.parametrize(
    ("model", "block"), [("llama", 128), ("llama", 48), ("llama", None), ("qwen3_moe", 48), ("llama4_text", 128)]
)
def test_fp8_source_is_dequantized_before_quantization(tmp_path, model, block):
    original, dequantized = save_tiny_model(model, tmp_path / "original", fused=True), {}
    declared = {"quant_method": "fp8", "weight_block_size": block and [block, block]}
    source = copy_model(
        original, tmp_path / "in", lambda tensors: to_fp8(tensors, block, dequantized), quantization_config=declared
    )
    reference = copy_model(original, tmp_path / "reference", lambda tensors: tensors.update(dequantized))
    assert "FP8" in assert_same_output(source, reference, tmp_path, runtime="vllm", keep=["*.0.self_attn"])["notes"][0]
    dequantize_checkpoint(source, tmp_path / "dequantized")
    assert read_config(tmp_path / "dequantized") == read_config(reference)
    for name, expected in dequantized.items():
        assert_same_bits(read_weights(tmp_path / "dequantized")[name], expected)


def test_fp8_tiles_that_span_chunk_boundaries(tmp_path):
    tensors, dequantized = {"up_proj.weight": make_weights(300, 9000)}, {}
    to_fp8(tensors, 128, dequantized)
    save_file(tensors, tmp_path / "in")
    quantize_checkpoint(tmp_path / "in", tmp_path / "out", "nvfp4", method="absmax")
    # A file with no other weights takes its dtype from the scales.
    scales = tensors["up_proj.weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)[:300, :9000]
    expected = qm.quantize(tensors["up_proj.weight"].float() * scales, "nvfp4")
    assert_same_quantized(qm.load_file(tmp_path / "out")["up_proj.weight"], expected)


@pytest.mark.parametrize("scales", [None, torch.ones(3, 3)])
def test_fp8_weights_without_matching_scales_are_rejected(llama, tmp_path, scales):
    def convert_to_fp8(tensors):
        tensors[Q_PROJ] = tensors[Q_PROJ].to(torch.float8_e4m3fn)
        tensors |= {} if scales is None else {f"{Q_PROJ}_scale_inv": scales}

    assert_rejected(
        f"FP8 weights without.*{Q_PROJ}", tmp_path, copy_model(llama, tmp_path / "in", convert_to_fp8), tmp_path / "q"
    )


@pytest.mark.parametrize(
    ("added", "config", "format"),
    [
        ({Q_PROJ: torch.ones(192, 24).int()}, {"quantization_config": {"quant_method": "awq"}}, "awq"),
        (
            {Q_PROJ: torch.ones(192, 1).byte()},
            {"text_config": {"quantization_config": {"quant_method": "bitsandbytes"}}},
            "bitsandbytes",
        ),
        ({"model.layers.0.mlp.up_proj.qweight": torch.ones(4, 4).int()}, {}, "GPTQ or AWQ"),
        ({Q_PROJ: torch.ones(192, 192, dtype=torch.int8)}, {}, "integer codes"),
    ],
)
def test_other_quantized_sources_are_rejected_with_their_format(llama, tmp_path, added, config, format):
    source = copy_model(llama, tmp_path / "in", lambda tensors: tensors.update(added), **config)
    assert_rejected(f"already quantized, with {format}", tmp_path, source, tmp_path / "out")


def test_a_tied_head_on_disk_is_stored_once_and_stays_tied(llama, tmp_path):
    source = copy_model(
        llama, tmp_path / "in", lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING].clone()})
    )
    assert "lm_head.weight is a copy" in assert_same_output(source, llama, tmp_path)["notes"][0]
    model = load_strict(tmp_path / "actual")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(("is_tied", "last_value"), [(True, 1.0), (False, None)])
def test_a_head_that_differs_or_is_not_tied_is_kept(llama, tmp_path, is_tied, last_value):
    head = read_weights(llama)[EMBEDDING].clone()
    head[-1, -1] = last_value or head[-1, -1]
    source = copy_model(
        llama, tmp_path / "in", lambda tensors: tensors.update({"lm_head.weight": head}), tie_word_embeddings=is_tied
    )
    quantize_checkpoint(source, tmp_path / "out")
    assert_same_bits(read_weights(tmp_path / "out")["lm_head.weight"], head)


@pytest.fixture
def sharded_model(tmp_path):
    return save_llama(tmp_path / "in", max_shard_size="200kB")


def test_only_indexed_shards_are_read(llama, sharded_model, tmp_path):
    save_file({Q_PROJ: torch.full((192, 192), torch.nan)}, sharded_model / "consolidated.safetensors")
    assert_same_output(sharded_model, llama, tmp_path)


def test_all_missing_and_truncated_shards_are_reported_together(sharded_model, tmp_path):
    first, _, third, *_ = sorted(sharded_model.glob("*.safetensors"))
    first.unlink()
    third.write_bytes(third.read_bytes()[:-1])
    assert_rejected(
        f"{first.name}: No such file.*\n.*{third.name} is truncated", tmp_path, sharded_model, tmp_path / "out"
    )


@pytest.mark.parametrize("outside", ["../other.safetensors", "{directory}/other.safetensors"])
def test_index_cannot_reference_files_outside_its_directory(sharded_model, tmp_path, outside):
    save_file({"w": make_weights(2, 2)}, tmp_path / "other.safetensors")
    index = {"weight_map": {"w": outside.format(directory=tmp_path)}}
    (sharded_model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_rejected("outside its directory", tmp_path, sharded_model, tmp_path / "out")


def test_directory_of_symlinks_into_a_cache(llama, sharded_model, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in sharded_model.iterdir():
        (snapshot / file.name).symlink_to(f"../in/{file.name}")
    assert_same_output(snapshot, llama, tmp_path)
    assert not any(file.is_symlink() for file in (tmp_path / "actual").iterdir())


def test_unreadable_path_is_not_treated_as_a_hub_id(llama, tmp_path, monkeypatch):
    shutil.copytree(llama, tmp_path / "models/llama")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").chmod(0)
    user_id = os.geteuid()
    # Root ignores permissions.
    os.seteuid(user_id or 65534)
    try:
        with pytest.raises(qm.QuantmillError, match=r"cannot read .*models/llama: Permission denied"):
            open_source("models/llama", allow_hub=False)
    finally:
        os.seteuid(user_id)
        (tmp_path / "models").chmod(0o700)


def test_hub_id_with_revision_downloads_only_required_files():
    source = open_source("openai/whisper-tiny@main")
    assert (
        source.revision == huggingface_hub.snapshot_download("openai/whisper-tiny", allow_patterns="config.json")[-40:]
    )
    assert open_source(f"openai/whisper-tiny@{source.revision}").tensors == source.tensors
    assert [file.name for file in source.path.iterdir() if file.stat().st_size > 10e6] == ["model.safetensors"]
    with pytest.raises(qm.QuantmillError, match="Hub downloads are disabled"):
        open_source("openai/whisper-tiny", allow_hub=False)


@pytest.mark.parametrize(("name", "format_name"), [("q_weight", "EXL2"), ("attn.W_q", "HQQ"), ("qweight", "GPTQ")])
def test_a_tensor_name_identifies_a_format_only_with_a_code_dtype(tmp_path, name, format_name):
    qm.save_file({name: torch.randn(8, 128)}, tmp_path / "float")
    quantize_checkpoint(tmp_path / "float", tmp_path / "out")
    qm.save_file({name: torch.ones(8, 128, dtype=torch.int32)}, tmp_path / "codes")
    with pytest.raises(qm.QuantmillError, match=f"already quantized, with {format_name}"):
        quantize_checkpoint(tmp_path / "codes", tmp_path / "rejected")
