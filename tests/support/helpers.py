"""Parameters, input generators and assertions shared by the tensor tests."""

import os
import platform
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import quantmill as qm
from quantmill.backends.dtypes import view_as_integers
from quantmill.backends.gpu.matmul_planning import get_gemv_split_count
from quantmill.backends.gpu.runner import get_launcher
from quantmill.backends.numba.kernel import VectorKernel
from quantmill.backends.numba.launch.gemv_launcher import get_gemv_launcher
from quantmill.backends.problem import get_problem
from quantmill.registry.selection import REGISTRY

_ROOT = Path(__file__).parents[2]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}
BACKENDS = ["reference", "numba", "triton", "cupy"]
# Each optimized backend with its device. On the CPU, triton and cupy are emulated.
TARGETS = [
    *(pytest.param(backend, "cpu", id=backend) for backend in BACKENDS[1:]),
    *(pytest.param(backend, "cuda", id=f"{backend}-gpu", marks=pytest.mark.gpu) for backend in BACKENDS[2:]),
]
GPU_TARGETS = TARGETS[1:]


def mark_full_except(ci_values, values):
    """Returns `values` as pytest parameters. Those not in `ci_values` are marked `full`, which CI skips."""
    return [value if value in ci_values else pytest.param(value, marks=pytest.mark.full) for value in values]


def run_in_subprocess(code, baseline_cpu=False, **environment):
    """Runs `code` and returns its stdout. With `baseline_cpu`, Numba targets AVX2 on x86, else a generic CPU."""
    if baseline_cpu:
        features = "+avx2,+fma,+f16c" if platform.machine() == "x86_64" else ""
        environment |= {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", "import quantmill as qm; from tests.support.helpers import *\n" + code]
    result = subprocess.run(
        command, env=os.environ | environment, cwd=_ROOT, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def override_planning(module, name, value):
    """Patches a planning constant, and clears the launcher caches on entry and on exit."""
    caches = (get_launcher, get_gemv_split_count, get_gemv_launcher)
    with mock.patch.object(module, name, value):
        for cache in caches:
            cache.cache_clear()
        yield
    for cache in caches:
        cache.cache_clear()


def make_weights(*shape, dtype=torch.bfloat16, seed=0, scale=0.02):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def make_all_finite_values(dtype):
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    return values[values.isfinite()]


def add_float_neighbors(values):
    """Returns `values` as float32, together with the adjacent float32 below and above each."""
    values = np.asarray(values, np.float32)
    return np.concatenate([np.nextafter(values, -np.inf), values, np.nextafter(values, np.inf)])


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.cpu(), expected.cpu()
    mismatches = (view_as_integers(actual) != view_as_integers(expected)).nonzero()
    if len(mismatches):
        index = tuple(mismatches[0].tolist())
        raise AssertionError(
            f"{len(mismatches)} mismatches; at index {index}, got {actual[index]}, expected {expected[index]}"
        )


def assert_same_quantized(actual, expected):
    assert (actual.scheme, actual.shape, actual.dtype) == (expected.scheme, expected.shape, expected.dtype)
    assert_same_bits(actual.scales, expected.scales)
    assert_same_bits(actual.data, expected.data)
    assert (actual.global_scale is None) == (expected.global_scale is None)
    if expected.global_scale is not None:
        assert_same_bits(actual.global_scale, expected.global_scale)


def assert_equals_reference(x, scheme, backend="numba", device="cpu", **options):
    expected = qm.quantize(x, scheme, backend="reference", **options)
    assert_same_quantized(qm.quantize(x.to(device), scheme, backend=backend, **options), expected)
    assert_same_bits(qm.dequantize(expected.to(device), backend=backend), qm.dequantize(expected, backend="reference"))
    assert not REGISTRY.disabled_kernels


def make_activations(*shape, dtype=torch.float32):
    outliers = torch.rand(shape, generator=torch.Generator().manual_seed(2)) < 0.01
    return (make_weights(*shape, dtype=torch.float32, seed=1, scale=1) * torch.where(outliers, 100, 1)).to(dtype)


def assert_within_tolerance(x, q, bias=None, backend="numba", device="cpu"):
    exact = x.double() @ qm.dequantize(q, torch.float32, backend="reference").double().T
    exact += 0 if bias is None else bias.double()
    actual = qm.linear(x.to(device), q.to(device), bias if bias is None else bias.to(device), backend).cpu()
    assert (actual.shape, actual.dtype) == (exact.shape, x.dtype)
    assert (actual.double() - exact).norm() <= TOLERANCES[x.dtype] * exact.norm()
    assert not REGISTRY.disabled_kernels
    return actual


class TiesAwayKernel(VectorKernel):
    """Rounds ties away from zero, a defect that random inputs do not detect."""

    backend = name = "faulty"

    def quantize(self, problem, x, precomputed_scales, out):
        amax = super().quantize(problem, x, precomputed_scales, out)
        float32_problem = get_problem(problem.scheme, problem.shape, torch.float32)
        super().quantize(float32_problem, x.float() * (1 + 2**-22), out.scales.float(), out)
        return amax
