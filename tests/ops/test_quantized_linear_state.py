"""A QuantizedLinear is serialized and deserialized with the same weights, or the operation is rejected."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import quantmill as qm

from tests.support.helpers import assert_same_bits, assert_same_quantized, make_weights
from tests.support.models import load_strict, read_weight_files

FIXTURES = Path(__file__).parents[1] / "fixtures"


def build_layer(scheme="nvfp4", seed=0, in_features=64):
    return qm.QuantizedLinear(qm.quantize(make_weights(8, in_features, seed=seed), scheme), make_weights(8, seed=seed))


def assert_same_layer(actual, expected):
    assert_same_quantized(actual.weight, expected.weight)
    assert actual.weight.dtype == expected.weight.dtype
    x = make_weights(3, expected.in_features, seed=9)
    assert_same_bits(actual(x), expected(x))


def round_trip_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def round_trip_pickle(value):
    return pickle.loads(pickle.dumps(value))


def round_trip_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("scheme", ["nvfp4", "int4", "fp8"])
@pytest.mark.parametrize("round_trip", [round_trip_pickle, round_trip_torch_save, copy.deepcopy])
def test_deserialized_layer_keeps_weights_and_loads_state(scheme, round_trip):
    layer, other = build_layer(scheme), build_layer(scheme, seed=1)
    deserialized = round_trip(layer)
    assert_same_layer(deserialized, layer)
    deserialized.load_state_dict(other.state_dict())
    assert_same_layer(deserialized, other)
    assert_same_layer(layer, build_layer(scheme))


def test_load_state_dict_that_swaps_tensors():
    layer, other = build_layer(), build_layer(seed=1)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        layer.load_state_dict(other.state_dict(), assign=True)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same_layer(layer, other)


@pytest.mark.parametrize("round_trip", [dict, round_trip_safetensors, round_trip_torch_save])
@pytest.mark.parametrize(
    ("scheme", "in_features"), [("q4s,block=32,scale=bf16", 64), ("q4f,block=32,scale=f16", 64), (None, 63)]
)
def test_state_loads_only_into_the_same_scheme_and_shape(round_trip, scheme, in_features):
    saved_scheme = "q4s,block=32,scale=f16"
    saved = torch.nn.Sequential(build_layer(saved_scheme, seed=1))
    state = round_trip(saved.state_dict())
    matching = torch.nn.Sequential(build_layer(saved_scheme))
    matching.load_state_dict(state)
    assert_same_layer(matching[0], saved[0])
    different = torch.nn.Sequential(build_layer(scheme or saved_scheme, in_features=in_features))
    before = copy.deepcopy(different)
    with pytest.raises(qm.QuantmillError, match=r"the state of 0 has the weight q4s.*scale=f16.* \[8, 64\], but the"):
        different.load_state_dict(state)
    assert_same_layer(different[0], before[0])


@pytest.mark.parametrize("round_trip", [dict, round_trip_safetensors])
def test_functional_call_uses_the_state_and_restores_the_layer(round_trip):
    model, other, x = torch.nn.Sequential(build_layer()), torch.nn.Sequential(build_layer(seed=1)), make_weights(3, 64)
    assert_same_bits(torch.func.functional_call(model, round_trip(other.state_dict()), x), other(x))
    other_scheme = torch.nn.Sequential(build_layer("int4"))
    with pytest.raises(qm.QuantmillError, match="but the layer expects"):
        torch.func.functional_call(model, round_trip(other_scheme.state_dict()), x)
    assert_same_layer(model[0], build_layer())
    assert [name for name, _ in model[0].named_buffers()] == ["data", "scales", "global_scale"]
    with pytest.raises(AttributeError, match="read-only"):
        model[0].weight = make_weights(8, 64)


def test_converted_or_unquantized_state_is_rejected():
    layer = build_layer()
    state = layer.state_dict()
    with pytest.raises(qm.QuantmillError, match=r"scales is float16 \[8, 4\], but .* needs uint8 \[8, 4\]"):
        layer.load_state_dict(state | {"scales": state["scales"].half()})
    with pytest.raises(qm.QuantmillError, match="not a QuantizedLinear's"):
        layer.load_state_dict(torch.nn.Linear(64, 8).state_dict(), strict=False)


def test_state_and_pickle_of_release_0_1_0_still_load():
    """The fixtures are never rewritten. Both hold the layer `expected`."""
    scheme, x = "q4s,block=32,scale=f16", make_weights(3, 64)
    expected = qm.QuantizedLinear(qm.quantize(torch.arange(512.0).view(8, 64).half(), scheme), torch.ones(8).bfloat16())
    state = torch.load(FIXTURES / "linear-state-0.1.0.pt")
    for stored_state in (state, dict(state)):
        layer = build_layer(scheme)
        layer.load_state_dict(stored_state)
        assert_same_bits(layer(x), expected(x))
    with pytest.raises(qm.QuantmillError, match=r"has the weight .*scale=f16.*the layer expects .*scale=bf16"):
        build_layer("q4s,block=32,scale=bf16").load_state_dict(state)
    unpickled = pickle.loads((FIXTURES / "linear-0.1.0.pickle").read_bytes())
    assert_same_layer(unpickled, expected)
    for stored_state in (state, expected.state_dict()):
        assert_same_bits(torch.func.functional_call(unpickled, stored_state, x), expected(x))
    unpickled.load_state_dict(build_layer(scheme).state_dict())
    assert_same_bits(unpickled(x), build_layer(scheme)(x))


def test_save_pretrained_is_rejected_or_fails_to_load(llama, tmp_path):
    model = load_strict(llama)
    model.save_pretrained(tmp_path / "saved")
    before = read_weight_files(tmp_path / "saved")
    mlp = model.model.layers[0].mlp
    mlp.up_proj = qm.QuantizedLinear.from_linear(mlp.up_proj, "int8")
    with pytest.raises(qm.QuantmillError, match=r"save_pretrained cannot save .*'model\.layers\.0\.mlp\.up_proj'"):
        model.save_pretrained(tmp_path / "saved")
    assert read_weight_files(tmp_path / "saved") == before
    # A caller-supplied `state_dict` bypasses the layer's hooks, so loading must fail.
    model.save_pretrained(tmp_path / "explicit", state_dict=model.state_dict())
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        type(model).from_pretrained(tmp_path / "explicit")


def test_quantized_tensor_pickle_contains_only_its_fields():
    q = qm.quantize(make_weights(8, 64), "int4")
    assert b"QuantizedBuffers" not in pickle.dumps(q)
    assert_same_bits(qm.dequantize(round_trip_pickle(q)), qm.dequantize(q))
