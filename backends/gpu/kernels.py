"""The registry kernels that quantize and dequantize on a GPU. Each backend implements only a `Runner`."""

from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.constants import TILE_EDGE
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.gpu.planning import ScaleSource, get_conversion, plan_global_scale
from quantmill.backends.gpu.runner import Launcher, Runner, get_launcher
from quantmill.backends.gpu.strided_planning import Strides, get_axis_table, plan_strided
from quantmill.backends.gpu.tiled_planning import plan_tiled
from quantmill.backends.gpu.vector_planning import fits_one_tile, get_partial_amax_problem, plan_vector
from quantmill.backends.kernel import Kernel, KernelRequest, QuantizationKernel
from quantmill.backends.layout import Layout
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.formats.geometry import get_declared_extents


class GpuKernel(Kernel):
    def __init__(self, runner: Runner, family: str) -> None:
        self.runner, self.backend, self.emulated = runner, runner.backend, runner.emulated
        self.name = f"{runner.backend}/{family}{' (emulated)' if runner.emulated else ''}"

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        return self.runner.get_unsupported_reason(properties)


class CodecKernel(GpuKernel, QuantizationKernel):
    """The `start_` methods are asynchronous. They set `error_flag` if the input is non-finite or may be clipped."""

    def __init__(self, runner: Runner, family: str, hardware: bool) -> None:
        super().__init__(runner, f"{family}-hardware" if hardware else family)
        self._hardware = hardware

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        reason = super().get_unsupported_reason(request, properties) or self._get_unsupported_layout_reason(request)
        if reason or not self._hardware:
            return reason
        if not (conversion := get_conversion(request.operation, request.scheme.value, request.dtype)):
            return f"{request.operation!r} uses no hardware conversion instruction for this value type and dtype"
        probe_results = properties.conversions.get(self.backend, {})
        return probe_results.get(conversion, f"the {conversion} conversion was not probed")

    def can_start_search(self, problem: QuantizationProblem, importance: Tensor | None) -> bool:
        """Returns False if the search needs several passes with host computation between them."""
        return False

    def start_search(
        self,
        problem: QuantizationProblem,
        x: Tensor,
        importance: Tensor | None,
        out: QuantizedBuffers,
        error_flag: Tensor,
    ) -> None:
        weighted = importance is not None
        launcher = get_launcher(self.runner, x.device, plan_vector, "search", problem, self._hardware, "", weighted)
        launcher(x, *out, importance, error_flag)

    def start_global_scale(self, problem: QuantizationProblem, x: Tensor, method: str, out: QuantizedBuffers) -> None:
        partial_amax = self._compute_partial_amax(problem, x)
        launcher = get_launcher(self.runner, x.device, plan_global_scale, problem.scheme, method, partial_amax.numel())
        launcher(partial_amax, out.global_scale)

    def start_quantize(
        self,
        problem: QuantizationProblem,
        x: Tensor,
        scale_input: Tensor | None,
        out: QuantizedBuffers,
        error_flag: Tensor,
    ) -> None:
        scale_source: ScaleSource = "" if scale_input is None else "scales"
        if scale_input is None and not self._can_quantize_in_one_pass(problem):
            scale_input, scale_source = self.compute_block_amax(problem, x), "amax"
        launcher = self._get_launcher("quantize", problem, x, out.data, out.scales, scale_source)
        launcher(x, *out, scale_input, error_flag)

    def quantize(
        self, problem: QuantizationProblem, x: Tensor, precomputed_scales: Tensor | None, out: QuantizedBuffers
    ) -> float:
        """Synchronous. Only the multi-pass search calls it, and that search synchronizes with the device anyway."""
        self.start_quantize(problem, x, precomputed_scales, out, x.new_empty(1, dtype=torch.int32))
        return self.compute_block_amax(problem.per_tensor_problem, x).item()

    def compute_block_amax(self, problem: QuantizationProblem, x: Tensor) -> Tensor:
        block_amax = x.new_zeros(problem.geometry.scales_shape, dtype=torch.float32)
        self._get_launcher("amax", problem, x, None, block_amax)(x, block_amax)
        return block_amax

    def compute_block_errors(
        self,
        problem: QuantizationProblem,
        x: Tensor,
        importance: Tensor | None,
        reciprocals: Tensor,
        rounding_bias: float,
    ) -> Tensor:
        error_sums = x.new_zeros(reciprocals.shape, dtype=torch.int64)
        # With the last axis as the packed axis, the kernel can compute each element's column index.
        column_problem = get_problem(replace(problem.scheme, packed_dim=0), problem.shape, problem.dtype)
        launcher = _get_strided_launcher(
            self.runner, "errors", column_problem, x, None, error_sums, "", rounding_bias, importance is not None
        )
        launcher(x, reciprocals.contiguous(), importance, error_sums)
        return error_sums

    def dequantize(self, problem: QuantizationProblem, buffers: QuantizedBuffers, out: Tensor) -> None:
        self._get_launcher("dequantize", problem, out, buffers.data, buffers.scales)(out, *buffers)

    def _compute_partial_amax(self, problem: QuantizationProblem, x: Tensor) -> Tensor:
        return self.compute_block_amax(problem.per_tensor_problem, x)

    @abstractmethod
    def _get_unsupported_layout_reason(self, request: KernelRequest) -> str | None: ...

    @abstractmethod
    def _can_quantize_in_one_pass(self, problem: QuantizationProblem) -> bool:
        """Returns whether each block fits in one thread block, so that no separate amax pass is needed."""

    @abstractmethod
    def _get_launcher(
        self,
        operation: str,
        problem: QuantizationProblem,
        tensor: Tensor,
        data: Tensor | None,
        block_buffer: Tensor,
        scale_source: ScaleSource = "",
    ) -> Launcher: ...


class VectorKernel(CodecKernel):
    """Reads and writes each byte once, with 128-bit accesses, and keeps each block in registers."""

    operations = ("amax", "quantize", "search", "dequantize")

    def __init__(self, runner: Runner, hardware: bool) -> None:
        super().__init__(runner, "vector", hardware)

    def can_start_search(self, problem: QuantizationProblem, importance: Tensor | None) -> bool:
        return fits_one_tile(problem, importance is not None)

    def compute_block_amax(self, problem: QuantizationProblem, x: Tensor) -> Tensor:
        if not fits_one_tile(problem):
            return super().compute_block_amax(problem, x)
        # Each entry is written by exactly one thread block, so the buffer needs no zero-initialization.
        block_amax = x.new_empty(problem.geometry.scales_shape, dtype=torch.float32)
        self._get_launcher("amax", problem, x, None, block_amax)(x, block_amax)
        return block_amax

    def _compute_partial_amax(self, problem: QuantizationProblem, x: Tensor) -> Tensor:
        return self.compute_block_amax(get_partial_amax_problem(problem), x)

    def _get_unsupported_layout_reason(self, request: KernelRequest) -> str | None:
        return request.layout.get_unsupported_reason()

    _can_quantize_in_one_pass = staticmethod(fits_one_tile)

    def _get_launcher(
        self,
        operation: str,
        problem: QuantizationProblem,
        tensor: Tensor,
        data: Tensor | None,
        block_buffer: Tensor,
        scale_source: ScaleSource = "",
    ) -> Launcher:
        return get_launcher(self.runner, tensor.device, plan_vector, operation, problem, self._hardware, scale_source)


class TiledKernel(CodecKernel):
    """Supports transposed and sliced matrices, other packed axes and short blocks, by transposing in registers."""

    operations = ("amax", "quantize", "dequantize", "repack")
    checked_layout = Layout.MATRICES | Layout.COLUMN_MAJOR_TENSOR | Layout.COLUMN_MAJOR_DATA

    def __init__(self, runner: Runner, hardware: bool) -> None:
        super().__init__(runner, "tiled", hardware)

    def repack_codes(self, problem: QuantizationProblem, data: Tensor, out: Tensor) -> None:
        get_launcher(self.runner, data.device, plan_tiled, "repack", problem, Strides((), data.stride(), ()))(data, out)

    def _get_unsupported_layout_reason(self, request: KernelRequest) -> str | None:
        if Layout.MATRICES not in request.layout:
            return "the buffers must be aligned matrix views, with block extents that divide or are multiples of a tile"
        return None

    def _can_quantize_in_one_pass(self, problem: QuantizationProblem) -> bool:
        return all(0 < extent <= TILE_EDGE for extent in get_declared_extents(problem.scheme, 2))

    def _get_launcher(
        self,
        operation: str,
        problem: QuantizationProblem,
        tensor: Tensor,
        data: Tensor | None,
        block_buffer: Tensor,
        scale_source: ScaleSource = "",
    ) -> Launcher:
        strides = _get_strides(tensor, data, block_buffer)
        return get_launcher(
            self.runner, tensor.device, plan_tiled, operation, problem, strides, self._hardware, scale_source
        )


class StridedKernel(CodecKernel):
    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, "strided", hardware=False)

    def repack_codes(self, problem: QuantizationProblem, data: Tensor, out: Tensor) -> None:
        # Each source word is treated as one block of codes along the source's packed axis.
        _get_strided_launcher(self.runner, "repack", problem.repack_problem, None, out, data)(data, out)

    def _get_unsupported_layout_reason(self, request: KernelRequest) -> str | None:
        return None

    def _can_quantize_in_one_pass(self, problem: QuantizationProblem) -> bool:
        return False

    def _get_launcher(
        self,
        operation: str,
        problem: QuantizationProblem,
        tensor: Tensor,
        data: Tensor | None,
        block_buffer: Tensor,
        scale_source: ScaleSource = "",
    ) -> Launcher:
        return _get_strided_launcher(self.runner, operation, problem, tensor, data, block_buffer, scale_source)


def _get_strides(tensor: Tensor | None, data: Tensor | None, block_buffer: Tensor) -> Strides:
    return Strides(
        () if tensor is None else tensor.stride(), () if data is None else data.stride(), block_buffer.stride()
    )


def _get_strided_launcher(
    runner: Runner,
    operation: str,
    problem: QuantizationProblem,
    tensor: Tensor | None,
    data: Tensor | None,
    block_buffer: Tensor,
    *options: str | float,
) -> Launcher:
    strides, device = _get_strides(tensor, data, block_buffer), block_buffer.device
    launcher = get_launcher(
        runner, device, plan_strided, operation, problem, strides, runner.strided_words_per_block, *options
    )
    return lambda *buffers: launcher(*buffers, get_axis_table(problem, strides, device))
