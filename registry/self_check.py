"""The self-check that a kernel must pass before its first use: it must match the reference on edge-case inputs."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from quantmill.backends import quantize_driver
from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.constants import VECTOR_WIDTH
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.feedback import FeedbackKernel
from quantmill.backends.kernel import Kernel, KernelRequest, MatmulKernel, QuantizationKernel
from quantmill.backends.layout import MIN_HALF_MATMUL_ROWS, Layout, get_matrix_flags
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.backends.reference.kernel import ReferenceKernel, ReferenceMatmulKernel
from quantmill.backends.subnormals import preserve_subnormals
from quantmill.formats.geometry import Shape
from quantmill.registry.comparison import check_matmul_tolerance, find_mismatch
from quantmill.registry.edge_case_inputs import (
    INPUT_GENERATORS,
    generate_activations,
    generate_importance,
    generate_input,
)
from quantmill.registry.feedback_check import check_feedback_kernel

_REFERENCE = ReferenceKernel()
# These shapes cover complete blocks, partial tiles and a ragged row.
_SHAPES = ((3, 256), (130, 144), (3, 77))
# The first shape has several tiles, partial along both axes. The second is smaller than one tile.
_MATRIX_SHAPES = ((144, 320), (32, 64))
# For weights that no other shape represents. In these, a block of any width spans the row.
_FALLBACK_WEIGHT_SHAPES = ((MIN_HALF_MATMUL_ROWS, VECTOR_WIDTH), (MIN_HALF_MATMUL_ROWS, 1))


@preserve_subnormals
def run_self_check(kernel: Kernel, request: KernelRequest, properties: DeviceProperties) -> str | None:
    """Returns an error message, or None if the kernel passes. A compile or launch error also fails the check."""
    try:
        if isinstance(kernel, FeedbackKernel):
            return check_feedback_kernel(kernel, request)
        if not (problems := _select_problems(kernel, request, properties)):
            return "the kernel supports none of the self-check's shapes"
        if isinstance(kernel, MatmulKernel):
            return _check_matmul(kernel, request, problems)
        assert isinstance(kernel, QuantizationKernel)
        return _check_quantization(kernel, request, problems)
    # Running out of memory does not indicate a faulty kernel.
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()[:1000]}"


def quantize_to_buffers(
    kernel: QuantizationKernel,
    problem: QuantizationProblem,
    x: Tensor,
    precomputed_scales: Tensor | None = None,
    *search_arguments: Any,
    layout: Layout = Layout.CONTIGUOUS,
) -> QuantizedBuffers:
    buffers = QuantizedBuffers(**{name: x.new_empty(shape, dtype=dtype) for name, shape, dtype in problem.buffer_specs})
    buffers = buffers._replace(data=_arrange_matrix(buffers.data, Layout.COLUMN_MAJOR_DATA in layout))
    quantize_driver.run_quantize(kernel, problem, x, precomputed_scales, None, buffers, *search_arguments)
    return buffers


def _arrange_matrix(tensor: Tensor, is_column_major: bool) -> Tensor:
    return tensor.mT.contiguous().mT if is_column_major else tensor


def _check_quantization(
    kernel: QuantizationKernel, request: KernelRequest, problems: list[QuantizationProblem]
) -> str | None:
    for kind, problem in zip(INPUT_GENERATORS, cycle(problems)):
        x = generate_input(kind, problem, seed=0)
        expected = _run_operation(_REFERENCE, request, problem, x)
        for name, actual in _run_operation(kernel, request, problem, x.to(request.device)).items():
            if mismatch := find_mismatch(actual, expected[name]):
                return f"{name} differ from the reference on {kind} of shape {list(problem.shape)}: {mismatch}"
    return None


def _check_matmul(kernel: MatmulKernel, request: KernelRequest, problems: list[QuantizationProblem]) -> str | None:
    device = request.device
    for problem in problems:
        weight = quantize_to_buffers(_REFERENCE, problem, generate_input("zeros", problem, 0), layout=request.layout)
        x, bias = generate_activations(request.token_bucket or 1, problem, seed=0)
        expected = x.new_empty((len(x), len(bias)), dtype=torch.float64)
        ReferenceMatmulKernel().compute_matmul(problem, x, weight, bias, expected)
        actual = torch.empty_like(expected, dtype=x.dtype, device=device)
        device_weight = weight.map_tensors(lambda buffer: buffer.to(device))
        kernel.compute_matmul(problem, x.to(device), device_weight, bias.to(device), actual)
        if error_message := check_matmul_tolerance(actual, expected):
            return f"the matmul with a weight of shape {list(problem.shape)} is incorrect: {error_message}"
    return None


def _select_problems(kernel: Kernel, request: KernelRequest, properties: DeviceProperties) -> list[QuantizationProblem]:
    """Returns at most three problems that `kernel` supports, because each may compile another configuration."""

    def filter_supported(shapes: Iterable[Shape]) -> list[QuantizationProblem]:
        return [
            problem
            for problem in dict.fromkeys(get_problem(request.scheme, shape, request.dtype) for shape in shapes)
            if not kernel.get_unsupported_reason(request._replace(layout=_get_layout(problem, request)), properties)
        ]

    problems = filter_supported([*kernel.self_check_shapes, *_get_default_shapes(request)])[:3]
    return problems or filter_supported(_FALLBACK_WEIGHT_SHAPES if request.operation == "linear" else ())[:1]


def _get_default_shapes(request: KernelRequest) -> Iterable[Shape]:
    if Layout.MATRICES in request.layout:
        return _MATRIX_SHAPES
    block, shapes = request.scheme.block, list[Shape](_SHAPES)
    if width := request.block_width_bucket:
        # Two shapes in the request's width bucket: one at its upper bound and one below it.
        rows = 1 if block is None else 3
        shapes = [(rows, width), (rows, max(VECTOR_WIDTH, width - VECTOR_WIDTH)), (3, 77), (1, VECTOR_WIDTH)]
    elif block and block[-1] > _SHAPES[0][1]:
        # The default shapes would truncate this block, and so would select another kernel configuration.
        shapes.insert(0, (3, 2 * block[-1]))
    rank = max(len(block or ()), request.scheme.packed_dim + 1, 2)
    batch_shape = tuple(2 if axis >= rank - 4 else 1 for axis in range(rank - 2))
    return [(*leading, *shape) for leading in (batch_shape, (1,) * len(batch_shape)) for shape in shapes]


def _get_layout(problem: QuantizationProblem, request: KernelRequest) -> Layout:
    """Returns the layout of the buffers that `_run_operation` and `_check_matmul` pass to the kernel."""
    layout = problem.layout | problem.matmul_flags
    if Layout.MATRICES not in request.layout:
        return Layout(layout)

    def get_strides(shape: Shape, flag: Layout) -> Shape:
        return (1, shape[0]) if flag in request.layout else (shape[1], 1)

    tensor_strides = get_strides(problem.shape, Layout.COLUMN_MAJOR_TENSOR)
    data_strides = get_strides(problem.geometry.data_shape, Layout.COLUMN_MAJOR_DATA)
    return Layout(layout | get_matrix_flags(problem, tensor_strides, data_strides))


def _run_operation(
    kernel: QuantizationKernel, request: KernelRequest, problem: QuantizationProblem, x: Tensor
) -> dict[str, Tensor]:
    operation, layout = request.operation, request.layout
    x = _arrange_matrix(x, Layout.COLUMN_MAJOR_TENSOR in layout)
    if operation == "amax":
        return {"amax values": kernel.compute_block_amax(problem, x)}
    if operation == "quantize":
        return quantize_to_buffers(kernel, problem, x, layout=layout).to_dict()
    if operation == "search":
        # The weighted search is a separate kernel configuration. It is checked only on power-of-two row lengths.
        unweighted = quantize_to_buffers(kernel, problem, x, None, "search").to_dict()
        if problem.shape[-1] & (problem.shape[-1] - 1):
            return unweighted
        importance = generate_importance(problem, seed=0).to(x.device)
        weighted = quantize_to_buffers(kernel, problem, x, None, "search", importance).to_dict()
        return unweighted | {f"weighted {name}": buffer for name, buffer in weighted.items()}
    buffers = quantize_to_buffers(_REFERENCE, problem, x, layout=layout)
    if operation == "repack":
        out = buffers.data.new_empty(problem.repack_problem.geometry.data_shape)
        kernel.repack_codes(problem, buffers.data, out)
    else:
        out = torch.empty_like(x)
        kernel.dequantize(problem, buffers, out)
    return {"results": out}
