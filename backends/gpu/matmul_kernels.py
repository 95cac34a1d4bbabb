"""The GPU matmul kernels that decode the packed weight in registers."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.gpu.kernels import GpuKernel
from quantmill.backends.gpu.launch import Launch
from quantmill.backends.gpu.matmul_planning import (
    get_gemm_unsupported_reason,
    get_gemv_split_count,
    plan_gemm,
    plan_gemv,
    plan_partial_sums,
)
from quantmill.backends.gpu.runner import Runner, get_launcher
from quantmill.backends.kernel import KernelRequest, MatmulKernel, get_gemv_unsupported_reason
from quantmill.backends.layout import Layout, round_up_to_power_of_two
from quantmill.backends.problem import QuantizationProblem

# The planning function, its tiling argument, and the number of K splits.
_MatmulConfig = tuple[Callable[..., Launch], Hashable, int]


class _FusedMatmulKernel(GpuKernel, MatmulKernel):
    # Has partial tiles, and enough columns to trigger split-K.
    self_check_shapes = ((67, 1216),)

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        return super().get_unsupported_reason(request, properties) or request.layout.get_unsupported_reason()

    def compute_matmul(
        self, problem: QuantizationProblem, x: Tensor, weight: QuantizedBuffers, bias: Tensor | None, out: Tensor
    ) -> None:
        runner, device, token_count = self.runner, x.device, x.numel() // problem.shape[1]
        plan_launch, tiling, split_count = self._get_config(problem, token_count)
        bias_size = 0 if bias is None else bias.element_size()
        partial_sums = x.new_empty(out.numel() * split_count, dtype=torch.float32) if split_count > 1 else None
        launcher = get_launcher(runner, device, plan_launch, problem, token_count, bias_size, tiling)
        launcher(x, *weight, partial_sums, bias, out)
        if split_count > 1:
            launcher = get_launcher(runner, device, plan_partial_sums, problem, token_count, bias_size, split_count)
            launcher(partial_sums, bias, out)

    @abstractmethod
    def _get_config(self, problem: QuantizationProblem, token_count: int) -> _MatmulConfig: ...


class GemvKernel(_FusedMatmulKernel):
    """Multiplies a few tokens in float32 arithmetic. Reports list it under the vector kernel's name."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, "vector")

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        return super().get_unsupported_reason(request, properties) or get_gemv_unsupported_reason(request)

    def _get_config(self, problem: QuantizationProblem, token_count: int) -> _MatmulConfig:
        warp_count = self.runner.gemv_warps_per_group
        return plan_gemv, warp_count, get_gemv_split_count(problem, token_count, warp_count)


class GemmKernel(_FusedMatmulKernel):
    """Multiplies on tensor cores, without rounding the weights before the float32 accumulation."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, "gemm")

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        if reason := super().get_unsupported_reason(request, properties):
            return reason
        if Layout.VECTOR_ROWS not in request.layout:
            return "the packed row size is not a multiple of 128 bits"
        if not (tiling := self.runner.choose_gemm_tiling(request.scheme.value_type.bits, request.token_bucket)):
            return f"no gemm tiling is defined for token_count={request.token_bucket}"
        return get_gemm_unsupported_reason(request.scheme, request.dtype, tiling.step_codes)

    @lru_cache(maxsize=4096)  # noqa: B019 (kernels live as long as the process)
    def _get_config(self, problem: QuantizationProblem, token_count: int) -> _MatmulConfig:
        tiling = self.runner.choose_gemm_tiling(problem.scheme.value_type.bits, round_up_to_power_of_two(token_count))
        assert tiling
        return plan_gemm, tiling, plan_gemm(problem, token_count, 0, tiling).constants["split_count"]
