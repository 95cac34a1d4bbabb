"""Tests every backend, including the reference, against expected values derived from the specification."""

import ml_dtypes
import numpy as np
import pytest
import torch

import quantmill as qm
from quantmill.formats.presets import PRESETS
from quantmill.formats.scales import SCALES
from quantmill.formats.values import VALUES

from tests.support.helpers import (
    BACKENDS,
    DTYPES,
    add_float_neighbors,
    assert_same_bits,
    assert_same_quantized,
    make_weights,
)

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
F32_MIN_NORMAL = 2.0**-126
UNIT_SCALE = torch.ones(1)
# Exponent bits, mantissa bits, bias and the number of finite magnitudes.
MINIFLOATS = {"e4m3": (4, 3, 7, 127), "e5m2": (5, 2, 15, 124), "e2m1": (2, 1, 1, 8)}


def compute_finite_magnitudes(value):
    _, mantissa_bits, bias, count = MINIFLOATS[value]
    exponents, fractions = np.divmod(np.arange(count), 2**mantissa_bits)
    return ((exponents > 0) + fractions / 2**mantissa_bits) * 2.0 ** (np.maximum(exponents, 1) - bias)


def make_tensor_with_all_codes(value, scale, scale_dtype=torch.float32, **fields):
    bits = VALUES[value].bits
    codes = np.resize(np.arange(2**bits, dtype=np.uint32), 256).reshape(-1, 32 // bits)
    words = (codes << np.arange(0, 32, bits, dtype=np.uint32)).sum(axis=1, dtype=np.uint32)
    parts = {"data": words.view(np.int32), "scales": torch.tensor([scale]).to(scale_dtype)}
    return qm.QuantizedTensor(**parts, shape=(256,), dtype=torch.float32, **{"scheme": value} | fields)


@pytest.mark.parametrize("value", MINIFLOATS)
def test_float_codes_round_to_nearest_even(backend, value):
    grid = compute_finite_magnitudes(value)
    x = np.abs(add_float_neighbors([*grid, *(grid[1:] + grid[:-1]) / 2, grid[-1] * 1.2, 1e38]))
    distances = np.abs(np.minimum(x.astype(np.float64), grid[-1])[:, None] - grid)
    nearest = [min(np.flatnonzero(row == row.min()), key=lambda code: code % 2) for row in distances]
    sign = 1 << (VALUES[value].bits - 1)
    codes = qm.quantize(np.concatenate([x, -x]), value, scales=UNIT_SCALE, backend=backend).codes()
    assert codes.tolist() == nearest + [code + sign for code in nearest]


@pytest.mark.parametrize("value", [name for name in VALUES if name not in MINIFLOATS])
def test_integer_codes_round_to_nearest_even(backend, value):
    bits = int(value[1])
    quant_max = 2 ** (bits - 1) - 1
    quant_min = -quant_max - (value[2] == "f")
    x = add_float_neighbors([*np.arange(-130, 130, 0.5), 1e38, -1e38])
    codes = qm.quantize(x, value, scales=UNIT_SCALE, backend=backend).codes()
    assert codes.tolist() == [min(max(round(float(element)), quant_min), quant_max) % 2**bits for element in x]


@pytest.mark.parametrize(
    ("value", "oracle"),
    [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2), ("e2m1", ml_dtypes.float4_e2m1fn)],
)
def test_float_code_decoding_matches_ml_dtypes(backend, value, oracle):
    expected = np.resize(np.arange(2 ** VALUES[value].bits, dtype=np.uint8), 256).view(oracle).astype(np.float32)
    assert expected[: len(compute_finite_magnitudes(value))].tolist() == compute_finite_magnitudes(value).tolist()
    for dtype in DTYPES:
        actual, finite = (
            qm.dequantize(make_tensor_with_all_codes(value, 1.0), dtype, backend=backend),
            torch.from_numpy(np.isfinite(expected)),
        )
        assert actual.isfinite().equal(finite)
        assert_same_bits(actual[finite], torch.from_numpy(expected)[finite].to(dtype))


def test_codes_outside_symmetric_range_decode(backend):
    assert qm.dequantize(make_tensor_with_all_codes("q8s", 0.5), backend=backend)[127:130].tolist() == [
        63.5,
        -64.0,
        -63.5,
    ]
    assert qm.dequantize(make_tensor_with_all_codes("q2s", 3.0), backend=backend)[:4].tolist() == [0.0, 3.0, -6.0, -3.0]


@pytest.mark.parametrize("scale", ["bf16", "f16", "ue4m3", "ue8m0"])
def test_scales_round_up_to_next_representable_value(backend, scale):
    scale_type = SCALES[scale]
    patterns = torch.arange(2**scale_type.bits).to(torch.int16 if scale_type.bits == 16 else torch.uint8)
    grid = np.unique(patterns.view(getattr(torch, scale_type.torch_dtype)).float().numpy())
    grid = grid[np.isfinite(grid) & (grid >= F32_MIN_NORMAL)]
    assert grid[-1] == scale_type.max_value
    raw_scales = np.abs(add_float_neighbors([0, F32_MIN_NORMAL, *grid, *(grid[:-1] / 2 + grid[1:] / 2), 3.4e38]))
    stored = qm.quantize(
        np.zeros_like(raw_scales), f"q8s,block=1,scale={scale}", scales=raw_scales, backend=backend
    ).scales
    assert np.array_equal(stored.float().numpy(), grid[np.minimum(np.searchsorted(grid, raw_scales), len(grid) - 1)])


@pytest.mark.parametrize("scale", ["bf16", "f16", "ue4m3", "ue8m0"])
def test_scale_decoding_matches_torch_for_all_bit_patterns(backend, scale):
    scale_type = SCALES[scale]
    scales = (
        torch.arange(2**scale_type.bits)
        .to(torch.int16 if scale_type.bits == 16 else torch.uint8)
        .view(getattr(torch, scale_type.torch_dtype))
    )
    ones = torch.ones(len(scales), dtype=torch.uint8)
    q = qm.QuantizedTensor(
        data=ones,
        scales=scales,
        shape=ones.shape,
        scheme=f"q8s,block=1,scale={scale},store=native",
        dtype=torch.float32,
    )
    finite = scales.float().isfinite()
    assert_same_bits(qm.dequantize(q, backend=backend)[finite], scales.float()[finite])
    for dtype in DTYPES:
        assert qm.dequantize(q, dtype, backend=backend).isfinite().equal(finite)


def test_one_level_quantization_matches_known_values(backend):
    q = qm.quantize(torch.tensor([[7.5, -7.5, 2.5, 0.4, 0.75], [0, 0, 0, 0, -15]]), "q4f,block=4", backend=backend)
    assert q.scales.tolist() == [[1.0, float(np.float32(0.75) / np.float32(7.5))], [F32_MIN_NORMAL, 2.0]]
    assert q.data.tolist() == [[0x70287], [0x80000]]
    assert qm.dequantize(q, backend=backend)[:, :4].tolist() == [[7, -8, 2, 0], [0, 0, 0, 0]]


def test_two_level_quantization_matches_known_values(backend):
    x = torch.tensor([5376.0, -448.0, 13.0, 6.0, 0.0, -0.0])
    q = qm.quantize(x, "nvfp4,block=2", backend=backend)
    assert q.global_scale.item() == 2.0
    assert q.scales.float().tolist() == [448.0, 1.125, 2.0**-6]
    assert q.data.tolist() == [0x97, 0x57, 0x80]
    assert_same_bits(qm.dequantize(q, backend=backend), torch.tensor([5376.0, -448.0, 13.5, 6.75, 0.0, -0.0]))


def test_codes_are_packed_along_packed_axis_with_zero_padding(backend):
    x = torch.tensor([[1.0, -1.0], [2.0, -2.0], [3.0, -3.0]])
    assert qm.quantize(x, "q4s,packed_dim=1", scales=UNIT_SCALE[None], backend=backend).data.tolist() == [
        [0x321, 0xDEF]
    ]
    assert qm.quantize(x, "q2f", scales=UNIT_SCALE[None], backend=backend).data.tolist() == [
        [0b1101],
        [0b1001],
        [0b1001],
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_dequantize_saturates(backend, dtype):
    max_value = torch.finfo(dtype).max
    assert qm.dequantize(make_tensor_with_all_codes("q2f", 3.4e38), dtype, backend=backend)[[0, 2]].tolist() == [
        0,
        -max_value,
    ]
    q = make_tensor_with_all_codes(
        "q2f",
        448,
        torch.float8_e4m3fn,
        scheme="q2f,block=row,scale=ue4m3,two_level=true",
        global_scale=torch.tensor(3e38),
    )
    assert qm.dequantize(q, dtype, backend=backend)[:4].tolist() == [0, max_value, -max_value, -max_value]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("size", [0, 1e-20, 1e-30, 1e-40, 1e-3, 1e30])
def test_round_trip_error_is_bounded_for_all_magnitudes(backend, preset, size):
    x = make_weights(4, 256, dtype=torch.float32, scale=size)
    q = qm.quantize(x, preset, backend=backend)
    assert (q.scales.float() > 0).all()
    error = (qm.dequantize(q, backend=backend).double() - x.double()).norm()
    assert error <= x.double().norm() * (0.15 if size > 1e-38 else 1)


@pytest.mark.parametrize("preset", [*PRESETS, "q4s,block=3x5,scale=f16,two_level=true"])
def test_passing_computed_scales_reproduces_quantized_tensor(backend, preset):
    x = make_weights(130, 200)
    q = qm.quantize(x, preset, backend=backend)
    assert_same_quantized(qm.quantize(x, preset, scales=q.scales, global_scale=q.global_scale, backend=backend), q)


def test_computed_scale_above_max_value_is_rejected(backend):
    assert qm.quantize(torch.tensor([448.4]), "q2s,scale=ue4m3", backend=backend).scales.float().item() == 448
    with pytest.raises(qm.QuantmillError, match=r"maximum ue4m3 scale is 448.*two_level=true"):
        qm.quantize(torch.tensor([0.0, 448.5]), "q2s,block=1,scale=ue4m3", backend=backend)
    with pytest.raises(qm.QuantmillError, match="larger global_scale"):
        qm.quantize(torch.ones(16), "nvfp4", global_scale=1e-6, backend=backend)


@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "q8s", "q4s,block=7,packed_dim=1"])
@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
def test_error_reports_index_of_first_non_finite_value(backend, scheme, bad):
    x = make_weights(40, 300)
    x[17, 299] = x[30, 2] = float(bad)
    with pytest.raises(qm.QuantmillError, match=rf"found {bad} at index \[17, 299\]"):
        qm.quantize(x, scheme, backend=backend)


def test_nan_is_detected_with_precomputed_scales(backend):
    with pytest.raises(qm.QuantmillError, match=r"nan at index \[1\]"):
        qm.quantize(torch.tensor([1, float("nan")]), "q8s", scales=UNIT_SCALE, backend=backend)


def test_empty_row_gets_minimum_scale(backend):
    q = qm.quantize(torch.zeros(2, 0), "nvfp4,block=row", backend=backend)
    assert (q.scales.float().tolist(), q.global_scale.item()) == ([[2.0**-6]] * 2, F32_MIN_NORMAL)
    assert qm.dequantize(q, backend=backend).shape == (2, 0)


def test_results_are_independent_of_flush_denormal(backend):
    x = make_weights(64, dtype=torch.float32, scale=1e-38)
    expected = qm.quantize(x, "e4m3", backend=backend)
    dequantized = qm.dequantize(expected, backend=backend)
    torch.set_flush_denormal(True)
    try:
        assert_same_quantized(qm.quantize(x, "e4m3", backend=backend), expected)
        assert_same_bits(qm.dequantize(expected, backend=backend), dequantized)
        assert (torch.tensor(1e-38) * 0.5).item() == 0
    finally:
        torch.set_flush_denormal(False)
