"""The header of a safetensors file.

The safetensors library memory-maps files and does not expose tensor offsets. Streaming a file in bounded memory, and
reading a request body without copying it, both need the offsets.
"""

import json
import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from quantmill.formats.errors import FileError
from quantmill.formats.geometry import Shape

# The limit in the safetensors specification.
MAX_HEADER_BYTES = 100_000_000
LENGTH_BYTES = 8
_METADATA = "__metadata__"
# NumPy's limit. The format has none.
_MAX_STORED_RANK = 64
_JSON_WHITESPACE = b" \t\n\r"
_SUB_BYTE_DTYPES = ("F4", "F6_E2M3", "F6_E3M2")
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: Shape

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.element_count * self.dtype.itemsize


@dataclass(frozen=True)
class Header:
    # Ordered by file offset.
    specs: dict[str, TensorSpec]
    # Relative to the start of the file.
    offsets: dict[str, int]
    metadata: dict[str, str]
    file_size: int


def get_header_length(content: bytes | bytearray | memoryview) -> int | None:
    """Returns the header length that a file declares, or None if its first bytes are not those of safetensors."""
    length = int.from_bytes(content[:LENGTH_BYTES], "little")
    first_byte = bytes(content[LENGTH_BYTES : LENGTH_BYTES + 1])
    # The JSON may start with whitespace. In a text file that has a space there, the length is implausible.
    is_safetensors = first_byte == b"{" or (first_byte in _JSON_WHITESPACE and length <= MAX_HEADER_BYTES)
    return length if first_byte and is_safetensors else None


def read_header(read: Callable[[int, int], bytes], file_size: int, source_name: str) -> Header:
    """Validates every size and offset against `file_size`. `read(offset, size)` returns bytes of the file."""
    start = read(0, LENGTH_BYTES + 1)
    # A file that ends before its first brace is reported as truncated.
    length = get_header_length(start.ljust(LENGTH_BYTES, b"\0").ljust(LENGTH_BYTES + 1, b"{"))
    if length is None:
        hint = "; it is a Git LFS pointer, so run `git lfs pull`" if start.startswith(b"version ") else ""
        raise FileError(f"{source_name} is not in the safetensors format{hint}")
    if length > MAX_HEADER_BYTES:
        raise FileError(f"{source_name} declares a header of {length} bytes; safetensors allows {MAX_HEADER_BYTES}")
    position = LENGTH_BYTES + length
    _check_file_size(source_name, file_size, position)
    specs, offsets = {}, {}
    try:
        entries = json.loads(read(LENGTH_BYTES, length), object_pairs_hook=_build_unique_dict)
        metadata = entries.pop(_METADATA, None) or {}
        for key, value in metadata.items():
            if not isinstance(value, str):
                raise ValueError(f"metadata[{reprlib.repr(key)}] must be a str, got {reprlib.repr(value)}")
        for data_offsets, name, spec in sorted(
            _read_entry(name, entry, source_name) for name, entry in entries.items()
        ):
            if data_offsets != [position - LENGTH_BYTES - length, position - LENGTH_BYTES - length + spec.nbytes]:
                raise ValueError(f"the bytes of {name!r} do not match its shape, or do not follow the tensor before it")
            specs[name], offsets[name] = spec, position
            position += spec.nbytes
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise FileError(f"{source_name} has a corrupt safetensors header: {error}") from None
    _check_file_size(source_name, file_size, position)
    if file_size > position:
        raise FileError(f"{source_name} has {file_size - position} bytes after its last tensor; copy it again")
    return Header(specs, offsets, metadata, file_size)


def build_header(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> tuple[bytes, Header]:
    """Orders the tensors by descending item size, so that every tensor is aligned."""
    ordered = dict(sorted(specs.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))
    entries: dict[str, Any] = {_METADATA: dict(sorted(metadata.items()))}
    starts, position = {}, 0
    for name, spec in ordered.items():
        if name == _METADATA or spec.dtype not in _DTYPE_NAMES:
            raise FileError(f"safetensors cannot store a tensor named {name!r} of {spec.dtype}; rename or convert it")
        _check_rank(repr(name), len(spec.shape))
        data_offsets = [position, position + spec.nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": data_offsets}
        starts[name], position = data_offsets
    header_json = json.dumps(entries, separators=(",", ":")).encode()
    header_json += b" " * (-len(header_json) % LENGTH_BYTES)
    if len(header_json) > MAX_HEADER_BYTES:
        raise FileError(f"{len(specs)} tensors need a larger header than safetensors allows; use several files")
    encoded = len(header_json).to_bytes(LENGTH_BYTES, "little") + header_json
    offsets = {name: len(encoded) + start for name, start in starts.items()}
    return encoded, Header(ordered, offsets, dict(metadata), len(encoded) + position)


def is_shape(sizes: object) -> bool:
    """Returns whether the JSON value `sizes` is a valid torch shape. Even an empty tensor's must not overflow."""
    return (
        isinstance(sizes, list)
        and len(sizes) <= _MAX_STORED_RANK
        and all(type(size) is int and size >= 0 for size in sizes)
        and math.prod(filter(None, sizes)) < 2**56
    )


def _check_rank(tensor_label: str, rank: int) -> None:
    if rank > _MAX_STORED_RANK:
        raise FileError(f"{tensor_label} has {rank} axes, and quantmill supports up to {_MAX_STORED_RANK}; reshape it")


def _read_entry(name: str, entry: Any, source_name: str) -> tuple[list[int], str, TensorSpec]:
    dtype, shape, data_offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(dtype, str) or not isinstance(shape, list) or not isinstance(data_offsets, list):
        raise ValueError(f"{name!r} needs a string dtype, and lists for shape and data_offsets")
    if dtype not in _DTYPES:
        hint = "; it is already quantized, so use the unquantized weights" if dtype in _SUB_BYTE_DTYPES else ""
        raise FileError(f"{name!r} in {source_name} has the unsupported dtype {reprlib.repr(dtype)}{hint}")
    _check_rank(f"{name!r} in {source_name}", len(shape))
    if not is_shape(shape):
        raise ValueError(f"{name!r} has the invalid shape {reprlib.repr(shape)}")
    return data_offsets, name, TensorSpec(_DTYPES[dtype], tuple(shape))


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a JSON object has a duplicate key")
    return entries


def _check_file_size(source_name: str, size: int, min_size: int) -> None:
    if size < min_size:
        raise FileError(f"{source_name} is truncated: it has {size} bytes and needs at least {min_size}; copy it again")
