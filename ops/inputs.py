"""Validates callers' arguments, and converts them to torch tensors, dtypes and devices."""

import reprlib
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from quantmill.backends.dtypes import FLOAT_TYPES, from_numpy, get_dtype_name
from quantmill.formats.errors import TensorError, format_unknown_name

_FLOATS_BY_NAME = {name: dtype for dtype, row in FLOAT_TYPES.items() for name in (row.torch_dtype, row.name)}


def to_tensor(value: Any, parameter_name: str) -> Tensor:
    """Converts `value` without a copy if torch supports its memory layout. Errors name it as `parameter_name`."""
    if not isinstance(value, Tensor):
        if isinstance(value, np.ndarray | np.generic):
            value = _from_array(np.asarray(value), parameter_name)
        elif hasattr(value, "__dlpack__"):
            value = from_dlpack(value)
        else:
            raise TensorError(
                f"{parameter_name} must be a torch tensor, a NumPy array or DLPack, not {type(value).__name__}"
            )
    tensor: Tensor = value
    if (
        tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.is_meta
        or not (tensor.data_ptr() or not tensor.numel())
    ):
        raise TensorError(
            f"{parameter_name} has no dense storage (it is sparse, nested, meta or a wrapper); pass a dense tensor"
        )
    return tensor.detach().resolve_neg() if tensor.requires_grad or tensor.is_neg() else tensor


def to_float_tensor(value: Any) -> Tensor:
    tensor = to_tensor(value, "the input")
    if tensor.dtype in FLOAT_TYPES:
        return tensor
    if tensor.dtype != torch.float64:
        raise TensorError(f"cannot quantize {get_dtype_name(tensor.dtype)}; convert it to float32, float16 or bfloat16")
    return tensor.float()


def is_quantizable(dtype: torch.dtype) -> bool:
    return dtype in FLOAT_TYPES or dtype == torch.float64


def get_kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    """float64 is rounded to float32 before it is passed to a kernel."""
    return torch.float32 if dtype == torch.float64 else dtype


def parse_float_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).lower().removeprefix("torch.")
    if name not in _FLOATS_BY_NAME:
        raise TensorError(format_unknown_name("float dtype", name, [row.torch_dtype for row in FLOAT_TYPES.values()]))
    return _FLOATS_BY_NAME[name]


def parse_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    # The exception type depends on the torch build.
    except (AssertionError, RuntimeError, TypeError) as error:
        raise TensorError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from None


def to_scales_tensor(value: Any, parameter_name: str) -> Tensor:
    """Converts scales of any float dtype, or Python numbers, to float32. Out-of-range values saturate."""
    try:
        value = np.asarray(value, float) if isinstance(value, int | float | list | tuple) else value
    except (ValueError, TypeError, OverflowError):
        raise TensorError(
            f"{parameter_name} must be numbers in lists of equal lengths, got {reprlib.repr(value)}"
        ) from None
    tensor = to_tensor(value, parameter_name)
    if not tensor.is_floating_point():
        raise TensorError(f"{parameter_name} must have a float dtype, not {get_dtype_name(tensor.dtype)}")
    upcast = tensor if tensor.dtype == torch.float64 else tensor.float()
    if upcast.numel():
        for extreme in map(float, upcast.aminmax()):
            if not 0 <= extreme < float("inf"):
                raise TensorError(f"{parameter_name} must be finite and not negative; found {extreme}")
    return upcast.clamp(max=torch.finfo(torch.float32).max).float() if upcast.dtype == torch.float64 else upcast


def _from_array(array: np.ndarray[Any, Any], parameter_name: str) -> Tensor:
    if not isinstance(getattr(torch, array.dtype.name, None), torch.dtype) or array.dtype.kind == "c":
        raise TensorError(f"{parameter_name} has the dtype {array.dtype}; convert it to float32, float16 or bfloat16")
    if not (array.dtype.isnative and array.flags.aligned) or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        # quantmill never writes to its inputs.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return from_numpy(array)
