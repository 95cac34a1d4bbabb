"""The GPU matmul for many 16-bit tokens: dequantizes the weight to the activations' dtype and calls torch's matmul."""

from dataclasses import replace

import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.constants import VECTOR_WIDTH
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.kernel import MAX_GEMV_TOKENS, KernelRequest
from quantmill.backends.layout import MIN_HALF_MATMUL_ROWS, Layout
from quantmill.backends.matmul.dequantize_matmul import DequantizeMatmulKernel
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.formats.floats import F32_MIN_NORMAL

# Bounds the workspace to 128 MiB.
_TILE_ELEMENTS = 1 << 26
# With fewer output elements, cuBLAS may split K, and torch allows it to round the partial sums to 16 bits.
_MIN_UNSPLIT_OUTPUTS = 1 << 21
_MAX_F16_WEIGHT = 2.0**15


class HalfMatmulKernel(DequantizeMatmulKernel):
    self_check_shapes = ((MIN_HALF_MATMUL_ROWS + VECTOR_WIDTH, 192),)

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        if request.dtype == torch.float32 or request.token_bucket <= MAX_GEMV_TOKENS:
            return f"the 16-bit matmul needs more than {MAX_GEMV_TOKENS} tokens of float16 or bfloat16"
        if Layout.MANY_ROWS not in request.layout:
            return f"the 16-bit matmul needs out_features of at least {MIN_HALF_MATMUL_ROWS}"
        return self.dequantizer.get_unsupported_reason(request._replace(operation="dequantize"), properties)

    def compute_matmul(
        self, problem: QuantizationProblem, x: Tensor, weight: QuantizedBuffers, bias: Tensor | None, out: Tensor
    ) -> None:
        x, out = x.view(-1, problem.shape[1]), out.view(-1, problem.shape[0])
        row_factors = None
        if x.dtype == torch.float16:
            problem, weight, row_factors = _normalize_rows(problem, weight)
        has_float32_bias = bias is not None and bias.dtype != x.dtype
        for rows, tile in self._dequantize_tiles(problem, weight, x.dtype, _TILE_ELEMENTS):
            target = out[:, rows]
            if row_factors is not None or has_float32_bias or target.numel() < _MIN_UNSPLIT_OUTPUTS:
                accumulator = _multiply_to_float32(x, tile.T)
                if row_factors is not None:
                    accumulator *= row_factors[rows]
                target.copy_(accumulator if bias is None else accumulator.add_(bias[rows]))
            elif bias is None:
                torch.mm(x, tile.T, out=target)
            else:
                torch.addmm(bias[rows], x, tile.T, out=target)


def _normalize_rows(
    problem: QuantizationProblem, weight: QuantizedBuffers
) -> tuple[QuantizationProblem, QuantizedBuffers, Tensor]:
    """Rescales each row to float16's limited range. Returns the new problem and weight, and the inverse factors."""
    scheme, scales, global_scale = problem.scheme, weight.scales.float(), weight.global_scale
    max_scale = _MAX_F16_WEIGHT / -scheme.value_type.quant_min
    row_amax = scales.abs().amax(dim=1, keepdim=True).clamp_(min=F32_MIN_NORMAL)
    factors = row_amax * (1 / max_scale if global_scale is None else global_scale / max_scale)
    row_factors = factors.expand(-1, problem.geometry.extents[0]).reshape(-1)[: problem.shape[0]]
    normalized = get_problem(replace(scheme, scale="f32", two_level=False), problem.shape, problem.dtype)
    return normalized, weight._replace(scales=(scales / row_amax).mul_(max_scale), global_scale=None), row_factors


def _multiply_to_float32(left: Tensor, right: Tensor) -> Tensor:
    accumulator = left.new_empty((len(left), right.shape[1]), dtype=torch.float32)
    # torch does not support `out_dtype` for CPU tensors, which reach this function under emulation.
    if left.is_cpu:
        return torch.mm(left.float(), right.float(), out=accumulator)
    return torch.mm(left, right, out_dtype=torch.float32, out=accumulator)
