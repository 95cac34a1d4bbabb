"""Tests the Numba backend's tiling, threading and compilation."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import quantmill as qm
from quantmill.backends import constants, thread_budget
from quantmill.backends import numba as numba_backend
from quantmill.backends.cpu_quota import read_cpu_quota
from quantmill.backends.numba.codegen import compilation
from quantmill.backends.numba.launch.threads import get_thread_count
from quantmill.formats import floats, search

from tests.support.helpers import (
    assert_equals_reference,
    assert_same_bits,
    assert_same_quantized,
    make_weights,
    run_in_subprocess,
)


@pytest.mark.parametrize("shape", [(1100, 2048), (270, 8203), (2, 1_100_001), (3, 700, 1031), (70_001, 33)])
@pytest.mark.parametrize(
    "block", ["1", "7", "16", "24", "48", "128", "1027", "20001", "row", "tensor", "128x128", "-1x1", "600x100"]
)
def test_multi_tile_tensors_match_reference(shape, block):
    assert_equals_reference(make_weights(*shape), f"q4f,block={block},scale=bf16")


def test_concurrent_calls_match_reference():
    inputs = [
        (make_weights(1100, 2048, seed=seed), scheme)
        for seed, scheme in enumerate(["int4", "nvfp4", "fp8-block", "q8s"])
    ]
    expected = [qm.quantize(*arguments, backend="reference") for arguments in inputs]
    with ThreadPoolExecutor(16) as threads:
        for index, actual in enumerate(
            threads.map(lambda arguments: qm.quantize(*arguments, backend="numba"), inputs * 16)
        ):
            assert_same_quantized(actual, expected[index % 4])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_after_first_call_does_not_deadlock():
    x = make_weights(1100, 2048)
    expected = qm.quantize(x, "int4").data.numpy().tobytes()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(qm.quantize(x, "int4").data.numpy().tobytes() != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("scheme", ["int4", "nvfp4,packed_dim=1", "q2s,block=-1x1", "fp8-block", "q8s,packed_dim=1"])
@pytest.mark.parametrize("shape", [(1100, 2051), (40, 70_001), (3, 1031, 700)])
def test_multi_region_strided_tensors_match_reference(shape, scheme):
    x = make_weights(*shape[::-1]).permute(*reversed(range(len(shape))))
    for strided_input in (x, x[..., ::2]):
        assert_equals_reference(strided_input, scheme)
    view = qm.quantize(x, scheme).transpose(0, -1)
    assert_same_quantized(view.contiguous("numba"), view.contiguous("reference"))


def test_compiled_kernel_count_is_bounded_across_shapes():
    code = """
from quantmill.backends.numba.codegen.compilation import _compile_cached
for size in range(300):
    qm.dequantize(qm.quantize(make_weights(1 + size % 7, 100 + 13 * size), 'int4'))
print(_compile_cached.cache_info().currsize)"""
    assert int(run_in_subprocess(code)) <= 6


@pytest.mark.full
def test_element_count_above_32_bits_matches_reference():
    """The rows repeat with a prime period, so an offset that overflows reads different values."""
    period = make_weights(257, 4096)
    x = period.repeat(4100, 1)
    assert x.numel() > 2**32
    expected = qm.quantize(period, "nvfp4", backend="reference")
    q = qm.quantize(x, "nvfp4")
    assert all(part.equal(expected.data) for part in q.data.split(257))
    assert_same_bits(q.scales[-257:], expected.scales)
    qm.dequantize(q, out=x)
    for start in (0, 257 * 2050, 257 * 4099):
        assert_same_bits(x[start : start + 257], qm.dequantize(expected))
    assert_same_bits(
        q.transpose(0, 1).contiguous().data[:, -257:],
        qm.QuantizedTensor(
            data=q.data[-514:],
            scales=q.scales[-514:],
            global_scale=q.global_scale,
            shape=(514, 4096),
            scheme="nvfp4",
            dtype=q.dtype,
        )
        .transpose(0, 1)
        .contiguous("reference")
        .data,
    )


def count_cache_saves_and_loads(cache_directory):
    code = "assert_equals_reference(make_weights(4, 256), 'int4')"
    log = run_in_subprocess(code, NUMBA_CACHE_DIR=str(cache_directory), NUMBA_DEBUG_CACHE="1")
    return log.count("data saved"), log.count("data loaded")


def zero_machine_code(path):
    content = bytearray(path.read_bytes())
    start = content.index(b"\x7fELF") + 64
    content[start : start + 256] = bytes(256)
    path.write_bytes(content)


def test_source_digest_changes_with_every_compiled_source_file(monkeypatch):
    backend_directory = Path(numba_backend.__file__).parent
    paths = [*backend_directory.rglob("*.py"), *(Path(module.__file__) for module in (constants, floats, search))]
    assert {"codegen", "intrinsics"} <= {path.parent.name for path in paths}
    compute_digest, read_bytes = compilation._compute_source_digest.__wrapped__, Path.read_bytes
    original_digest = compute_digest()
    for edited in paths:
        monkeypatch.setattr(Path, "read_bytes", lambda path, edited=edited: read_bytes(path) + b"#" * (path == edited))
        assert compute_digest() != original_digest, edited


def test_disk_cache_is_reused_and_corrupt_files_are_replaced(tmp_path):
    assert count_cache_saves_and_loads(tmp_path) == (2, 0)
    index_paths, data_paths = sorted(tmp_path.rglob("*.nbi")), sorted(tmp_path.rglob("*.nbc"))
    index_paths[0].write_bytes(b"")
    zero_machine_code(data_paths[1])
    assert count_cache_saves_and_loads(tmp_path)[0] == 2
    data_paths[0].write_bytes(b"")
    assert count_cache_saves_and_loads(tmp_path) == (1, 1)
    assert count_cache_saves_and_loads(tmp_path) == (0, 2)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("0::/pod/app", {"pod/other/cpu.max": "100000 100000"}, None),
        ("4:cpu,cpuacct:/docker/1\n0::/", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cpu_quota_limits_the_thread_count(tmp_path, monkeypatch, membership, files, expected):
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(thread_budget, "read_cpu_quota", lambda: read_cpu_quota(tmp_path))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert get_thread_count() == (expected or 64)
    limits = []
    monkeypatch.setattr(torch, "set_num_threads", limits.append)
    thread_budget.apply_cpu_quota()
    assert limits == ([expected] if expected else [])


def test_baseline_cpu_target_matches_reference():
    code = """
for scheme in ('int4', 'nvfp4', 'fp8-block', 'q2s,block=7,scale=f16'):
    assert_equals_reference(make_weights(130, 1001), scheme)
assert_equals_reference(make_all_finite_values(torch.float16), 'e5m2,block=32')
print('compared')"""
    assert "compared" in run_in_subprocess(code, baseline_cpu=True)


def test_fork_before_import_does_not_deadlock():
    code = """
import os, signal, torch
x = torch.randn(2048, 4096) * 2
if not os.fork():
    signal.alarm(100)
    import quantmill
    os._exit(quantmill.quantize(x, "int8").data.shape != (2048, 1024))
print(os.wait()[1])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n"
