"""Batches with inputs and outputs in host memory: selects their device, and transfers them to and from a GPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from quantmill.backends.error_flags import ErrorFlags
from quantmill.backends.kernel import Operation
from quantmill.backends.problem import QuantizationProblem
from quantmill.backends.thread_budget import get_thread_budget
from quantmill.formats.scheme import Scheme
from quantmill.ops.batches import check_error_flags, start_quantize_tensors
from quantmill.ops.device_transfer import download_tensors, upload_tensors
from quantmill.ops.quantization import dequantize
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.devices import CPU, find_device
from quantmill.registry.selection import REGISTRY

# Seconds per element. One core's `absmax` or `dequantize` is as fast as its copy into pinned memory, so only a
# search can gain from a GPU.
_CORE_SEARCH_SECONDS, _TRANSFER_SECONDS = 1.2e-9, 0.4e-9
# The fixed GPU overhead per batch and per tensor.
_BATCH_SECONDS, _TENSOR_SECONDS = 200e-6, 10e-6


def choose_batch_device(
    operation: Operation, problems: Collection[QuantizationProblem], backend: str | None
) -> torch.device:
    """Returns the device with the lowest estimated time. The output bytes do not depend on the device."""
    if backend is None and "numba" not in REGISTRY.get_device_properties(CPU).unusable:
        saved_seconds = _CORE_SEARCH_SECONDS / get_thread_budget() - _TRANSFER_SECONDS
        if operation != "search" or (
            saved_seconds * sum(problem.element_count for problem in problems)
            < _BATCH_SECONDS + _TENSOR_SECONDS * len(problems)
        ):
            return CPU
    return find_device("auto", backend)


def quantize_on_device(
    tensors: Mapping[str, Tensor], scheme: Scheme, method: str, backend: str | None, device: torch.device
) -> dict[str, QuantizedTensor]:
    uploaded = dict(zip(tensors, upload_tensors(list(tensors.values()), device), strict=True))
    with ErrorFlags() as error_flags:
        started = start_quantize_tensors(uploaded, scheme, method, backend, error_flags)
        results = move_quantized_tensors(list(started.values()), download_tensors)
        check_error_flags(error_flags, uploaded, scheme, method, backend)
    return dict(zip(tensors, results, strict=True))


def dequantize_on_device(
    tensors: Mapping[str, QuantizedTensor], dtype: torch.dtype | None, backend: str | None, device: torch.device
) -> dict[str, Tensor]:
    uploaded = move_quantized_tensors(list(tensors.values()), partial(upload_tensors, device=device))
    return dict(zip(tensors, download_tensors([dequantize(q, dtype, backend=backend) for q in uploaded]), strict=True))


def move_quantized_tensors(
    tensors: Sequence[QuantizedTensor], move_tensors: Callable[[Sequence[Tensor]], list[Tensor]]
) -> list[QuantizedTensor]:
    moved = iter(move_tensors([buffer for q in tensors for buffer in q.buffers if buffer is not None]))
    return [q.map_buffers(lambda _: next(moved)) for q in tensors]
