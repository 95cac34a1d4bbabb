"""Streaming produces the same bytes as in-memory quantization, in bounded memory."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, quantize_checkpoint
from quantmill.ops.files.safetensors_header import TensorSpec, build_header

from tests.support.helpers import assert_same_bits, assert_same_quantized, make_weights, mark_full_except
from tests.support.models import compute_relative_error, read_weights, write_files
from tests.support.strategies import draw_problem


def assert_streaming_matches_in_memory(x, scheme, directory):
    qm.save_file({"w": x}, directory / "in")
    quantize_checkpoint(directory / "in", directory / "absmax", scheme, method="absmax")
    assert_same_quantized(qm.load_file(directory / "absmax")["w"], qm.quantize(x, scheme))
    report = quantize_checkpoint(directory / "in", directory / "q", scheme)
    expected = qm.quantize(x, scheme, "search")
    assert_same_quantized(qm.load_file(directory / "q")["w"], expected)
    dequantize_checkpoint(directory / "q", directory / "out")
    assert_same_bits(qm.load_file(directory / "out")["w"], qm.dequantize(expected))
    if x.any():
        assert report["relative_error"] == pytest.approx(compute_relative_error(qm.dequantize(expected), x), rel=1e-5)


@settings(max_examples=40)
@given(draw_problem(min_size=1).filter(lambda problem: problem[0].ndim > 1), st.sampled_from([2, 9, 40]))
def test_streaming_matches_in_memory_for_any_scheme_and_chunk_size(problem, chunk_count):
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("quantmill.checkpoint.storage.tensor_reader.CHUNK_ELEMENTS", problem[0].numel() // chunk_count + 1),
    ):
        assert_streaming_matches_in_memory(*problem, Path(directory))


@pytest.mark.parametrize(
    ("shape", "scheme"),
    [
        ((1500, 2049), "nvfp4"),
        ((1500, 2049), "q8s"),
        ((1500, 2049), "q4s,block=-1x1,packed_dim=1"),
        ((200, 20_000), "fp8-block"),
        ((2, 2_500_001), "int8"),
    ],
)
def test_streaming_matches_in_memory_for_multi_chunk_tensors(tmp_path, shape, scheme):
    assert_streaming_matches_in_memory(make_weights(*shape), qm.Scheme.parse(scheme), tmp_path)


@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4", "q8s"])
def test_error_has_tensor_index_of_first_nan(tmp_path, scheme):
    x = make_weights(200, 20_000)
    x[130, 19_000] = x[131, 5] = float("nan")
    qm.save_file({"w": x}, tmp_path / "in")
    with pytest.raises(qm.QuantmillError, match=r"tensor 'w': found nan at index \[130, 19000\]"):
        quantize_checkpoint(tmp_path / "in", tmp_path / "out", scheme)


def write_large_file(path, specs):
    encoded, header = build_header(specs, {})
    chunk = make_weights(1 << 22).view(torch.uint8).numpy().tobytes()
    with path.open("wb") as file:
        file.write(encoded)
        while file.tell() < header.file_size:
            file.write(chunk[: header.file_size - file.tell()])


MEASURE_MEMORY_SCRIPT = """
import json, re, sys
from quantmill.checkpoint import dequantize_checkpoint, quantize_checkpoint
get_peak_memory = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
idle = get_peak_memory()
quantize_checkpoint("in", "q", sys.argv[1], backend=sys.argv[2])
dequantize_checkpoint("q", "out", backend=sys.argv[2])
print(json.dumps(get_peak_memory() - idle))
"""


def measure_memory_growth(directory, scheme, backend="numba"):
    """Returns the increase in peak resident memory, which includes mapped pages."""
    return json.loads(
        subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY_SCRIPT, scheme, backend], cwd=directory)
    )


@pytest.mark.parametrize(
    ("shape", "scheme", "backend"),
    [
        ((80_000, 4096), "nvfp4", "numba"),
        pytest.param((80_000, 4096), "int4", "reference", marks=pytest.mark.full),
        pytest.param((1, 1_200_000_000), "int8", "numba", marks=pytest.mark.full),
        pytest.param((150_000, 4096), "q4s,block=-1x1", "numba", marks=pytest.mark.full),
        pytest.param((2, 200_000_000), "q8s,block=2x1", "numba", marks=pytest.mark.full),
    ],
)
def test_memory_is_bounded_for_large_tensors(tmp_path, shape, scheme, backend):
    write_large_file(tmp_path / "in", {"w": TensorSpec(torch.bfloat16, shape)})
    memory_growth = measure_memory_growth(tmp_path, scheme, backend)
    for file in tmp_path.iterdir():
        file.unlink()
    assert memory_growth < 512e6


def write_large_pickle(directory):
    torch.save({"a.q_proj.weight": make_weights(64, 4096).repeat(1200, 1)}, directory / "pytorch_model.bin")


def write_large_view(directory):
    tensors = {"a.q_proj.weight": make_weights(64, 4096).repeat(1200, 1).T}
    torch.save(tensors, directory / "pytorch_model.bin")


def write_large_fp8(directory):
    codes = make_weights(64, 8192, scale=50).to(torch.float8_e4m3fn).view(torch.uint8).repeat(1200, 1)
    tensors = {"a.q_proj.weight": codes.view(torch.float8_e4m3fn), "a.q_proj.weight_scale_inv": torch.ones(600, 64)}
    qm.save_file(tensors, directory / "model.safetensors")


def write_large_experts(directory):
    shapes = {"a.experts.gate_up_proj": (2, 8192, 20_480), "a.experts.down_proj": (2, 10_240, 8192)}
    write_large_file(
        directory / "model.safetensors", {name: TensorSpec(torch.bfloat16, shape) for name, shape in shapes.items()}
    )


@pytest.mark.full
@pytest.mark.parametrize("write", [write_large_pickle, write_large_view, write_large_fp8, write_large_experts])
def test_memory_is_bounded_for_each_source_type(tmp_path, write):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/config.json").write_text('{"model_type": "llama4_text", "dtype": "bfloat16"}')
    write(tmp_path / "in")
    memory_growth = measure_memory_growth(tmp_path, "int4")
    shutil.rmtree(tmp_path)
    assert memory_growth < 512e6


@pytest.mark.parametrize("shard_count", mark_full_except([150], [150, 1353]))
def test_more_shards_than_file_descriptors(tmp_path, shard_count):
    tensors = {f"layers.{index}.q_proj.weight": make_weights(4, 128, seed=index) for index in range(shard_count)}
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    write_files(tmp_path / "in", {"config.json": {"model_type": "llama"}, "model.safetensors.index.json": index})
    for name, tensor in tensors.items():
        qm.save_file({name: tensor}, tmp_path / f"in/{name}.safetensors")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100, limits[1]))  # noqa: PTH208
    try:
        assert len(quantize_checkpoint(tmp_path / "in", tmp_path / "q")["shards"]) == 1
        report = quantize_checkpoint(tmp_path / "in", tmp_path / "q", shard_bytes=1, overwrite=True)
        assert len(report["shards"]) == shard_count
        quantize_checkpoint(tmp_path / "in", tmp_path / "q", shard_bytes=1, overwrite=True, dry_run=True)
        dequantize_checkpoint(tmp_path / "q", tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    dequantized = read_weights(tmp_path / "out")
    for name, tensor in tensors.items():
        assert_same_bits(dequantized[name], qm.dequantize(qm.quantize(tensor, "int4", "search")))


def test_output_is_independent_of_thread_count(tmp_path):
    qm.save_file({"w": make_weights(2100, 2048)}, tmp_path / "in")
    original_thread_count = torch.get_num_threads()
    try:
        for thread_count in (1, 6):
            torch.set_num_threads(thread_count)
            quantize_checkpoint(tmp_path / "in", tmp_path / str(thread_count), "nvfp4")
    finally:
        torch.set_num_threads(original_thread_count)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "6").read_bytes()
