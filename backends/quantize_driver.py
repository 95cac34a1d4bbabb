"""Runs any kernel's quantize, and handles empty tensors, the global scale and the validation of input values."""

import math

import numpy as np
import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.dtypes import from_numpy, to_numpy, view_as_integers
from quantmill.backends.error_flags import ErrorFlags
from quantmill.backends.gpu.kernels import CodecKernel
from quantmill.backends.kernel import QuantizationKernel
from quantmill.backends.problem import QuantizationProblem
from quantmill.backends.scale_search import normalize_importance
from quantmill.backends.scaling import check_clipping, compute_global_scale, round_scales_up
from quantmill.formats.errors import NonFiniteError
from quantmill.formats.geometry import Shape

_SCAN_CHUNK_ELEMENTS = 1 << 20


def build_non_finite_error(x: Tensor, origin: Shape | None = None) -> NonFiniteError:
    """Returns the error for the first NaN or infinity in `x`. `origin` is the index of `x` within a larger tensor."""
    flat = x.reshape(-1)
    for start in range(0, len(flat), _SCAN_CHUNK_ELEMENTS):
        matches = flat[start : start + _SCAN_CHUNK_ELEMENTS].float().isfinite().logical_not_().nonzero()
        if len(matches):
            offset = start + int(matches[0])
            index = np.add(np.unravel_index(offset, x.shape), origin or 0)
            return NonFiniteError.from_index(tuple(index.tolist()), float(flat[offset]))
    return NonFiniteError("the input tensor was modified during quantization; finish writing it first")


def run_quantize(
    kernel: QuantizationKernel,
    problem: QuantizationProblem,
    x: Tensor,
    precomputed_scales: Tensor | None,
    global_scale: float | None,
    buffers: QuantizedBuffers,
    method: str = "absmax",
    importance: Tensor | None = None,
    error_flags: ErrorFlags | None = None,
) -> None:
    """Quantizes `x` into `buffers`.

    With `error_flags`, a GPU kernel is launched asynchronously. The caller synchronizes, and if a flag is raised,
    calls again without `error_flags` to get the error.
    """
    scheme, is_absmax = problem.scheme, method == "absmax"
    if importance is not None and problem.element_count:
        importance = normalize_importance(importance, problem.geometry.extents[-1], scheme)
    operand = precomputed_scales if is_absmax else importance
    if global_scale is not None:
        _store_global_scale(buffers, global_scale)
    needs_global_scale = global_scale is None and scheme.two_level
    if (
        isinstance(kernel, CodecKernel)
        and problem.element_count
        and (is_absmax or kernel.can_start_search(problem, importance))
    ):
        if needs_global_scale:
            kernel.start_global_scale(problem, x, method, buffers)
        start_kernel = kernel.start_quantize if is_absmax else kernel.start_search
        if error_flags is not None:
            start_kernel(problem, x, operand, buffers, error_flags.get_flag(x.device))
            return
        with ErrorFlags() as local_flags:
            start_kernel(problem, x, operand, buffers, local_flags.get_flag(x.device))
            local_flags.synchronize()
            if not local_flags.is_raised():
                return
        amax = kernel.compute_block_amax(problem.per_tensor_problem, x).item()
        global_scale = buffers.read_global_scale()
    else:
        if needs_global_scale:
            amax = kernel.compute_block_amax(problem.per_tensor_problem, x).item() if problem.element_count else 0.0
            global_scale = compute_global_scale(_validate_amax(amax, x), scheme, method)
            _store_global_scale(buffers, global_scale)
        if not problem.element_count:
            _fill_empty_block_scales(problem, precomputed_scales, buffers.scales)
            return
        amax = (kernel.quantize if is_absmax else kernel.quantize_with_search)(problem, x, operand, buffers)
    _validate_amax(amax, x)
    if precomputed_scales is None:
        check_clipping(amax, scheme, global_scale or 1.0)


def _store_global_scale(buffers: QuantizedBuffers, global_scale: float) -> None:
    if (buffer := buffers.global_scale) is not None:
        # An inference tensor can be modified only in inference mode.
        with torch.inference_mode(buffer.is_inference()):
            buffer.fill_(global_scale)


def _validate_amax(amax: float, x: Tensor) -> float:
    if not math.isfinite(amax):
        raise build_non_finite_error(x)
    return amax


def _fill_empty_block_scales(problem: QuantizationProblem, precomputed_scales: Tensor | None, scales: Tensor) -> None:
    """A block that spans an empty axis still has a scale, and kernels are never called with empty tensors."""
    raw_scales = np.zeros(1, np.float32) if precomputed_scales is None else to_numpy(precomputed_scales)
    stored = round_scales_up(raw_scales, problem.scheme)
    view_as_integers(scales).copy_(view_as_integers(from_numpy(stored).to(scales.dtype)))
