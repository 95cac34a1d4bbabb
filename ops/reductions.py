"""Reductions that checkpoint jobs compute over tensor chunks, using the kernels that the registry selects."""

from dataclasses import replace

import torch
from torch import Tensor

from quantmill.backends.kernel import Operation, QuantizationKernel
from quantmill.backends.layout import get_layout
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.formats.geometry import Shape
from quantmill.formats.scheme import Scheme
from quantmill.registry.selection import select_kernel, select_kernel_for_problem

_PER_TENSOR_SCHEME = Scheme("q8s", store="native")


def compute_block_amax(x: Tensor, scheme: Scheme, backend: str | None = None) -> Tensor:
    """Returns each block's amax as float32, in the shape of the scales. NaN and infinity propagate."""
    problem = get_problem(scheme, x.shape, x.dtype).unpacked_problem
    return _select_reduction_kernel("amax", problem, x, backend).compute_block_amax(problem, x)


def compute_block_errors(
    x: Tensor, scheme: Scheme, reciprocals: Tensor, rounding_bias: float, backend: str | None = None
) -> Tensor:
    """Returns each block's fixed-point error for one search candidate. The errors of a split block are additive."""
    problem = get_problem(replace(scheme, packed_dim=0), x.shape, x.dtype)
    kernel = _select_reduction_kernel("search", problem, x, backend)
    return kernel.compute_block_errors(problem, x, None, reciprocals.to(x.device), rounding_bias)


def compute_tensor_amax(x: Tensor) -> float:
    return compute_block_amax(x, _PER_TENSOR_SCHEME).item() if x.numel() else 0.0


def compute_squared_sums(x: Tensor, dequantized: Tensor) -> tuple[float, float] | Tensor:
    """Returns the sums of (x - dequantized)² and x², on the GPU if `x` is. Both are row-major, with equal dtypes."""
    return select_kernel("amax", _PER_TENSOR_SCHEME, x.device, x.dtype).compute_squared_sums(x, dequantized)


def get_kernel_name(
    operation: Operation, scheme: Scheme, shape: Shape, dtype: torch.dtype, device: torch.device, backend: str | None
) -> str:
    """Returns the name of the kernel selected for a row-major tensor. Raises BackendError if there is none."""
    problem = get_problem(scheme, shape, dtype)
    return select_kernel_for_problem(operation, problem, device, get_layout(problem, None, None), backend).name


def _select_reduction_kernel(
    operation: Operation, problem: QuantizationProblem, x: Tensor, backend: str | None
) -> QuantizationKernel:
    return select_kernel_for_problem(operation, problem, x.device, get_layout(problem, x, None), backend)
