"""A stub CUDA driver, so that the CuPy backend's real launch path runs on CPU tensors.

As a script, it prints the host time of each kind of call.
"""

import ctypes
import subprocess
import timeit
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton

import quantmill as qm
from quantmill.backends import error_flags
from quantmill.backends.cupy import driver, host, runner
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.disk_cache import get_cached_file
from quantmill.registry.built_in_kernels import create_gpu_kernels
from quantmill.registry.selection import REGISTRY

from benchmarks.timing import print_table

# A CUfunction handle is the address of the emulated kernel, or null for a no-op.
SOURCE = """
#include <cuda.h>
#include <mutex>
// The emulation has static state.
static std::mutex launch_mutex;
extern "C" {
int launch_count;
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  std::lock_guard<std::mutex> lock(launch_mutex);
  launch_count++;
  bool is_linear = config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ == 1;
  if (!is_linear || config->blockDimX % 32 || config->sharedMemBytes || config->hStream || config->numAttrs || extra)
    return CUDA_ERROR_INVALID_VALUE;
  if (function) reinterpret_cast<void (*)(void*, unsigned)>(function)(parameters[0], config->gridDimX);
  return CUDA_SUCCESS;
}
}"""
CUDA_HEADERS = Path(triton.__file__).parent / "backends/nvidia/include"


@cache
def load_stub():
    def compile_stub(path):
        command = ["g++", "-x", "c++", "-shared", "-fPIC", f"-I{CUDA_HEADERS}", "-o", path, "-"]
        subprocess.run(command, input=SOURCE, text=True, check=True)

    return ctypes.CDLL(str(get_cached_file("so", SOURCE, compile_stub)))


class StubbedRunner(runner.CupyRunner):
    def __init__(self, runs_kernels):
        self.runs_kernels = runs_kernels

    def get_unsupported_reason(self, properties):
        return None

    def prepare_launcher(self, launch, device):
        library = host.load_library(launch) if self.runs_kernels else None
        return driver.create_launcher(library and ctypes.cast(library.launch_kernel, ctypes.c_void_p).value, launch, 0)


@contextmanager
def use_stub_driver(runs_kernels):
    """Selects the CuPy kernels without self-checks. Yields `count_calls(call)`, which returns (launches, syncs)."""
    stub, counters, stub_runner = load_stub(), SimpleNamespace(sync_count=0), StubbedRunner(runs_kernels)
    launch_count = ctypes.c_int.in_dll(stub, "launch_count")

    def count_sync(_device):
        counters.sync_count += 1

    def count_calls(call):
        launch_count.value = counters.sync_count = 0
        # `Tensor.item` also synchronizes.
        with mock.patch.object(torch.Tensor, "item", autospec=True, side_effect=torch.Tensor.item) as read_item:
            call()
        return launch_count.value, counters.sync_count + read_item.call_count

    with ExitStack() as stack:
        for owner, name, value in (
            (driver, "load_driver", lambda: stub),
            (torch._C, "_cuda_getDevice", int),
            (torch._C, "_cuda_getCurrentRawStream", int),
            (error_flags, "synchronize_stream", count_sync),
            (REGISTRY, "get_device_properties", lambda _device: DeviceProperties("stub", "nvidia", "sm_90")),
            (REGISTRY, "_check", lambda *_: None),
        ):
            stack.enter_context(mock.patch.object(owner, name, value, create=owner is torch._C))
        stack.enter_context(REGISTRY.prefer_kernels(*create_gpu_kernels([stub_runner])))
        yield count_calls


def main():
    x = torch.randn(256, 1024, dtype=torch.bfloat16)
    q, rows = qm.quantize(x, "int4"), []
    calls = {
        "`qm.quantize`, `int4`": partial(qm.quantize, x, "int4"),
        "`qm.quantize`, `nvfp4`": partial(qm.quantize, x, "nvfp4"),
        "`qm.dequantize`": partial(qm.dequantize, q),
        "`qm.linear`": partial(qm.linear, x[:1], q),
    }
    with use_stub_driver(runs_kernels=False) as count_calls:
        for name, call in calls.items():
            microseconds = min(timeit.repeat(call, number=100, repeat=300)) * 1e4
            rows.append([name, f"{microseconds:.1f} µs", *map(str, count_calls(call))])
    print_table(["call", "host time", "launches", "waits"], rows)


if __name__ == "__main__":
    main()
