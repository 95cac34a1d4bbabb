"""Quantizes many tensors with merged kernel launches and one GPU synchronization."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from quantmill.backends.error_flags import ErrorFlags
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.formats.errors import TensorError, add_tensor_name_to_errors
from quantmill.formats.scheme import Scheme
from quantmill.ops.inputs import to_float_tensor
from quantmill.ops.quantization import parse_method, quantize, start_quantize
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.selection import parse_backend

# Up to this size, concatenating a tensor with others on the GPU takes less time than a separate kernel launch.
_MAX_MERGED_ELEMENTS = 1 << 18
# Bounds the memory of one merged copy.
_MAX_MERGED_TENSORS = 256


def quantize_tensors(
    tensors: Mapping[str, Any], scheme: Scheme | str, method: str = "absmax", *, backend: str | None = None
) -> dict[str, QuantizedTensor]:
    """Returns the result of `quantize` for each tensor, on that tensor's device. Small results may share storage."""
    if not isinstance(tensors, Mapping):
        raise TensorError(f"tensors must be a mapping from names to tensors, not {type(tensors).__name__}")
    with ErrorFlags() as error_flags:
        results = start_quantize_tensors(tensors, scheme, method, backend, error_flags)
        error_flags.synchronize()
        check_error_flags(error_flags, tensors, scheme, method, backend)
    return results


def start_quantize_tensors(
    tensors: Mapping[str, Any], scheme: Scheme | str, method: str, backend: str | None, error_flags: ErrorFlags
) -> dict[str, QuantizedTensor]:
    """Launches the kernels without synchronizing. Call `check_error_flags` after synchronizing."""
    scheme, method, backend = Scheme.parse(scheme), parse_method(method), parse_backend(backend)
    results: dict[str, Any] = dict.fromkeys(tensors)
    groups: dict[Hashable, dict[str, tuple[Tensor, QuantizationProblem]]] = defaultdict(dict)
    for name, value in tensors.items():
        with add_tensor_name_to_errors(name):
            x = to_float_tensor(value)
            problem = get_problem(scheme, x.shape, x.dtype)
            # On the CPU, the copy would cost as much as the kernel.
            if (x.is_cuda or backend in ("triton", "cupy")) and (row_length := _get_merged_row_length(problem)):
                groups[x.device, x.dtype, row_length][name] = x, problem
            else:
                results[name] = start_quantize(x, scheme, method, error_flags, backend=backend)
    for group in groups.values():
        for names in itertools.batched(group, _MAX_MERGED_TENSORS):
            try:
                merged = _start_merged_quantize([group[name] for name in names], method, backend, error_flags)
            except TensorError:
                # A synchronous kernel raised the error, with an index into the merged tensor.
                _raise_first_error({name: tensors[name] for name in names}, scheme, method, backend)
                raise
            results.update(zip(names, merged, strict=True))
    return results


def check_error_flags(
    error_flags: ErrorFlags, tensors: Mapping[str, Any], scheme: Scheme | str, method: str, backend: str | None
) -> None:
    """If a flag is raised, raises the error of the first invalid tensor."""
    if error_flags.is_raised():
        _raise_first_error(tensors, scheme, method, backend)


def _raise_first_error(tensors: Mapping[str, Any], scheme: Scheme | str, method: str, backend: str | None) -> None:
    for name, value in tensors.items():
        with add_tensor_name_to_errors(name):
            quantize(value, scheme, method, backend=backend)


@lru_cache(maxsize=4096)
def _get_merged_row_length(problem: QuantizationProblem) -> int:
    """Returns the row length by which tensors can be merged without changing their bytes, or 0 if this one cannot."""
    scheme, cols = problem.scheme, problem.shape[-1]
    has_blocks_in_rows = scheme.block is not None and len(scheme.block) == 1
    if not has_blocks_in_rows or scheme.two_level or problem.layout or problem.element_count > _MAX_MERGED_ELEMENTS:
        return 0
    block_cols = problem.geometry.extents[-1]
    return cols if cols % block_cols else block_cols


def _start_merged_quantize(
    members: list[tuple[Tensor, QuantizationProblem]], method: str, backend: str | None, error_flags: ErrorFlags
) -> list[QuantizedTensor]:
    problems = [problem for _, problem in members]
    rows = torch.cat([x.reshape(-1) for x, _ in members]).view(-1, _get_merged_row_length(problems[0]))
    merged = start_quantize(rows, problems[0].scheme, method, error_flags, backend=backend)
    data = _split_buffer(merged.data, [problem.geometry.data_shape for problem in problems])
    scales = _split_buffer(merged.scales, [problem.geometry.scales_shape for problem in problems])
    return list(map(QuantizedTensor.from_problem, problems, data, scales))


def _split_buffer(buffer: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    segments = buffer.view(-1).split_with_sizes([math.prod(shape) for shape in shapes])
    return [segment.view(shape) for segment, shape in zip(segments, shapes, strict=True)]
