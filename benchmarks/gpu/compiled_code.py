"""Compiles the GPU kernels for any architecture, without a GPU, and disassembles them.

As a script, it prints each preset's instruction count per element.
"""

import argparse
import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from quantmill.backends import quantize_driver
from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.cupy import nvrtc
from quantmill.backends.cupy.runner import CupyRunner
from quantmill.backends.cupy.source import build_source
from quantmill.backends.error_flags import ErrorFlags
from quantmill.backends.feedback import FeedbackBuffers, FeedbackProblem
from quantmill.backends.gpu.feedback_kernel import GpuFeedbackKernel
from quantmill.backends.gpu.kernels import StridedKernel, TiledKernel, VectorKernel
from quantmill.backends.gpu.matmul_kernels import GemmKernel, GemvKernel
from quantmill.backends.gpu.runner import CONVERSION_MIN_SM, Runner
from quantmill.backends.problem import get_problem
from quantmill.backends.triton.launcher import compile_kernel
from quantmill.backends.triton.runner import TritonRunner
from quantmill.formats.presets import PRESETS
from quantmill.formats.scheme import Scheme
from quantmill.formats.search import MAX_FEEDBACK_TILE_EDGE

from benchmarks.timing import print_table

RUNNERS = {"cupy": CupyRunner, "triton": TritonRunner}
KERNELS = {
    "vector": partial(VectorKernel, hardware=False),
    "hardware": partial(VectorKernel, hardware=True),
    "tiled": partial(TiledKernel, hardware=False),
    "tiled-hardware": partial(TiledKernel, hardware=True),
    "strided": StridedKernel,
    "gemm": GemmKernel,
}


@dataclass
class CompiledCode:
    # PTX, or AMD's assembly.
    text: str
    instructions: list[str]
    registers: int
    spilled_bytes: int


class RecordedLaunch(NamedTuple):
    launch: object
    item_sizes: list


class RecordingRunner(Runner):
    """Records the launches that `backend` would make, without running them."""

    def __init__(self, backend):
        self.backend, self.planner, self.launches = backend, RUNNERS[backend], []
        self.gemv_warps_per_group = self.planner.gemv_warps_per_group
        self.feedback_cols_per_warp = self.planner.feedback_cols_per_warp

    def choose_gemm_tiling(self, bits, token_count):
        return self.planner.choose_gemm_tiling(bits, token_count)

    def prepare_launcher(self, launch, device):
        def record_launch(*buffers):
            self.launches.append(
                RecordedLaunch(launch, [None if buffer is None else buffer.element_size() for buffer in buffers])
            )

        return record_launch


def record_launches(
    backend, operation, scheme, shape=(4096, 4096), dtype=torch.bfloat16, kind="vector", token_count=1, transposed=()
):
    """Returns the kernel's launches for `operation`. The buffers are never accessed, so they use no physical memory.

    `transposed` lists the column-major buffers: "tensor", "data" or both.
    """
    recorder, problem = RecordingRunner(backend), get_problem(Scheme.parse(scheme), shape, dtype)
    kernel = (GemvKernel if (operation, kind) == ("linear", "vector") else KERNELS[kind])(recorder)

    def allocate_buffer(name, shape, dtype):
        return torch.empty(shape[::-1], dtype=dtype).T if name in transposed else torch.empty(shape, dtype=dtype)

    x, data = (
        allocate_buffer("tensor", shape, dtype),
        allocate_buffer("data", problem.geometry.data_shape, problem.data_dtype),
    )
    scales = torch.empty(problem.geometry.scales_shape, dtype=problem.scales_dtype)
    buffers = QuantizedBuffers(data, scales, torch.ones(()) if problem.scheme.two_level else None)
    with ErrorFlags() as flags:
        {
            "amax": lambda: kernel.compute_block_amax(problem.per_tensor_problem, x),
            "quantize": lambda: quantize_driver.run_quantize(
                kernel, problem, x, None, None, buffers, "absmax", None, flags
            ),
            "search": lambda: quantize_driver.run_quantize(
                kernel, problem, x, None, None, buffers, "search", None, flags
            ),
            "errors": lambda: kernel.compute_block_errors(problem, x, None, torch.empty(scales.shape), 0.0),
            "dequantize": lambda: kernel.dequantize(problem, buffers, x),
            "linear": lambda: kernel.compute_matmul(
                problem, x[:token_count], buffers, None, x.new_empty(token_count, shape[0])
            ),
            "repack": lambda: kernel.repack_codes(
                problem, data, data.new_empty(problem.repack_problem.geometry.data_shape)
            ),
        }[operation]()
    return recorder.launches


def record_feedback_launch(backend, scheme, shape=(4096, 4096)):
    """Returns the launch that rounds the first diagonal of a weight with feedback."""
    recorder = RecordingRunner(backend)
    problem = FeedbackProblem(Scheme.parse(scheme), 1, *shape, MAX_FEEDBACK_TILE_EDGE, MAX_FEEDBACK_TILE_EDGE)
    buffers = FeedbackBuffers._make(torch.empty(1) for _ in FeedbackBuffers._fields)
    GpuFeedbackKernel(recorder).round_tiles(problem, buffers, diagonal=0)
    return recorder.launches[0]


def compile_launch(backend, recorded, target):
    """`target` is a compute capability such as 90, or an AMD architecture such as "gfx942"."""
    if backend == "cupy":
        return _read_cubin(*nvrtc.compile_source(build_source(recorded.launch, "device.cu"), target))
    gpu = GPUTarget("cuda", target, 32) if isinstance(target, int) else GPUTarget("hip", target, 64)
    # Uses Triton's launch path, so that arguments are specialized exactly as on a device.
    mock_driver = SimpleNamespace(
        get_current_device=lambda: str(gpu), get_current_stream=lambda _: 0, get_current_target=lambda: gpu
    )
    previous = triton.runtime.driver._active
    triton.runtime.driver.set_active(mock_driver)
    try:
        code = compile_kernel(*recorded).asm
    finally:
        triton.runtime.driver.set_active(previous)
    if "cubin" in code:
        return _read_cubin(code["cubin"], code["ptx"])
    counts = (
        int(re.search(rf"\.{name}:\s*(\d+)", code["amdgcn"])[1])
        for name in ("vgpr_count", "private_segment_fixed_size")
    )
    return CompiledCode(
        code["amdgcn"], re.findall(r"^\s+((?:[vs]|global|buffer|ds)_\w+)", code["amdgcn"], re.MULTILINE), *counts
    )


def _read_cubin(cubin, ptx):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        dump = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name], text=True, stderr=subprocess.DEVNULL
        )
    instructions = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", dump, re.MULTILINE)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump).groups())
    return CompiledCode(ptx, instructions, registers, stack)


def count_instructions_per_element(backend, operation, preset, sm):
    """The kernels have no loops, so this counts up to the last EXIT, which excludes the division's rare slow path."""
    conversion = Scheme.parse(preset).value if operation == "quantize" else "bf16"
    kind = "hardware" if sm >= CONVERSION_MIN_SM.get(conversion, 999) else "vector"
    recorded = record_launches(backend, operation, preset, kind=kind)[-1]
    instructions, config = compile_launch(backend, recorded, sm).instructions, recorded.launch.config
    last_exit = max(index for index, name in enumerate(instructions) if name == "EXIT")
    return (last_exit + 1) * config.thread_count / (config.tile_count * config.height * config.width)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, default=90)
    sm = parser.parse_args().sm
    columns = [(operation, backend) for operation in ("quantize", "dequantize") for backend in ("triton", "cupy")]
    rows = [
        [
            f"`{preset}`",
            *(
                f"{count_instructions_per_element(backend, operation, preset, sm):.1f}"
                for operation, backend in columns
            ),
        ]
        for preset in PRESETS
    ]
    print_table(["preset", *(f"{operation}, {backend}" for operation, backend in columns)], rows)


if __name__ == "__main__":
    main()
