"""Tests that require a real GPU. `make gpu-check` runs them."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import quantmill as qm
from quantmill.backends.gpu.kernels import VectorKernel
from quantmill.checkpoint import dequantize_checkpoint, quantize_checkpoint
from quantmill.ops.device_transfer import download_tensor, upload_tensor
from quantmill.registry.probing import GPU_RUNNERS
from quantmill.registry.selection import REGISTRY

from tests.support.helpers import (
    assert_equals_reference,
    assert_same_bits,
    assert_same_quantized,
    make_all_finite_values,
    make_weights,
)

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["triton", "cupy"])]
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("value", ["e4m3", "e5m2", "e2m1"])
def test_integer_encoders_match_reference_on_gpu(backend, value):
    (runner,) = (candidate for candidate in GPU_RUNNERS if candidate.backend == backend)
    with REGISTRY.prefer_kernels(VectorKernel(runner, hardware=False)):
        assert_equals_reference(make_all_finite_values(torch.bfloat16), f"{value},block=32", backend, GPU)


def test_kernels_wait_for_earlier_work_on_a_side_stream(backend):
    x = make_weights(2048, 4096)
    expected, source = qm.quantize(x, "nvfp4"), x.to(GPU)
    qm.dequantize(qm.quantize(source, "nvfp4", backend=backend), backend=backend)
    delayed_input = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        q = qm.quantize(delayed_input.copy_(source), "nvfp4", backend=backend)
        assert_same_quantized(q, expected)
        assert_same_bits(qm.dequantize(q, backend=backend), qm.dequantize(expected))


@pytest.mark.parametrize("scheme", ["int4", "int4,block=127"])
def test_element_count_above_int32_range(backend, scheme):
    repeated_rows = make_weights(257, 4096)
    expected, x = qm.quantize(repeated_rows, scheme), repeated_rows.to(GPU).repeat(2100, 1)
    assert x.numel() > 2**31
    q = qm.quantize(x, scheme, backend=backend)
    assert (q.data.view(2100, 257, -1) == expected.data.to(GPU)).all()
    assert (qm.dequantize(q, out=x, backend=backend).view(2100, 257, -1) == qm.dequantize(expected).to(GPU)).all()


def test_launch_from_thread_without_cuda_context(backend):
    q = qm.quantize(make_weights(64, 256).to(GPU), "int4", backend=backend)
    expected = qm.dequantize(q, backend=backend)
    out = torch.zeros_like(expected)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(qm.dequantize, q, out=out, backend=backend).result()
    assert_same_bits(out, expected)


def test_launch_on_non_current_device(backend):
    assert_equals_reference(make_weights(64, 256), "fp8", backend, torch.device("cuda", torch.cuda.device_count() - 1))


def test_checkpoint_output_on_gpu_matches_cpu(backend, tmp_path):
    qm.save_file({f"w{index}": make_weights(4500, 2048, seed=index) for index in range(4)}, tmp_path / "in")
    for device, name in (("cpu", "numba"), ("cuda", backend)):
        report = quantize_checkpoint(tmp_path / "in", tmp_path / device, "nvfp4", device=device, backend=name)
        assert report["kernels"][0].startswith(name)
        dequantize_checkpoint(tmp_path / device, tmp_path / f"{device}.plain", device=device, backend=name)
    for suffix in ("", ".plain"):
        assert (tmp_path / f"cuda{suffix}").read_bytes() == (tmp_path / f"cpu{suffix}").read_bytes()


def test_transfer_of_tensor_larger_than_pinned_buffers(backend):
    x = make_weights(5000, 4096)
    dequantized = qm.dequantize(qm.quantize(upload_tensor(x, GPU), "int8", backend=backend), backend=backend)
    assert_same_bits(download_tensor(dequantized), qm.dequantize(qm.quantize(x, "int8")))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_reports_no_errors(backend, tool):
    assert shutil.which("compute-sanitizer"), "compute-sanitizer, from the CUDA toolkit, is not on PATH"
    options = f"['nvfp4', 'fp8-block'], {backend!r}, 'bf16', [(130, 144), (5, 37)], require='cuda'"
    code = f"""
import quantmill as qm, torch
assert qm.parity({options})['ok']
x = torch.randn(144, 320, device='cuda', dtype=torch.bfloat16)
q = qm.quantize(x.T, 'nvfp4', backend={backend!r}).transpose(0, 1)
qm.linear(x[:3], q.contiguous({backend!r}), backend={backend!r})
qm.linear(x[:20], qm.quantize(qm.dequantize(q, backend={backend!r}), 'int4', backend={backend!r}), backend={backend!r})
torch.cuda.synchronize()"""
    # Without torch's caching allocator, each tensor is a separate allocation whose bounds the sanitizer checks.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "QUANTMILL_EMULATE": "0"}
    command = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode",
        "3",
        "--report-api-errors",
        "no",
        sys.executable,
        "-c",
        code,
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
