"""The tiled GPU kernels match the reference backend bit for bit on matrix views."""

import itertools

import pytest
import torch

import quantmill as qm
from quantmill.backends.layout import get_layout
from quantmill.backends.problem import get_problem
from quantmill.formats.presets import PRESETS
from quantmill.registry.selection import REGISTRY, select_kernel_for_problem

from tests.support.helpers import (
    DTYPES,
    GPU_TARGETS,
    assert_same_bits,
    assert_same_quantized,
    make_weights,
    mark_full_except,
)

pytestmark = pytest.mark.parametrize(("backend", "device"), GPU_TARGETS)
GUARD_BYTE = 0xA5
SCHEMES = [
    *PRESETS,
    "int4,packed_dim=1",
    "nvfp4,packed_dim=1",
    "q8s,block=-1x1",
    "q8f,block=4x4,packed_dim=1",
    "e5m2,block=256x2,scale=f16",
    "q4s,block=tensor",
]


def create_view(tensor, is_column_major, device):
    """Copies `tensor` into a larger matrix of guard bytes. Returns the view and the padded matrix."""
    source = tensor.mT if is_column_major else tensor
    *batch, rows, cols = source.shape
    padded_bytes = (cols + 15) // 16 * 16 * source.element_size() + 128
    padded = torch.full((*batch, rows + 2, padded_bytes), GUARD_BYTE, dtype=torch.uint8, device=device)
    view = padded[..., 1:-1, 64:].view(source.dtype)[..., :cols].copy_(source)
    return view.mT if is_column_major else view, padded


def assert_guards_intact(view, padded):
    view.copy_(torch.full((view.element_size(),), GUARD_BYTE, dtype=torch.uint8).view(view.dtype))
    assert (padded == GUARD_BYTE).all()


def check_views(x, scheme, orientations, backend, device):
    expected = qm.quantize(x, scheme, backend="reference")
    for is_tensor_column_major, is_data_column_major in orientations:
        tensor, padded_tensor = create_view(x, is_tensor_column_major, device)
        data, padded_data = create_view(torch.zeros_like(expected.data), is_data_column_major, device)
        scales = torch.empty_like(
            expected.scales.mT.contiguous().mT if is_data_column_major else expected.scales, device=device
        )
        global_scale = torch.zeros((), device=device) if expected.scheme.two_level else None
        q = qm.QuantizedTensor(
            data=data, scales=scales, global_scale=global_scale, shape=x.shape, scheme=scheme, dtype=x.dtype
        )
        problem = get_problem(q.scheme, q.shape, q.dtype)
        assert (
            "/tiled"
            in select_kernel_for_problem(
                "quantize", problem, q.device, get_layout(problem, tensor, q.buffers), backend
            ).name
        )
        assert_same_quantized(qm.quantize(tensor, scheme, out=q, backend=backend), expected)
        assert_same_bits(qm.dequantize(q, out=tensor, backend=backend), qm.dequantize(expected))
        assert_same_quantized(q.contiguous(backend), expected.contiguous("reference"))
        assert_guards_intact(tensor, padded_tensor)
        assert_guards_intact(data, padded_data)
    assert not REGISTRY.disabled_kernels


@pytest.mark.parametrize("scheme", mark_full_except(["nvfp4"], SCHEMES))
def test_every_orientation_of_tensor_and_data(backend, device, scheme):
    check_views(make_weights(144, 272), scheme, itertools.product([False, True], repeat=2), backend, device)


@pytest.mark.parametrize("dtype", mark_full_except([torch.float32], DTYPES))
def test_batched_transposed_matrices_with_blocks_longer_than_tile(backend, device, dtype):
    check_views(make_weights(2, 32, 320, dtype=dtype), "q2f,block=256,scale=f16", [(True, False)], backend, device)


def test_unaligned_row_count_with_per_column_scales(backend, device):
    check_views(make_weights(131, 48), "q8s,block=-1x1", [(False, False)], backend, device)


def test_view_with_precomputed_scales_and_nan_input(backend, device):
    x, scales = make_weights(48, 32), torch.linspace(1e-3, 5e-3, 96).view(32, 3)
    options = {"scheme": "nvfp4", "scales": scales, "global_scale": 0.5}
    assert_same_quantized(qm.quantize(x.to(device).T, backend=backend, **options), qm.quantize(x.T, **options))
    x[40, 7] = torch.nan
    with pytest.raises(qm.QuantmillError, match=r"\[7, 40\]"):
        qm.quantize(x.to(device).T, "nvfp4", backend=backend)
