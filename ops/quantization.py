"""quantize, dequantize, and the rounding of scales."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantmill.backends import quantize_driver
from quantmill.backends.constants import get_scale_format
from quantmill.backends.dtypes import from_numpy, get_dtype_name, get_numpy_dtype, to_numpy
from quantmill.backends.error_flags import ErrorFlags
from quantmill.backends.kernel import get_method_operation
from quantmill.backends.layout import get_layout
from quantmill.backends.memory import allocate_tensor
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.backends.scaling import round_scales_up
from quantmill.backends.subnormals import preserve_subnormals
from quantmill.formats.errors import TensorError, format_unknown_name
from quantmill.formats.floats import F32_MIN_NORMAL
from quantmill.formats.scheme import Scheme
from quantmill.ops.inputs import parse_float_dtype, to_float_tensor, to_scales_tensor, to_tensor
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.selection import select_kernel_for_problem

METHODS = ("absmax", "search")


def parse_method(method: str) -> str:
    if str(method).lower() not in METHODS:
        raise TensorError(format_unknown_name("method", method, METHODS))
    return method.lower()


def quantize(
    w: Any,
    scheme: Scheme | str,
    method: str = "absmax",
    *,
    scales: Any = None,
    global_scale: Any = None,
    importance: Any = None,
    out: QuantizedTensor | None = None,
    backend: str | None = None,
) -> QuantizedTensor:
    """Quantizes a torch tensor, a NumPy array or any DLPack producer. A NaN or an infinity is an error.

    `scales` and `global_scale` replace the computed ones, and are floored and rounded up like them.
    `search` selects each block's candidate scale with the lowest squared error, weighted by each column's `importance`.
    `out` is an earlier result of the same scheme and shape to overwrite; after an error its contents are unspecified.
    """
    return start_quantize(w, scheme, method, None, scales, global_scale, importance, out, backend)


@preserve_subnormals
def start_quantize(
    w: Any,
    scheme: Scheme | str,
    method: str,
    error_flags: ErrorFlags | None,
    scales: Any = None,
    global_scale: Any = None,
    importance: Any = None,
    out: QuantizedTensor | None = None,
    backend: str | None = None,
) -> QuantizedTensor:
    """Like `quantize`, but asynchronous on a GPU with `error_flags`. After a raised flag, `quantize` has the error."""
    x, scheme = to_float_tensor(w), Scheme.parse(scheme)
    device = x.device
    method = method if method in METHODS else parse_method(method)
    if (scales if method == "search" else importance) is not None:
        raise TensorError(f"`scales` requires method='absmax', and `importance` method='search'; got {method=}")
    problem = get_problem(scheme, x.shape, x.dtype)
    precomputed_scales = (
        None if scales is None else _validate_scales(scales, global_scale, problem).to(device).contiguous()
    )
    precomputed_global_scale = None if global_scale is None else _validate_global_scale(global_scale, scheme)
    importance = None if importance is None else _validate_importance(importance, problem).to(device)
    is_new_output = out is None
    if out is None:
        data = allocate_tensor(problem.geometry.data_shape, problem.data_dtype, device)
        stored_scales = allocate_tensor(problem.geometry.scales_shape, problem.scales_dtype, device)
        out = QuantizedTensor.from_problem(problem, data, stored_scales)
    else:
        _prepare_quantize_output(out, problem, device)
    if method == "search" and x.is_cuda:
        # Only row-major tensors have a single-pass search, and a copy is faster than the multi-pass search.
        x = x.contiguous()
    buffers = out.buffers
    # New buffers are always aligned and row-major.
    layout = get_layout(problem, x, None if is_new_output else buffers)
    kernel = select_kernel_for_problem(get_method_operation(method), problem, device, layout, backend)
    quantize_driver.run_quantize(
        kernel, problem, x, precomputed_scales, precomputed_global_scale, buffers, method, importance, error_flags
    )
    return out


@preserve_subnormals
def dequantize(
    q: QuantizedTensor, dtype: torch.dtype | str | None = None, *, out: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """Rounds to nearest even into `dtype`, which defaults to `out.dtype`, then `q.dtype`. Finite values saturate."""
    if not isinstance(q, QuantizedTensor):
        raise TensorError(f"q must be a QuantizedTensor, not {type(q).__name__}")
    if out is not None and not isinstance(out, Tensor):
        raise TensorError(f"out must be a torch tensor, not {type(out).__name__}")
    dtype = parse_float_dtype(dtype) if dtype is not None else q.dtype if out is None else parse_float_dtype(out.dtype)
    problem, device, buffers = get_problem(q.scheme, q.shape, dtype), q.device, q.buffers
    q.validate_buffers(problem)
    target = allocate_tensor(problem.shape, dtype, device) if out is None else _validate_out(out, problem, device)
    kernel = select_kernel_for_problem("dequantize", problem, device, get_layout(problem, target, buffers), backend)
    if problem.element_count:
        kernel.dequantize(problem, buffers, target)
    return target if out is None else out


@preserve_subnormals
def round_up(scales: Any, scale: str) -> Tensor:
    """Rounds each of `scales` up to the scale type `scale`, saturating at its maximum. The result has that type.

    Unlike the scales that `quantize` stores, these are not floored: zero stays zero in every type that has it.
    """
    scheme, raw_scales = Scheme("q8s", scale=scale), to_scales_tensor(scales, "scales")
    min_scale = float(np.int32(get_scale_format(scheme).code_zero).view(np.float32))
    values = np.abs(np.atleast_1d(to_numpy(raw_scales)))
    rounded = np.where(values <= min_scale, np.float32(min_scale), round_scales_up(values, scheme, floor=min_scale))
    stored = from_numpy(rounded.astype(get_numpy_dtype(scheme.scale_type.torch_dtype)))
    return stored.view(raw_scales.shape).to(raw_scales.device)


def _validate_scales(scales: Any, global_scale: Any, problem: QuantizationProblem) -> Tensor:
    tensor = to_scales_tensor(scales, "scales")
    if tensor.shape != problem.geometry.scales_shape:
        raise TensorError(
            f"scales has the shape {list(tensor.shape)}, but {problem.scheme} over the shape {list(problem.shape)} "
            f"needs {list(problem.geometry.scales_shape)}"
        )
    if problem.scheme.two_level and global_scale is None:
        raise TensorError(f"scales requires global_scale, because {problem.scheme} has two levels")
    return tensor


def _validate_importance(importance: Any, problem: QuantizationProblem) -> Tensor:
    tensor = to_scales_tensor(importance, "importance")
    if tensor.shape != problem.shape[-1:]:
        raise TensorError(
            f"importance must have one number for each of the {problem.shape[-1]} columns, got {list(tensor.shape)}"
        )
    return tensor


def _validate_global_scale(global_scale: Any, scheme: Scheme) -> float:
    if not scheme.two_level:
        raise TensorError(f"global_scale requires a scheme with two_level=true, got {scheme}")
    tensor = to_scales_tensor(global_scale, "global_scale")
    if tensor.numel() != 1:
        raise TensorError(f"global_scale must be one number, got the shape {list(tensor.shape)}")
    return max(tensor.item(), F32_MIN_NORMAL)


def _prepare_quantize_output(out: QuantizedTensor, problem: QuantizationProblem, device: torch.device) -> None:
    expected = (problem.scheme, problem.shape, device)
    if not isinstance(out, QuantizedTensor) or (out.scheme, out.shape, out.device) != expected:
        raise TensorError(
            f"out must be a QuantizedTensor of {problem.scheme} and the shape {list(problem.shape)} on {device}"
        )
    out.validate_buffers(problem)
    for buffer in out.buffers:
        if buffer is not None:
            _check_not_expanded(buffer)
    vars(out)["dtype"] = problem.dtype


def _validate_out(out: Tensor, problem: QuantizationProblem, device: torch.device) -> Tensor:
    if (out.shape, out.dtype, out.device) != (problem.shape, problem.dtype, device) or out.is_neg():
        raise TensorError(
            f"out is {get_dtype_name(out.dtype)} {list(out.shape)} on {out.device}, "
            f"but the result is {get_dtype_name(problem.dtype)} {list(problem.shape)} on {device}"
        )
    _check_not_expanded(out)
    return to_tensor(out, "out")


def _check_not_expanded(out: Tensor) -> None:
    if not out.is_contiguous() and any(
        size > 1 and not stride for size, stride in zip(out.shape, out.stride(), strict=True)
    ):
        raise TensorError(
            f"out is expanded (strides {list(out.stride())}), so its elements overlap; pass a dense tensor"
        )
