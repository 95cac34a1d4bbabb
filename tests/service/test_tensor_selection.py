"""POST /v1/quantize keeps and rejects the tensors that `quantmill quantize` does for one file."""

import json

import pytest
import safetensors.torch
import torch

import quantmill as qm
from quantmill.checkpoint import quantize_checkpoint
from quantmill.ops.files.native_file import deserialize_tensors, serialize_tensors

from tests.support.helpers import assert_same_bits, assert_same_quantized, make_weights
from tests.support.service_helpers import assert_problem

MATRIX = "model.layers.0.mlp.up_proj.weight"
MODEL = {
    MATRIX: make_weights(256, 192),
    "model.layers.0.mlp.up_proj.bias": make_weights(256),
    "model.embed_tokens.weight": make_weights(100, 192),
    "model.norm.weight": make_weights(192),
    "bn1.running_var": make_weights(16, dtype=torch.float64),
    "conv1.weight": make_weights(4, 3, 3, 3),
    "attention.mask": torch.full((4,), -torch.inf),
    "position_ids": torch.arange(6).view(2, 3),
}
FP8_MODEL = {
    MATRIX: make_weights(256, 256, scale=50).to(torch.float8_e4m3fn),
    f"{MATRIX}_scale_inv": torch.tensor([[0.5, 0.25], [2.0, 0.125]]),
    "model.layers.0.mlp.up_proj.input_scale": torch.tensor([0.5]),
    "lm_head.weight": make_weights(8, 256, scale=50).to(torch.float8_e4m3fn),
    "lm_head.weight_scale": torch.tensor(0.25),
    "model.norm.weight": make_weights(256),
}


def post_tensors(service, tensors, **query):
    return service.post("/v1/quantize", params=query, content=safetensors.torch.save(tensors))


def read_response(response):
    return deserialize_tensors(bytearray(response.raise_for_status().content), "the response")


def quantize_locally(tensors, directory, scheme):
    safetensors.torch.save_file(tensors, directory / "in.safetensors")
    report = quantize_checkpoint(directory / "in.safetensors", directory / "out.safetensors", scheme, method="absmax")
    return report, qm.load_file(directory / "out.safetensors")


@pytest.mark.parametrize("scheme", ["int4", "fp8-block"])
@pytest.mark.parametrize("tensors", [MODEL, FP8_MODEL], ids=["bf16", "fp8"])
def test_batch_output_matches_quantize_checkpoint(service, tmp_path, tensors, scheme):
    report, expected = quantize_locally(tensors, tmp_path, qm.Scheme.parse(scheme))
    response = post_tensors(service, tensors, scheme=scheme)
    actual, metadata = read_response(response)
    expected_kept = {name: entry["note"] for name, entry in report["tensors"].items() if name != MATRIX}
    assert actual.keys() == expected.keys()
    assert json.loads(metadata["quantmill.kept"]) == expected_kept
    assert response.headers["x-kept-tensor-count"] == str(len(expected_kept))
    assert_same_quantized(actual[MATRIX], expected[MATRIX])
    for name in expected_kept:
        assert_same_bits(actual[name], expected[name])


def test_matrix_uses_requested_scheme_and_absmax(service):
    matrix = make_weights(8, 192, dtype=torch.float32)
    actual, metadata = read_response(post_tensors(service, {MATRIX: matrix}))
    assert_same_quantized(actual[MATRIX], qm.quantize(matrix, "int4", "absmax"))
    assert "quantmill.kept" not in metadata


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            {"a.qweight": torch.ones(4, 4, dtype=torch.int32), "a.scales": make_weights(4, 4)},
            "already quantized, with GPTQ",
        ),
        ({"a.weight_packed": torch.ones(4, 4, dtype=torch.int32)}, "already quantized, with compressed-tensors"),
        (
            {"a.weight": torch.ones(4, 4, dtype=torch.int8), "b": make_weights(4, 4)},
            "already quantized, with integer codes",
        ),
        ({MATRIX: FP8_MODEL[MATRIX]}, "FP8 weights without a weight_scale_inv"),
        (MODEL | {"model.norm.weight": torch.tensor([1, torch.nan])}, "'model.norm.weight': found nan at index [1]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_rejected_by_quantize_checkpoint_returns_422(service, tmp_path, tensors, message):
    with pytest.raises(qm.QuantmillError) as error:
        quantize_locally(tensors, tmp_path, "int4")
    assert message in str(error.value)
    assert_problem(post_tensors(service, tensors), 422, message)


def test_quantized_input_is_accepted_only_when_kept(service):
    quantized = qm.quantize(make_weights(4, 64), "int8")
    body = b"".join(serialize_tensors({"done": quantized, "w": make_weights(4, 64)}, {})[1])
    assert_problem(service.post("/v1/quantize", content=body), 422, "'done': it is already quantized")
    actual, _ = read_response(service.post("/v1/quantize?keep=done", content=body))
    assert_same_quantized(actual["done"], quantized)


def test_include_quantizes_kept_floats_and_keep_takes_precedence(service):
    response = post_tensors(service, MODEL, include=["*.bias", "model.*", "position_ids"], keep="model.norm")
    actual, metadata = read_response(response)
    quantized_names = {name for name, tensor in actual.items() if isinstance(tensor, qm.QuantizedTensor)}
    assert quantized_names == {MATRIX, "model.layers.0.mlp.up_proj.bias", "model.embed_tokens.weight"}
    for name in quantized_names:
        assert_same_quantized(actual[name], qm.quantize(MODEL[name], "int4"))
    assert json.loads(metadata["quantmill.kept"])["model.norm.weight"] == "matches model.norm"
    assert "quantmill.kept" not in read_response(service.post("/v1/dequantize", content=response.content))[1]


def test_json_response_names_kept_tensors_and_round_trips(service):
    response = service.post("/v1/quantize", json={"tensors": {"bias": [1, 2]}}).json()
    assert response == {"tensors": {"bias": [1, 2]}, "kept": {"bias": "not a weight matrix"}}
    assert service.post("/v1/dequantize", json=response).json() == {"tensors": {"bias": [1, 2]}}


def test_kept_fp8_weight_is_dequantized(service):
    actual, _ = read_response(post_tensors(service, FP8_MODEL, keep=MATRIX))
    assert actual[MATRIX].dtype.itemsize > 1
    assert f"{MATRIX}_scale_inv" not in actual


@pytest.mark.parametrize("route", ["/v1/quantize", "/v1/dequantize"])
def test_paths_are_removed_from_metadata(service, route):
    metadata = {"base": "/home/alice/model", "data": "private.jsonl", "args": '{"lr": 1, "out": "/a/b"}', "step": "7"}
    body = safetensors.torch.save({"w": make_weights(4, 64)}, metadata)
    assert read_response(service.post(route, content=body))[1] == {"format": "pt", "args": '{"lr": 1}', "step": "7"}


def test_metadata_with_a_long_list_under_a_long_key_is_kept(service):
    metadata = {"format": "pt", "args": json.dumps({"k" * 100_000: [0] * 20_000})}
    body = safetensors.torch.save({"w": make_weights(4, 64)}, metadata)
    assert read_response(service.post("/v1/quantize", content=body))[1] == metadata


def test_overlong_tensor_name_is_rejected(service):
    assert_problem(post_tensors(service, {"w" * 1025: make_weights(2, 2)}), 422, "longer than 1024 characters")
