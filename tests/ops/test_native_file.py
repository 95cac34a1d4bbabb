import json
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantmill as qm
from quantmill.formats.presets import PRESETS
from quantmill.ops.files.native_file import deserialize_tensors, serialize_tensors

from tests.support.helpers import assert_same_bits, assert_same_quantized, make_weights


def rewrite_header(path, edit):
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    header["__metadata__"]["quantmill"] = json.loads(header["__metadata__"]["quantmill"])
    edit(header)
    header["__metadata__"]["quantmill"] = json.dumps(header["__metadata__"]["quantmill"])
    header_json = json.dumps(header).encode()
    path.write_bytes(len(header_json).to_bytes(8, "little") + header_json + content[8 + length :])


@pytest.fixture
def path(tmp_path):
    qm.save_file({"w": qm.quantize(make_weights(4, 64), "nvfp4")}, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


def test_quantized_and_unquantized_tensors_round_trip(tmp_path):
    quantized = {name: qm.quantize(make_weights(5, 70), name) for name in [*PRESETS, "q2s,block=2x3,packed_dim=1"]}
    unquantized = {
        "ünï": make_weights(3, 4).T,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "flag": torch.tensor([True]),
    }
    qm.save_file(quantized | unquantized, tmp_path / "f")
    loaded = qm.load_file(tmp_path / "f")
    assert loaded.keys() == quantized.keys() | unquantized.keys()
    for name, expected in quantized.items():
        assert_same_quantized(loaded[name], expected)
    for name, expected in unquantized.items():
        assert_same_bits(loaded[name], expected)


def test_safetensors_library_reads_documented_layout(path):
    with safetensors.safe_open(path, "pt") as file:
        assert sorted(file.keys()) == ["w", "w.global_scale", "w.scales"]
        assert_same_bits(file.get_tensor("w.scales"), qm.load_file(path)["w"].scales)
        scheme = "e2m1,block=16,scale=ue4m3,two_level=true,store=native"
        entry = {"scheme": scheme, "shape": [4, 64], "dtype": "bfloat16"}
        assert json.loads(file.metadata()["quantmill"]) == {"version": 1, "tensors": {"w": entry}}


def test_file_without_metadata_key_loads_unquantized_tensors(tmp_path):
    safetensors.torch.save_file({"w": make_weights(2, 3), "w.scales": torch.ones(2)}, tmp_path / "f")
    assert_same_bits(qm.load_file(tmp_path / "f")["w"], make_weights(2, 3))


def test_name_collision_is_rejected_and_preserves_existing_file(path):
    before = path.read_bytes()
    with pytest.raises(qm.QuantmillError, match=r"'w\.scales' names both"):
        qm.save_file({"w": qm.quantize(make_weights(4), "int8"), "w.scales": torch.ones(1)}, path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_truncated_file_is_rejected(path):
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(qm.QuantmillError, match=r"w\.safetensors is truncated"):
            qm.load_file(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header["__metadata__"]["quantmill"].update(version=2), "version 2.*upgrade"),
        (lambda header: header["__metadata__"]["quantmill"].pop("version"), "'version' is missing"),
        (
            lambda header: header["__metadata__"]["quantmill"]["tensors"]["w"].update(shape=[4, 2**40]),
            "does not contain",
        ),
        (lambda header: header["__metadata__"]["quantmill"]["tensors"]["w"].update(shape=[-4, 64]), "invalid shape"),
        (lambda header: header["__metadata__"]["quantmill"]["tensors"]["w"].update(scheme="int4"), "does not contain"),
        (
            lambda header: header["__metadata__"]["quantmill"]["tensors"]["w"].update(dtype="int8"),
            "unknown float dtype",
        ),
        (lambda header: header["w"].update(shape=[2**40]), "do not match its shape"),
        (lambda header: header["w"].update(dtype="F7"), "unsupported dtype"),
        (lambda header: header["w"].update(data_offsets=[0, 128]), "do not follow"),
        (lambda header: header.update(w=None), "corrupt"),
    ],
)
def test_corrupt_header_is_rejected(path, edit, message):
    rewrite_header(path, edit)
    with pytest.raises(qm.QuantmillError, match=message):
        qm.load_file(path)


def test_lfs_pointer_and_missing_file_errors(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(qm.QuantmillError, match="git lfs pull"):
        qm.load_file(path)
    with pytest.raises(qm.QuantmillError, match="No such file"):
        qm.load_file(path.with_name("absent"))


def test_version_1_file_loads():
    """The fixture is never rewritten. Every tensor in it was quantized from the one named `source`."""
    tensors = qm.load_file(Path(__file__).parents[1] / "fixtures/native-v1.safetensors")
    source = tensors.pop("source")
    assert_same_bits(qm.dequantize(tensors.pop("view")), qm.dequantize(tensors["nvfp4"]).T)
    assert len(tensors) == 9
    for scheme, q in tensors.items():
        assert_same_quantized(q, qm.quantize(source, scheme))


def test_saved_view_keeps_packed_axis(tmp_path):
    view = qm.quantize(make_weights(3, 5, 40), "mxfp4").permute(2, 0, 1)
    qm.save_file({"view": view}, tmp_path / "f")
    assert str(view.scheme) == "e2m1,block=32x1x1,scale=ue8m0,store=native,packed_dim=2"
    assert_same_quantized(qm.load_file(tmp_path / "f")["view"], view)


def test_view_dequantizes_over_http(service, tmp_path):
    view = qm.quantize(make_weights(5, 40), "int4,block=32").transpose(0, 1)
    qm.save_file({"view": view}, tmp_path / "f")
    response = service.post("/v1/dequantize", content=(tmp_path / "f").read_bytes())
    assert_same_bits(safetensors.torch.load(response.content)["view"], qm.dequantize(view))


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 1000), st.sampled_from(b'0123456789-.e,[]"x\xff')), min_size=1, max_size=3))
def test_mutated_file_is_rejected_or_matches_reference(edits):
    content = bytearray(b"".join(serialize_tensors({"w": qm.quantize(make_weights(12, 64), "nvfp4")}, {})[1]))
    for offset, byte in edits:
        content[offset % content.index(b"]}}", 300)] = byte
    try:
        tensors, _ = deserialize_tensors(content, "it")
    except qm.QuantmillError:
        return
    for q in (tensor for tensor in tensors.values() if isinstance(tensor, qm.QuantizedTensor)):
        assert_same_bits(qm.dequantize(q), qm.dequantize(q, backend="reference"))
