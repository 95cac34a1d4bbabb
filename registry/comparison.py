"""Compares tensors bitwise, and matmul results within a tolerance."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantmill.backends.dtypes import view_as_integers
from quantmill.formats.geometry import Shape

# The maximum relative L2 error of `linear`. Every other operation is exact.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}


class TensorMismatch(NamedTuple):
    mismatch_count: int
    first_index: Shape
    actual: float
    expected: float

    def __str__(self) -> str:
        index = list(self.first_index)
        return f"{self.mismatch_count} elements differ; at {index}, got {self.actual!r}, expected {self.expected!r}"


def check_matmul_tolerance(actual: Tensor, expected: Tensor) -> str | None:
    """Returns an error message if `actual` is too far from the float64 `expected`. Only the normal range is checked."""
    limits, amax = torch.finfo(actual.dtype), expected.abs().max().item() if expected.numel() else 0.0
    if not limits.tiny * 1024 < amax < limits.max:
        return None
    error = ((actual.cpu().double() - expected).norm() / expected.norm()).item()
    tolerance = TOLERANCES[actual.dtype]
    return None if error <= tolerance else f"the relative error is {error:.3g}, above the tolerance of {tolerance}"


def find_mismatch(actual: Tensor, expected: Tensor) -> TensorMismatch | None:
    actual, expected = actual.cpu(), expected.cpu()
    unequal = (view_as_integers(actual) != view_as_integers(expected)).numpy()
    if not unequal.any():
        return None
    first_index = tuple(map(int, np.unravel_index(unequal.argmax(), unequal.shape)))
    return TensorMismatch(int(unequal.sum()), first_index, actual[first_index].item(), expected[first_index].item())
