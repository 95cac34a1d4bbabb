"""The list of quantmill's own kernels. For each operation, the fastest kernel comes first."""

from collections.abc import Collection

from quantmill.backends.cupy.runner import HostRunner
from quantmill.backends.gpu.feedback_kernel import GpuFeedbackKernel
from quantmill.backends.gpu.kernels import CodecKernel, StridedKernel, TiledKernel, VectorKernel
from quantmill.backends.gpu.matmul_kernels import GemmKernel, GemvKernel
from quantmill.backends.gpu.runner import Runner
from quantmill.backends.kernel import Kernel
from quantmill.backends.matmul.dequantize_matmul import DequantizeMatmulKernel
from quantmill.backends.matmul.half_matmul import HalfMatmulKernel
from quantmill.backends.numba import kernel as numba
from quantmill.backends.reference.feedback import ReferenceFeedbackKernel
from quantmill.backends.reference.kernel import ReferenceKernel, ReferenceMatmulKernel
from quantmill.backends.triton.runner import InterpretedRunner
from quantmill.registry.probing import GPU_RUNNERS


def create_built_in_kernels() -> list[Kernel]:
    numba_kernels = [numba.VectorKernel(), numba.StridedKernel()]
    return [
        *create_gpu_kernels(GPU_RUNNERS, use_hardware_conversions=True),
        numba.GemvKernel(),
        numba.NumbaFeedbackKernel(),
        *map(DequantizeMatmulKernel, numba_kernels),
        *numba_kernels,
        *create_gpu_kernels([InterpretedRunner(), HostRunner()]),
        ReferenceMatmulKernel(),
        ReferenceFeedbackKernel(),
        ReferenceKernel(),
    ]


def create_gpu_kernels(runners: Collection[Runner], use_hardware_conversions: bool = False) -> list[Kernel]:
    codec_kernels: list[CodecKernel] = [
        kernel_class(runner, hardware)
        for kernel_class in (VectorKernel, TiledKernel)
        for hardware in ((True, False) if use_hardware_conversions else (False,))
        for runner in runners
    ]
    codec_kernels += map(StridedKernel, runners)
    return [
        *map(GemmKernel, runners),
        *map(GemvKernel, runners),
        *map(HalfMatmulKernel, codec_kernels),
        *map(DequantizeMatmulKernel, codec_kernels),
        *codec_kernels,
        *map(GpuFeedbackKernel, runners),
    ]
