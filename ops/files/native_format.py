"""The native format: how quantized tensors are named and described inside a safetensors file."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from quantmill.backends.dtypes import get_dtype_name
from quantmill.backends.problem import get_problem
from quantmill.formats.errors import FileError, QuantmillError
from quantmill.formats.geometry import Shape
from quantmill.formats.scheme import Scheme
from quantmill.ops.files.safetensors_header import Header, TensorSpec, is_shape
from quantmill.ops.inputs import parse_float_dtype

METADATA_KEY = "quantmill"
VERSION = 1


@dataclass(frozen=True)
class QuantizedSpec:
    scheme: Scheme
    shape: Shape
    dtype: torch.dtype

    def get_buffer_specs(self) -> dict[str, TensorSpec]:
        """Returns the spec of each buffer, keyed by its field name in QuantizedTensor."""
        problem = get_problem(self.scheme, self.shape, self.dtype)
        return {name: TensorSpec(dtype, shape) for name, shape, dtype in problem.buffer_specs}


def get_buffer_key(name: str, buffer_name: str) -> str:
    return name if buffer_name == "data" else f"{name}.{buffer_name}"


def build_unique_mapping[Value](entries: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    mapping: dict[str, Value] = {}
    for name, value in entries:
        if name in mapping:
            raise FileError(f"{name!r} names both a tensor and a buffer of a quantized tensor; rename one of them")
        mapping[name] = value
    return mapping


def build_native_metadata(quantized: Mapping[str, QuantizedSpec]) -> dict[str, str]:
    tensors = {
        name: {"scheme": str(spec.scheme), "shape": list(spec.shape), "dtype": get_dtype_name(spec.dtype)}
        for name, spec in sorted(quantized.items())
    }
    return {METADATA_KEY: json.dumps({"version": VERSION, "tensors": tensors}, separators=(",", ":"))}


def read_quantized_specs(header: Header, source_name: str) -> dict[str, QuantizedSpec]:
    """Returns the specs of the file's quantized tensors, each validated against the header's entries."""
    if METADATA_KEY not in header.metadata:
        return {}
    try:
        description = json.loads(header.metadata[METADATA_KEY])
        version = description["version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"{version!r} is not a format version")
        if version <= VERSION:
            specs = {name: _read_spec(name, entry, header) for name, entry in description["tensors"].items()}
            keys = [get_buffer_key(name, field) for name, spec in specs.items() for field in spec.get_buffer_specs()]
            build_unique_mapping((key, None) for key in keys)
            return specs
    except KeyError as error:
        raise FileError(f"{source_name} has corrupt quantmill metadata: {error} is missing") from None
    except (QuantmillError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise FileError(f"{source_name} has corrupt quantmill metadata: {error}") from None
    raise FileError(
        f"{source_name} has format version {version}, and this release reads up to {VERSION}; upgrade quantmill"
    )


def _read_spec(name: str, entry: Mapping[str, object], header: Header) -> QuantizedSpec:
    shape = entry["shape"]
    if not isinstance(shape, list) or not is_shape(shape):
        raise ValueError(f"{name!r} has the invalid shape {reprlib.repr(shape)}")
    spec = QuantizedSpec(Scheme.parse(str(entry["scheme"])), tuple(shape), parse_float_dtype(str(entry["dtype"])))
    for buffer_name, expected in spec.get_buffer_specs().items():
        if header.specs.get(get_buffer_key(name, buffer_name)) != expected:
            raise ValueError(
                f"{spec.scheme} over the shape {shape} needs {get_buffer_key(name, buffer_name)!r} "
                f"as {get_dtype_name(expected.dtype)} {list(expected.shape)}, which the file does not contain"
            )
    return spec
