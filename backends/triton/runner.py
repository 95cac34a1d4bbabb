"""Runs the Triton kernels. Triton is imported at the first launch."""

import threading
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from quantmill.backends.gpu.emulation import EmulatedRunner
from quantmill.backends.gpu.launch import Launch
from quantmill.backends.gpu.runner import Launcher, Runner
from quantmill.backends.triton.tilings import choose_gemm_tiling

# Triton initializes a compiled kernel's handles without a lock.
_LOAD_LOCK = threading.Lock()


class _TritonPlanning(Runner):
    backend = "triton"
    gemv_warps_per_group = 4
    feedback_cols_per_warp = 32
    choose_gemm_tiling = staticmethod(choose_gemm_tiling)


class TritonRunner(_TritonPlanning):
    def prepare_launcher(self, launch: Launch, device: torch.device) -> Launcher:
        """Bypasses Triton's launch path, which recomputes the kernel's specialization on every call."""
        from quantmill.backends.triton.launcher import compile_kernel, get_constant_arguments

        constants, device_index = get_constant_arguments(launch), device.index
        get_device, get_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        run_compiled: Any = None

        def launch_kernel(*buffers: Tensor | None) -> None:
            nonlocal run_compiled
            if get_device() != device_index:
                with torch.cuda.device(device_index):
                    return launch_kernel(*buffers)
            if run_compiled is None:
                compiled = compile_kernel(
                    launch, [None if buffer is None else buffer.element_size() for buffer in buffers]
                )
                with _LOAD_LOCK:
                    run_compiled = compiled[launch.grid, 1, 1]
            addresses = [0 if buffer is None else buffer.data_ptr() for buffer in buffers]
            run_compiled(*addresses, *constants, stream=get_stream(device_index))
            return None

        return launch_kernel


class InterpretedRunner(EmulatedRunner, _TritonPlanning):
    worker_module = "quantmill.backends.triton.interpreter"
    # The interpreter's run time depends on the number of programs, not of elements.
    strided_words_per_block = 8192

    def get_missing_dependency(self) -> str | None:
        return None if find_spec("triton") else "triton is not installed; install quantmill's extra `emulate`"

    def get_worker_environment(self) -> dict[str, str]:
        return {"TRITON_INTERPRET": "1"}


def get_library_version() -> str:
    """Returns the Triton version. Raises if Triton is missing or is in interpreter mode."""
    import triton

    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set; use QUANTMILL_EMULATE=1 instead")
    return str(triton.__version__)
