"""The Kernel implementations of the Numba backend."""

import platform

from numba.core import config
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.feedback import FeedbackBuffers, FeedbackKernel, FeedbackProblem
from quantmill.backends.kernel import (
    Kernel,
    KernelRequest,
    MatmulKernel,
    QuantizationKernel,
    get_gemv_unsupported_reason,
)
from quantmill.backends.layout import Layout
from quantmill.backends.numba.codegen.compilation import get_cpu_features
from quantmill.backends.numba.launch import feedback_launcher, staging
from quantmill.backends.numba.launch.copy_launcher import copy_tensor
from quantmill.backends.numba.launch.gemv_launcher import get_gemv_launcher
from quantmill.backends.numba.launch.launcher import compute_squared_sums, get_launcher
from quantmill.backends.problem import QuantizationProblem


def get_unavailable_reason() -> str | None:
    if config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if platform.machine() == "x86_64" and "+f16c" not in get_cpu_features():
        return "the F16C instructions are not supported by this CPU or not enabled in NUMBA_CPU_FEATURES"
    return None


class _NumbaKernel(Kernel):
    backend = "numba"
    _supported_flags: int = Layout.MISALIGNED | Layout.RAGGED | Layout.MULTI_TILE_BLOCKS

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        if properties.vendor != "cpu":
            return "it runs on the CPU only"
        return properties.unusable.get(self.backend) or request.layout.get_unsupported_reason(self._supported_flags)


class GemvKernel(_NumbaKernel, MatmulKernel):
    # Reports list it under the vector kernel's name.
    name = "numba/vector"

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        return super().get_unsupported_reason(request, properties) or get_gemv_unsupported_reason(request)

    def compute_matmul(
        self, problem: QuantizationProblem, x: Tensor, weight: QuantizedBuffers, bias: Tensor | None, out: Tensor
    ) -> None:
        get_gemv_launcher(problem, x.numel() // problem.shape[1])(x, weight, bias, out)


class NumbaFeedbackKernel(_NumbaKernel, FeedbackKernel):
    # Reports list it under the vector kernel's name.
    name = "numba/vector"

    def round_tiles(self, problem: FeedbackProblem, buffers: FeedbackBuffers, diagonal: int) -> None:
        feedback_launcher.round_tiles(problem, buffers, diagonal)


class _NumbaQuantizationKernel(_NumbaKernel, QuantizationKernel):
    def compute_block_errors(
        self,
        problem: QuantizationProblem,
        x: Tensor,
        importance: Tensor | None,
        reciprocals: Tensor,
        rounding_bias: float,
    ) -> Tensor:
        return get_launcher(problem, importance is not None).compute_block_errors(
            x.contiguous(), importance, reciprocals.contiguous(), rounding_bias
        )

    def copy_tensor(self, source: Tensor, target: Tensor) -> None:
        copy_tensor(source, target)

    def compute_squared_sums(self, x: Tensor, dequantized: Tensor) -> tuple[float, float]:
        return compute_squared_sums(x, dequantized)


class VectorKernel(_NumbaQuantizationKernel):
    name = "numba/vector"
    operations = ("amax", "quantize", "search", "dequantize")

    def compute_block_amax(self, problem: QuantizationProblem, x: Tensor) -> Tensor:
        return get_launcher(problem).compute_block_amax(x)

    def quantize(
        self, problem: QuantizationProblem, x: Tensor, precomputed_scales: Tensor | None, out: QuantizedBuffers
    ) -> float:
        return get_launcher(problem).quantize_tensor(
            x, precomputed_scales, out.read_global_scale(), out.data, out.scales
        )

    def quantize_with_search(
        self, problem: QuantizationProblem, x: Tensor, importance: Tensor | None, out: QuantizedBuffers
    ) -> float:
        launcher = get_launcher(problem, importance is not None)
        return launcher.search_scales(x, importance, out.read_global_scale(), out.data, out.scales)

    def dequantize(self, problem: QuantizationProblem, buffers: QuantizedBuffers, out: Tensor) -> None:
        get_launcher(problem).dequantize_tensor(buffers.data, buffers.scales, buffers.read_global_scale(), out)


class StridedKernel(_NumbaQuantizationKernel):
    name = "numba/strided"
    _supported_flags = ~Layout.CONTIGUOUS

    def compute_block_amax(self, problem: QuantizationProblem, x: Tensor) -> Tensor:
        return staging.compute_block_amax(problem, x)

    def quantize(
        self, problem: QuantizationProblem, x: Tensor, precomputed_scales: Tensor | None, out: QuantizedBuffers
    ) -> float:
        return staging.quantize_tensor(problem, x, precomputed_scales, out.read_global_scale(), out.data, out.scales)

    def quantize_with_search(
        self, problem: QuantizationProblem, x: Tensor, importance: Tensor | None, out: QuantizedBuffers
    ) -> float:
        return staging.quantize_tensor(
            problem, x, importance, out.read_global_scale(), out.data, out.scales, search=True
        )

    def dequantize(self, problem: QuantizationProblem, buffers: QuantizedBuffers, out: Tensor) -> None:
        staging.dequantize_tensor(problem, buffers.data, buffers.scales, buffers.read_global_scale(), out)

    def repack_codes(self, problem: QuantizationProblem, data: Tensor, out: Tensor) -> None:
        staging.repack_codes(problem, data, out)
