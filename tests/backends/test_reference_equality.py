"""Tests that every optimized backend matches the reference bit for bit, in every layout."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantmill as qm
from quantmill.backends.dtypes import view_as_integers
from quantmill.backends.gpu import planning
from quantmill.formats.scales import SCALES
from quantmill.formats.values import VALUES
from quantmill.registry.selection import REGISTRY

from tests.support.helpers import (
    DTYPES,
    TARGETS,
    assert_equals_reference,
    assert_same_bits,
    assert_same_quantized,
    make_all_finite_values,
    make_weights,
    mark_full_except,
    override_planning,
)
from tests.support.strategies import draw_problem

pytestmark = pytest.mark.parametrize(("backend", "device"), TARGETS)
GUARD_BYTE = 0xA5
# Emulation is about 100 times slower, and each example may trigger a GPU compilation.
MAX_EXAMPLES = {"numba": 150, "triton": 15, "cupy": 15}


@pytest.fixture
def compare(backend, device):
    return functools.partial(assert_equals_reference, backend=backend, device=device)


@pytest.mark.parametrize("dtype", mark_full_except([torch.bfloat16], [torch.bfloat16, torch.float16]))
@pytest.mark.parametrize("value", mark_full_except(["q8s", "q4f", "e4m3", "e2m1"], VALUES))
def test_all_finite_bit_patterns_match_reference(compare, value, dtype):
    x = make_all_finite_values(dtype)
    compare(x, f"{value},block=32")
    compare(x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))], f"{value},block=32")
    compare(x, f"{value},block=32,scale=ue4m3,two_level=true")
    scales = torch.tensor([2.0**-126, 3e-30, 3e-5, 0.3, 1.0, 448.0, 1e37])[:, None]
    compare(x.repeat(len(scales), 1), f"{value},block=row", scales=scales)


@pytest.mark.parametrize("value", VALUES)
def test_rounding_ties_match_reference_for_all_scales(compare, value):
    """Multiplying by an uncorrected reciprocal would round some of these quotients incorrectly."""
    grid = qm.dequantize(
        qm.quantize(make_all_finite_values(torch.float16), value, scales=[1.0]), torch.float32
    ).unique()
    assert (grid[0], grid[-1]) == (VALUES[value].quant_min, VALUES[value].quant_max)
    scales = (make_weights(96, 1, dtype=torch.float32).abs() + 0.01) * 2.0 ** torch.linspace(-120, 110, 96).round()[
        :, None
    ]
    scales[::2] = scales[::2].bfloat16()
    ties = (grid[1:] + grid[:-1]) / 2 * scales
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)], dim=1)
    compare(torch.nn.functional.pad(x, (0, -x.shape[1] % 16)), f"{value},block=row", scales=scales)


@pytest.mark.parametrize("dtype", mark_full_except([torch.bfloat16], DTYPES))
@pytest.mark.parametrize("value", mark_full_except(["q2s", "e5m2"], VALUES))
def test_value_scale_and_dtype_combinations_match_reference(compare, value, dtype):
    for scale in SCALES:
        compare(make_weights(9, 1104, dtype=dtype), f"{value},block=32,scale={scale}")


@pytest.mark.parametrize(
    ("block", "shape"),
    [
        ("16", (3, 4112)),
        ("48", (5, 400)),
        ("512", (3, 4096)),
        ("row", (5, 576)),
        ("row", (3, 14336)),
        ("row", (2, 32768)),
        ("row", (2, 40_000)),
        ("33008", (2, 70_000)),
        ("tensor", (3, 20_000)),
        ("3x-1", (7, 96)),
        ("5x16", (12, 80)),
        ("64x256", (130, 272)),
    ],
    ids=str,
)
def test_block_shapes_match_reference(compare, block, shape):
    compare(make_weights(*shape), f"q4f,block={block},scale=bf16")


def allocate_with_guard_bytes(like, order, device):
    """Returns (tensor, buffer). The tensor has its axes in memory `order`, and 256 guard bytes on each side."""
    buffer = torch.full((like.nbytes + 512,), GUARD_BYTE, dtype=torch.uint8, device=device)
    interior = buffer[256 : 256 + like.nbytes].view(like.dtype).view([like.shape[axis] for axis in order])
    return interior.permute([order.index(axis) for axis in range(like.ndim)]), buffer


def assert_layout_matches_reference(backend, device, problem, draw):
    x, scheme = problem
    orders = st.permutations(range(x.ndim)) | st.just(list(range(x.ndim)))
    expected, order = qm.quantize(x, scheme, backend="reference"), draw(orders)
    dequantized = qm.dequantize(expected, backend="reference")
    (source, data, scales, out), buffers = zip(
        *(allocate_with_guard_bytes(tensor, order, device) for tensor in (x, expected.data, expected.scales, x)),
        strict=True,
    )
    global_scale = torch.zeros((), device=device) if scheme.two_level else None
    q = qm.QuantizedTensor(
        data=data, scales=scales, global_scale=global_scale, shape=x.shape, scheme=scheme, dtype=x.dtype
    )
    assert_same_quantized(qm.quantize(source.copy_(x), scheme, out=q, backend=backend), expected)
    assert_same_quantized(qm.quantize(source, scheme, backend=backend), expected)
    assert_same_bits(qm.dequantize(q, out=out, backend=backend), dequantized)
    assert all((buffer[:256] == GUARD_BYTE).all() and (buffer[-256:] == GUARD_BYTE).all() for buffer in buffers)

    axes = draw(orders)
    view = q.permute(axes)
    assert view.data.untyped_storage().data_ptr() == data.untyped_storage().data_ptr()
    assert_same_bits(qm.dequantize(view, backend=backend), dequantized.permute(axes))
    repacked = view.contiguous(backend)
    assert repacked.is_contiguous()
    assert_same_bits(repacked.codes(), expected.codes().permute(axes))
    assert_same_quantized(repacked, expected.permute(axes).contiguous("reference"))
    assert not REGISTRY.disabled_kernels


@pytest.mark.parametrize("factor", mark_full_except([1], [1, 6]))
def test_random_problems_and_permutations_match_reference(backend, device, factor):
    @settings(max_examples=MAX_EXAMPLES[backend] * factor)
    @given(draw_problem(), st.data())
    def check_example(problem, data):
        assert_layout_matches_reference(backend, device, problem, data.draw)

    check_example()


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8-block", "q2f,block=3x5,packed_dim=1"])
def test_int64_indices_match_reference(compare, backend, device, scheme):
    with override_planning(planning, "MAX_INT32_OFFSET", 0):
        compare(make_weights(130, 144), scheme)
        view = qm.quantize(make_weights(20, 37), scheme).transpose(0, 1)
        assert_same_quantized(view.to(device).contiguous(backend), view.contiguous("reference"))
        compare(make_weights(144, 32).T, scheme)


def test_expanded_misaligned_and_sliced_inputs_match_contiguous(backend, device):
    x = make_weights(8, 129).to(device)
    for irregular in (x[:1, :128].expand(4, 128), x.flatten()[1:513].view(4, 128), x[::2, 1:], x[:, :1].expand(8, 32)):
        for scheme in ("int4,block=32", "nvfp4"):
            assert_same_quantized(
                qm.quantize(irregular, scheme, backend=backend), qm.quantize(irregular.cpu().contiguous(), scheme)
            )


def test_repack_clears_nonzero_padding(backend, device):
    q = qm.quantize(make_weights(3, 5), "q4s")
    dirty_data = (q.data | 0x7FF00000).repeat(1, 2).to(device)[:, :1]
    irregular = qm.QuantizedTensor(
        data=dirty_data, scales=q.scales.to(device), shape=q.shape, scheme=q.scheme, dtype=q.dtype
    )
    assert_same_quantized(irregular.contiguous(backend), q)


@pytest.mark.parametrize("dtype", DTYPES)
def test_vector_kernels_propagate_non_finite_codes_and_scales(backend, device, dtype):
    data = torch.arange(256, dtype=torch.uint8).repeat(4, 1)
    scales = torch.tensor([[1.0], [-3e38], [torch.inf], [torch.nan]])
    q = qm.QuantizedTensor(
        data=data, scales=scales, shape=data.shape, scheme="e5m2,block=row,store=native", dtype=dtype
    )
    actual, expected = qm.dequantize(q.to(device), backend=backend).cpu(), qm.dequantize(q, backend="reference")
    assert actual.isfinite().equal(expected.isfinite())
    assert view_as_integers(actual[expected.isfinite()]).equal(view_as_integers(expected[expected.isfinite()]))
