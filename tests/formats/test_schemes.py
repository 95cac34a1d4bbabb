import pytest
from hypothesis import given

import quantmill as qm
from quantmill.formats.geometry import compute_geometry

from tests.support.strategies import draw_scheme

Scheme = qm.Scheme


@pytest.mark.parametrize(
    ("names", "scheme"),
    [
        ("int8 W8A16", Scheme("q8s", (-1,), "bf16")),
        ("int4 W4A16", Scheme("q4f", (128,), "bf16")),
        ("fp8 FP8_DYNAMIC", Scheme("e4m3", (-1,), "bf16", store="native")),
        ("fp8-block FP8_BLOCK", Scheme("e4m3", (128, 128), "bf16", store="native")),
        ("mxfp8 MXFP8A16", Scheme("e4m3", (32,), "ue8m0", store="native")),
        ("mxfp4 MXFP4A16", Scheme("e2m1", (32,), "ue8m0", store="native")),
        ("nvfp4 NVFP4A16", Scheme("e2m1", (16,), "ue4m3", two_level=True, store="native")),
    ],
)
def test_preset_and_alias_parse_to_documented_scheme(names, scheme):
    assert [Scheme.parse(name) for name in names.split()] == [scheme, scheme]


@pytest.mark.parametrize(
    ("text", "scheme"),
    [
        (" INT4 , Block = 32 ,", Scheme("q4f", (32,), "bf16")),
        ("q8s", Scheme("q8s", None, "f32", False, "u32", 0)),
        ("int8,block=tensor", Scheme("q8s", None, "bf16")),
        ("q4s,block=1x1x32", Scheme("q4s", 32)),
        ("q4s,block=1x1", Scheme("q4s", [1])),
        ("q4s,block=-1x1,packed-dim=1", Scheme("q4s", (-1, 1), packed_dim=1)),
        ("e4m3,store=native,packed_dim=1", Scheme("e4m3", store="native")),
        ("nvfp4,two_level=false", Scheme("e2m1", (16,), "ue4m3", store="native")),
    ],
)
def test_parse_normalizes_equivalent_strings(text, scheme):
    assert Scheme.parse(text) == scheme


@given(draw_scheme())
def test_scheme_string_round_trip(scheme):
    assert Scheme.parse(str(scheme)) == scheme


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nvpf4", "Did you mean 'nvfp4'"),
        ("int4,blok=32", "Did you mean 'block'"),
        ("int4,scale=bf17", "Did you mean 'bf16'"),
        ("int4,block=rows", "Did you mean 'row'"),
        ("int4,store=nativ", "Did you mean 'native'"),
        ("", "unknown scheme"),
        ("int4,block", "has no value"),
        ("int4,block=32,block=64", "given twice"),
        ("int4,block=0", "positive"),
        ("int4,block=-2", "positive"),
        ("int4,block=" + "9" * 5000, "unknown block"),
        ("int4,packed_dim=-1", "packed_dim must be a non-negative integer"),
        ("int4,two_level=true", "scale=ue4m3 or scale=f16"),
        ("e2m1,scale=f16,two_level=true", "needs a block"),
        ("int4,store=native", "use store=u32"),
        (4, "scheme must be a Scheme or a string"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_parse_rejects_invalid_scheme(text, message):
    with pytest.raises(qm.QuantmillError, match=message):
        Scheme.parse(text)


@pytest.mark.parametrize(
    ("text", "shape", "data", "scales"),
    [
        ("q4s,block=32", (5, 70), (5, 9), (5, 3)),
        ("q2s,block=4x1000,packed_dim=1", (2, 17, 6), (2, 2, 6), (2, 5, 1)),
        ("mxfp4", (33,), (17,), (2,)),
        ("q8s", (3, 0), (3, 0), (1, 1)),
        ("q8s,block=row", (3, 0), (3, 0), (3, 1)),
        ("q8s,block=4", (3, 0), (3, 0), (3, 0)),
    ],
)
def test_geometry_computes_data_and_scales_shapes(text, shape, data, scales):
    layout = compute_geometry(Scheme.parse(text), shape)
    assert (layout.data_shape, layout.scales_shape) == (data, scales)


@pytest.mark.parametrize(
    ("text", "shape", "message"),
    [("q8s", (), "has 0"), ("fp8-block", (8,), "more extents"), ("q4s,packed_dim=2", (8, 8), "out of range")],
)
def test_geometry_rejects_incompatible_rank(text, shape, message):
    with pytest.raises(qm.QuantmillError, match=message):
        compute_geometry(Scheme.parse(text), shape)
