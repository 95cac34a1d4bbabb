"""The reference kernel. It uses the original shape, so it also verifies the other backends' shape canonicalization."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.dtypes import (
    FLOAT_TYPES,
    from_numpy,
    get_dtype_name,
    get_numpy_dtype,
    to_numpy,
    view_as_integers,
)
from quantmill.backends.kernel import Kernel, KernelRequest, MatmulKernel, QuantizationKernel
from quantmill.backends.problem import QuantizationProblem
from quantmill.backends.reference.codes import decode_codes, encode_codes, pack_codes, unpack_codes
from quantmill.backends.reference.scales import (
    Floats,
    compute_block_amax,
    compute_effective_scales,
    expand_to_elements,
    multiply_saturating,
    reduce_blocks,
    round_up_scales,
)
from quantmill.formats.search import (
    COST_MARGIN,
    MAX_SEARCHED_SCALE,
    MIN_SEARCHED_SCALE,
    ROUNDING_BIAS,
    get_search_format,
)


class ReferenceKernelBase(Kernel):
    backend = "reference"
    name = "reference"

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        """Supports every device by copying the tensors to the host."""
        return None


class ReferenceKernel(ReferenceKernelBase, QuantizationKernel):
    @np.errstate(all="ignore")
    def compute_block_amax(self, problem: QuantizationProblem, x: Tensor) -> Tensor:
        return from_numpy(compute_block_amax(np.abs(_upcast_to_float32(x)), problem.geometry.extents)).to(x.device)

    @np.errstate(all="ignore")
    def quantize(
        self, problem: QuantizationProblem, x: Tensor, precomputed_scales: Tensor | None, out: QuantizedBuffers
    ) -> float:
        scheme, geometry, values = problem.scheme, problem.geometry, _upcast_to_float32(x)
        block_amax, global_scale = compute_block_amax(np.abs(values), geometry.extents), out.read_global_scale()
        raw_scales = block_amax / np.float32(scheme.value_type.half_range) / np.float32(global_scale)
        raw_scales = raw_scales if precomputed_scales is None else to_numpy(precomputed_scales)
        stored = round_up_scales(np.maximum(raw_scales, np.float32(scheme.scale_floor)), scheme.scale_type)
        effective = expand_to_elements(compute_effective_scales(stored, global_scale), geometry.extents, problem.shape)
        codes = encode_codes(values / effective, scheme.value_type)
        _fill_tensor(out.data, pack_codes(codes, scheme, geometry.packed_axis))
        _fill_tensor(out.scales, stored)
        return float(block_amax.max())

    @np.errstate(all="ignore")
    def dequantize(self, problem: QuantizationProblem, buffers: QuantizedBuffers, out: Tensor) -> None:
        scheme, geometry = problem.scheme, problem.geometry
        codes = unpack_codes(to_numpy(buffers.data), scheme, geometry.packed_axis, problem.shape[geometry.packed_axis])
        per_block = compute_effective_scales(to_numpy(buffers.scales), buffers.read_global_scale())
        effective = expand_to_elements(per_block, geometry.extents, problem.shape)
        values = decode_codes(codes, scheme.value_type)
        _fill_tensor(out, multiply_saturating(values, effective, FLOAT_TYPES[out.dtype].max_value))

    @np.errstate(all="ignore")
    def compute_block_errors(
        self,
        problem: QuantizationProblem,
        x: Tensor,
        importance: Tensor | None,
        reciprocals: Tensor,
        rounding_bias: float,
    ) -> Tensor:
        value_type, extents = problem.scheme.value_type, problem.geometry.extents
        quotients = _upcast_to_float32(x) * expand_to_elements(to_numpy(reciprocals), extents, problem.shape)
        error = quotients - decode_codes(encode_codes(quotients, value_type), value_type)
        fixed_point_scale = np.float32(get_search_format(problem.scheme, weighted=False).fixed_point_scale)
        weight = fixed_point_scale if importance is None else to_numpy(importance)
        terms = (error * error * weight + np.float32(rounding_bias)).astype(np.int64)
        return from_numpy(reduce_blocks(np.add, terms, extents)).to(x.device)

    @np.errstate(all="ignore")
    def quantize_with_search(
        self, problem: QuantizationProblem, x: Tensor, importance: Tensor | None, out: QuantizedBuffers
    ) -> float:
        scheme, f32, block_amax = problem.scheme, np.float32, to_numpy(self.compute_block_amax(problem, x))
        global_scale = out.read_global_scale()
        first, step, count, _ = get_search_format(scheme, importance is not None)
        targets = [scheme.value_type.half_range, *(first + step * index for index in range(count))]
        raw_scales = np.stack([block_amax / f32(target) / f32(global_scale) for target in targets])
        stored = round_up_scales(np.maximum(raw_scales, f32(scheme.scale_floor)), scheme.scale_type)
        effective = compute_effective_scales(stored, global_scale)
        rounding_biases = [0.0] + [ROUNDING_BIAS] * count
        error_sums = [
            self.compute_block_errors(problem, x, importance, from_numpy(f32(1) / candidate_scales), rounding_bias)
            for candidate_scales, rounding_bias in zip(effective, rounding_biases, strict=True)
        ]
        costs, ratios = np.stack(list(map(to_numpy, error_sums))).astype(f32), effective[1:] * (f32(1) / effective[0])
        costs[1:] *= ratios * ratios * f32(COST_MARGIN)
        is_searched = (effective[0] > MIN_SEARCHED_SCALE) & (effective[0] < MAX_SEARCHED_SCALE)
        best_indices = np.where(is_searched, costs.argmin(axis=0), 0)
        return self.quantize(problem, x, from_numpy(np.take_along_axis(stored, best_indices[None], 0)[0]), out)

    def repack_codes(self, problem: QuantizationProblem, data: Tensor, out: Tensor) -> None:
        axis = problem.geometry.packed_axis
        codes = unpack_codes(to_numpy(data), problem.scheme, axis, problem.shape[axis])
        _fill_tensor(out, pack_codes(codes, problem.scheme, -1))


class ReferenceMatmulKernel(ReferenceKernelBase, MatmulKernel):
    def compute_matmul(
        self, problem: QuantizationProblem, x: Tensor, weight: QuantizedBuffers, bias: Tensor | None, out: Tensor
    ) -> None:
        """Computes in float64. `out` may be float64 too, to measure the error of other kernels."""
        dequantized = torch.empty(problem.shape, dtype=torch.float32, device="cpu")
        ReferenceKernel().dequantize(problem, weight, dequantized)
        with np.errstate(all="ignore"):
            result = to_numpy(x).astype(np.float64) @ dequantized.numpy().astype(np.float64).T
            _fill_tensor(out, result if bias is None else result + to_numpy(bias).astype(np.float64))


def _upcast_to_float32(x: Tensor) -> Floats:
    return to_numpy(x).astype(np.float32)


def _fill_tensor(tensor: Tensor, values: NDArray[Any]) -> None:
    """Copies `values` into `tensor`, rounding to nearest even."""
    rounded = from_numpy(values.astype(get_numpy_dtype(get_dtype_name(tensor.dtype))))
    view_as_integers(tensor).copy_(view_as_integers(rounded))
