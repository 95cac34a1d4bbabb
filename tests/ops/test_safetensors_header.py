"""Tests that a valid safetensors file loads or is rejected as unsupported, and is never reported as corrupt."""

import json

import pytest
import safetensors
import torch

import quantmill as qm


def write_file(path, dtype, shape, data, prefix=b""):
    header = prefix + json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    assert safetensors.deserialize(path.read_bytes())[0][1]["data"] == data
    return path


@pytest.mark.parametrize("prefix", [b" ", b"\n\t\r "])
def test_header_may_start_with_whitespace(tmp_path, prefix):
    assert qm.load_file(write_file(tmp_path / "f", "U8", [2], b"\1\2", prefix))["w"].tolist() == [1, 2]


def test_text_with_a_space_after_eight_bytes_is_not_safetensors(tmp_path):
    (tmp_path / "f").write_text("Untitled document")
    with pytest.raises(qm.QuantmillError, match="not in the safetensors format"):
        qm.load_file(tmp_path / "f")


@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [
        ("F4", [6], "has the unsupported dtype 'F4'; it is already quantized"),
        ("F6_E2M3", [4], "has the unsupported dtype 'F6_E2M3'; it is already quantized"),
        ("F6_E3M2", [4], "has the unsupported dtype 'F6_E3M2'; it is already quantized"),
        ("U8", [1] * 64 + [3], "has 65 axes, and quantmill supports up to 64"),
    ],
)
def test_unsupported_tensor_is_named(tmp_path, dtype, shape, message):
    path = write_file(tmp_path / "f", dtype, shape, b"abc")
    with pytest.raises(qm.QuantmillError) as error:
        qm.load_file(path)
    assert str(error.value).startswith(f"'w' in {path} {message}")


def test_save_file_writes_no_rank_that_load_file_rejects(tmp_path):
    qm.save_file({"w": torch.ones([1] * 64)}, tmp_path / "f")
    with pytest.raises(qm.QuantmillError, match="'w' has 65 axes"):
        qm.save_file({"w": torch.ones([1] * 65)}, tmp_path / "f")
    assert qm.load_file(tmp_path / "f")["w"].ndim == 64
