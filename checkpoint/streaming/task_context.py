"""The resources that the steps of a task share: threads, buffers and open files."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from quantmill.backends.dtypes import get_dtype_name
from quantmill.backends.quantize_driver import build_non_finite_error
from quantmill.checkpoint.storage.chunking import Region
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.checkpoint.streaming.workers import WorkerPool
from quantmill.formats.errors import TensorError, add_tensor_name_to_errors
from quantmill.ops.inputs import to_float_tensor
from quantmill.ops.reductions import compute_tensor_amax


class StepResult(NamedTuple):
    """The statistics of one chunk of the tensor `name`."""

    name: str
    element_count: int
    amax: float = 0.0
    squared_error: float = 0.0
    squared_norm: float = 0.0


# Reads, converts and writes one chunk.
Step = Callable[[], StepResult]


class TaskContext(ReadContext):
    def __init__(self, device: torch.device, backend: str | None) -> None:
        super().__init__(device, backend)
        # Entered last, so that the threads have stopped before their files close.
        self.workers = self.enter_context(WorkerPool(device))


def compute_finite_amax(name: str, values: Tensor, region: Region) -> float:
    """Returns the amax of `values`, which are `region` of a tensor. Raises with the index of a NaN or infinity."""
    weights = to_float_tensor(values)
    if math.isfinite(amax := compute_tensor_amax(weights.view(-1))):
        return amax
    with add_tensor_name_to_errors(name):
        raise build_non_finite_error(weights, region.start)


def convert_values(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `values` in `dtype`. Raises if a finite value overflows."""
    converted = values.to(dtype)
    if torch.finfo(dtype).max < torch.finfo(values.dtype).max and not math.isfinite(converted.sum(dtype=torch.float32)):
        overflowing = values[converted.isinf() & values.isfinite()]
        if overflowing.numel():
            raise TensorError(
                f"tensor {name!r} has the value {overflowing[0].item():g}, which overflows dtype "
                f"{get_dtype_name(dtype)}; choose a dtype with a wider range"
            )
    return converted
