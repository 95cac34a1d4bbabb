"""Tests of quantize_tensors, and of the number of launches and synchronizations in each GPU call."""

from functools import partial
from unittest import mock

import pytest
import torch

import quantmill as qm
from quantmill.backends.gpu import runner
from quantmill.backends.problem import get_problem
from quantmill.checkpoint import quantize_checkpoint
from quantmill.ops import host_batches
from quantmill.ops.device_transfer import group_transfers

from benchmarks.gpu.stub_driver import use_stub_driver
from tests.support.helpers import (
    TARGETS,
    assert_same_bits,
    assert_same_quantized,
    make_activations,
    make_weights,
    mark_full_except,
)

parametrize_targets = pytest.mark.parametrize(("backend", "device"), TARGETS)
SHAPES = [(4, 256), (128,), (2, 3, 128), (5, 48), (3, 48), (7, 20), (0, 128), (2, 400)]


@parametrize_targets
@pytest.mark.parametrize("method", mark_full_except(["absmax"], ["absmax", "search"]))
@pytest.mark.parametrize("scheme", mark_full_except(["int4"], ["int4", "int8", "nvfp4", "q8s"]))
def test_batch_results_equal_individual_quantize_calls(backend, device, scheme, method):
    tensors = {f"w{index}": make_weights(*shape, seed=index) for index, shape in enumerate(SHAPES)}
    tensors |= {"view": make_weights(128, 4).T, "float32": make_weights(4, 256, dtype=torch.float32)}
    results = qm.quantize_tensors({name: x.to(device) for name, x in tensors.items()}, scheme, method, backend=backend)
    assert list(results) == list(tensors)
    for name, x in tensors.items():
        assert_same_quantized(results[name], qm.quantize(x, scheme, method, backend="reference"))


@parametrize_targets
@pytest.mark.parametrize(
    ("scheme", "value", "message"),
    [
        ("int4", torch.nan, r"tensor 'second': .*\[2, 5\]"),
        ("nvfp4", -torch.inf, r"tensor 'second': .*\[2, 5\]"),
        ("int4,scale=f16", 1e6, "tensor 'second': .* would clip"),
    ],
)
def test_error_names_tensor_and_error_flag_is_reset(backend, device, scheme, value, message):
    tensors = {name: make_weights(4, 128).to(device) for name in ("first", "second", "third")}
    tensors["second"][2, 5] = value
    with pytest.raises(qm.QuantmillError, match=message):
        qm.quantize_tensors(tensors, scheme, backend=backend)
    assert_same_quantized(
        qm.quantize(tensors["first"], scheme, backend=backend), qm.quantize(make_weights(4, 128), scheme)
    )


@parametrize_targets
@pytest.mark.parametrize(("factor", "is_rejected"), [(1.0, False), (1.0008, False), (1.0012, True)])
def test_clipping_threshold_is_equal_on_all_backends(backend, device, factor, is_rejected):
    x = torch.full((1, 128), 7.5 * 65504 * factor)
    if is_rejected:
        with pytest.raises(qm.QuantmillError, match="would clip"):
            qm.quantize(x.to(device), "int4,scale=f16", backend=backend)
    else:
        assert_same_quantized(
            qm.quantize(x.to(device), "int4,scale=f16", backend=backend), qm.quantize(x, "int4,scale=f16")
        )


@pytest.mark.parametrize(("backend", "device"), [target for target in TARGETS if "cupy" in target.id])
def test_merged_multi_pass_search_reports_index_within_tensor(backend, device):
    tensors = {name: make_weights(1, 32784).to(device) for name in ("first", "second")}
    tensors["second"][0, 7] = torch.nan
    with pytest.raises(qm.QuantmillError, match=r"tensor 'second': .*\[0, 7\]"):
        qm.quantize_tensors(tensors, "int8,scale=ue8m0", "search", backend=backend)


def test_non_mapping_input_is_rejected():
    with pytest.raises(qm.QuantmillError, match="tensors must be a mapping from names to tensors, not list"):
        qm.quantize_tensors([torch.ones(4)], "int4")


def test_launch_and_synchronization_counts():
    x, tokens = make_weights(16, 256), make_activations(2, 256, dtype=torch.bfloat16)
    expected, tensors = qm.quantize(x, "nvfp4", "search"), {str(index): x for index in range(100)}
    with use_stub_driver(runs_kernels=True) as count_calls:
        assert count_calls(partial(qm.quantize, x, "int4")) == (1, 1)
        assert count_calls(partial(qm.quantize, x, "nvfp4", "search")) == (3, 1)
        assert count_calls(partial(qm.quantize, x.T, "int4")) == (1, 1)
        assert count_calls(partial(qm.quantize_tensors, tensors, "int4", backend="cupy")) == (1, 1)
        assert count_calls(partial(qm.quantize_tensors, {"a": x, "b": x}, "nvfp4")) == (6, 1)
        assert count_calls(partial(qm.dequantize, expected)) == (1, 0)
        assert count_calls(partial(qm.linear, tokens, expected)) == (1, 0)
        planned_count = runner.get_launcher.cache_info().misses
        assert_same_quantized(qm.quantize(x.clone(), "nvfp4", "search"), expected)
        assert runner.get_launcher.cache_info().misses == planned_count


def test_job_launches_twice_per_chunk_without_synchronizing(tmp_path):
    qm.save_file({f"w{index}": make_weights(8, 256, seed=index) for index in range(3)}, tmp_path / "source")
    with use_stub_driver(runs_kernels=True) as count_calls:
        assert count_calls(
            partial(quantize_checkpoint, tmp_path / "source", tmp_path / "actual", "int4", device="cpu")
        ) == (6, 0)


def test_small_tensors_of_one_dtype_share_a_transfer():
    tensors = [
        make_weights(3),
        make_weights(16),
        make_weights(1 << 20),
        make_weights(16, dtype=torch.float32),
        make_weights(32),
    ]
    assert sorted(group_transfers(tensors)) == [[1, 4, 0], [2], [3]]


@pytest.mark.parametrize(
    ("operation", "shapes", "core_count", "backend", "expected"),
    [
        ("quantize", [(8192, 8192)], 1, None, "cpu"),
        ("search", [(16, 256)] * 1000, 1, None, "cpu"),
        ("search", [(8192, 8192)], 1, None, "gpu"),
        ("search", [(8192, 8192)], 64, None, "cpu"),
        ("dequantize", [(16, 256)], 64, "cupy", "gpu"),
    ],
)
def test_host_batch_selects_fastest_device(operation, shapes, core_count, backend, expected):
    problems = [get_problem(qm.Scheme.parse("int4"), shape, torch.bfloat16) for shape in shapes]
    with mock.patch.multiple(host_batches, get_thread_budget=lambda: core_count, find_device=lambda *_: "gpu"):
        assert str(host_batches.choose_batch_device(operation, problems, backend)) == expected


@parametrize_targets
@pytest.mark.parametrize("scheme", mark_full_except(["int4"], ["int4", "nvfp4"]))
def test_host_batch_device_round_trip(backend, device, scheme):
    tensors = {f"w{index}": make_weights(*shape, seed=index) for index, shape in enumerate(SHAPES)}
    device = torch.empty(0, device=device).device
    quantized = host_batches.quantize_on_device(tensors, qm.Scheme.parse(scheme), "absmax", backend, device)
    dequantized = host_batches.dequantize_on_device(quantized, None, backend, device)
    for name, x in tensors.items():
        assert quantized[name].device == dequantized[name].device == x.device
        assert_same_quantized(quantized[name], qm.quantize(x, scheme))
        assert_same_bits(dequantized[name], qm.dequantize(quantized[name]))
