"""Converts a batch's tensors on the device with the lowest estimated time."""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from quantmill.backends.problem import QuantizationProblem
from quantmill.formats.errors import add_tensor_name_to_errors
from quantmill.ops.device_transfer import set_thread_stream
from quantmill.ops.files.native_file import Tensors
from quantmill.ops.host_batches import choose_batch_device, dequantize_on_device, quantize_on_device
from quantmill.ops.reductions import get_kernel_name
from quantmill.registry.devices import CPU
from quantmill.service.http.metrics import record_kernel_metrics
from quantmill.service.tensors.memory_estimate import Batch
from quantmill.service.tensors.operations import BatchOperation, DequantizeOperation, QuantizeOperation

# Three streams overlap the host-to-device copy, the kernels and the device-to-host copy of different batches.
_STREAM_COUNT = 3


def choose_device(batch: Batch, operation: BatchOperation) -> torch.device:
    return choose_batch_device(operation.kernel_operation, batch.problems.values(), operation.backend)


def convert_batch(batch: Batch, operation: BatchOperation, check_cancelled: Callable[[], None]) -> Tensors:
    device, tensors = choose_device(batch, operation), batch.body.get_tensors()
    if device != CPU:
        check_cancelled()
        selected: Mapping[str, Any] = {name: tensors[name] for name in batch.problems}
        start_time = time.perf_counter()
        results = _get_stream_pool(device).submit(_convert_on_device, operation, selected, device).result()
        _record_batch_metrics(operation, batch.problems.values(), device, time.perf_counter() - start_time)
        return tensors | dict(results)
    converted = dict(tensors)
    for name, problem in batch.problems.items():
        check_cancelled()
        with add_tensor_name_to_errors(name):
            start_time = time.perf_counter()
            converted[name] = operation.convert_tensor(tensors[name])
        _record_batch_metrics(operation, [problem], device, time.perf_counter() - start_time)
    return converted


def _convert_on_device(
    operation: BatchOperation, tensors: Mapping[str, Any], device: torch.device
) -> Mapping[str, Any]:
    if isinstance(operation, QuantizeOperation):
        return quantize_on_device(tensors, operation.scheme, operation.method, operation.backend, device)
    assert isinstance(operation, DequantizeOperation)
    return dequantize_on_device(tensors, operation.dtype, operation.backend, device)


def _record_batch_metrics(
    operation: BatchOperation, problems: Collection[QuantizationProblem], device: torch.device, seconds: float
) -> None:
    """Attributes `seconds` to the tensors in proportion to their element counts."""
    element_count = sum(problem.element_count for problem in problems) or 1
    for problem in problems:
        scheme, byte_count = problem.scheme, problem.element_count * problem.dtype.itemsize
        kernel = get_kernel_name(
            operation.kernel_operation, scheme, problem.shape, problem.dtype, device, operation.backend
        )
        record_kernel_metrics(
            operation.name,
            kernel.partition("/")[0],
            scheme,
            byte_count,
            seconds * problem.element_count / element_count,
        )


@cache
def _get_stream_pool(device: torch.device) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_STREAM_COUNT, "quantmill-stream", set_thread_stream, (device,))
