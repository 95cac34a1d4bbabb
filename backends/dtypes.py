"""Conversions between dtype names, torch dtypes and NumPy dtypes."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from quantmill.formats.floats import FLOATS, FloatType

FLOAT_TYPES: dict[torch.dtype, FloatType] = {getattr(torch, row.torch_dtype): row for row in FLOATS.values()}
_SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def get_torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def get_numpy_dtype(name: str) -> np.dtype[Any]:
    """Imports ml_dtypes lazily, because that takes over half a second and most jobs do not need it."""
    return np.dtype(name if name in np.sctypeDict else getattr(import_module("ml_dtypes"), name))


def view_as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an integer view of `tensor`, because torch lacks some copies and comparisons for 8-bit floats."""
    return tensor.view(_SAME_WIDTH_INTEGER[tensor.element_size()])


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Shares a CPU tensor's memory. Unlike `Tensor.numpy`, it supports bfloat16 and the 8-bit floats."""
    return view_as_integers(tensor).cpu().numpy().view(get_numpy_dtype(get_dtype_name(tensor.dtype)))


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    integers = array.view(get_dtype_name(_SAME_WIDTH_INTEGER[array.itemsize]))
    return torch.from_numpy(integers).view(get_torch_dtype(array.dtype.name))
