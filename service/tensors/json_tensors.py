"""The JSON encoding of tensors, intended for small inputs."""

from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.dtypes import get_dtype_name, view_as_integers
from quantmill.backends.problem import get_problem
from quantmill.formats.errors import TensorError, add_tensor_name_to_errors
from quantmill.formats.scheme import Scheme
from quantmill.ops.files.native_file import Tensors
from quantmill.ops.files.safetensors_header import is_shape
from quantmill.ops.inputs import parse_float_dtype
from quantmill.ops.tensor import QuantizedTensor

NestedNumbers = list[Any] | float


class QuantizedJson(BaseModel):
    model_config = ConfigDict(extra="forbid")

    scheme: str
    shape: list[int]
    dtype: str = "float32"
    data: list[Any] = Field(description="The packed words, as nested lists of integers.")
    scales: list[Any] = Field(description="The stored scales, as nested lists of numbers.")
    global_scale: float | None = None


class TensorsJson(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tensors: dict[str, QuantizedJson | NestedNumbers] = Field(description="Nested lists are read as float32.")
    kept: dict[str, str] = Field({}, description="Why each unquantized tensor was kept. Ignored in a request.")


def from_json(document: TensorsJson) -> Tensors:
    tensors: Tensors = {}
    for name, value in document.tensors.items():
        with add_tensor_name_to_errors(name):
            tensors[name] = (
                _parse_quantized(value) if isinstance(value, QuantizedJson) else _parse_numbers(value).float()
            )
    return tensors


def to_json(tensors: Tensors) -> dict[str, Any]:
    document = {}
    for name, value in tensors.items():
        with add_tensor_name_to_errors(name):
            document[name] = _serialize_numbers(value) if isinstance(value, Tensor) else _serialize_quantized(value)
    return {"tensors": document}


def _parse_numbers(nested_numbers: NestedNumbers) -> Tensor:
    try:
        array = np.array(nested_numbers)
    except ValueError:
        raise TensorError("nested lists must have equal lengths on each level, and at most 32 levels") from None
    if array.dtype.kind not in "fi":
        raise TensorError(f"nested lists must contain numbers only, got NumPy dtype {array.dtype.name}")
    return torch.from_numpy(array.astype(np.float64))


def _parse_quantized(value: QuantizedJson) -> QuantizedTensor:
    scheme, dtype = Scheme.parse(value.scheme), parse_float_dtype(value.dtype)
    problem = get_problem(scheme, tuple(value.shape), dtype)
    words, raw_scales = _parse_numbers(value.data), _parse_numbers(value.scales)
    # Words may be written signed or unsigned.
    if not ((words == words.round()) & (words >= -(2 ** (scheme.word_bits - 1))) & (words < 2**scheme.word_bits)).all():
        raise TensorError(f"data must contain {scheme.word_bits}-bit integers")
    scales = raw_scales.float().to(problem.scales_dtype)
    if not torch.equal(scales.float(), raw_scales.float()):
        raise TensorError(f"scales must be exactly representable in the scale type {scheme.scale}")
    buffers = QuantizedBuffers(
        data=_restore_empty_shape(words.long().to(problem.data_dtype), problem.geometry.data_shape),
        scales=_restore_empty_shape(view_as_integers(scales), problem.geometry.scales_shape),
        global_scale=None if value.global_scale is None else _parse_numbers(value.global_scale).float(),
    )
    return QuantizedTensor.from_integer_buffers(buffers, tuple(value.shape), scheme, dtype)


def _restore_empty_shape(buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Nested lists cannot represent the axes after one of size 0, so an empty `buffer` is reshaped to `shape`."""
    return buffer.reshape(shape) if not buffer.numel() and 0 in shape and is_shape(list(shape)) else buffer


def _serialize_quantized(quantized: QuantizedTensor) -> dict[str, Any]:
    return {
        "scheme": str(quantized.scheme),
        "shape": list(quantized.shape),
        "dtype": get_dtype_name(quantized.dtype),
        "data": quantized.data.tolist(),
        "scales": _serialize_numbers(quantized.scales),
        "global_scale": None if quantized.global_scale is None else _serialize_numbers(quantized.global_scale),
    }


def _serialize_numbers(tensor: Tensor) -> Any:
    values = tensor.float()
    if not values.isfinite().all():
        raise TensorError("the values include NaN or infinity, which JSON cannot represent; send a safetensors body")
    return values.tolist()
