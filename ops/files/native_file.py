"""Saves and loads dictionaries of tensors in the native format, on disk or in memory."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantmill.backends.dtypes import view_as_integers
from quantmill.backends.memory import allocate_tensor
from quantmill.formats.errors import TensorError, add_tensor_name_to_errors
from quantmill.ops.files.file_io import read_at_offset, read_file_header, translate_file_errors, view_as_bytes
from quantmill.ops.files.native_format import (
    METADATA_KEY,
    QuantizedSpec,
    build_native_metadata,
    build_unique_mapping,
    get_buffer_key,
    read_quantized_specs,
)
from quantmill.ops.files.path_checks import path_exists
from quantmill.ops.files.paths import check_output_path
from quantmill.ops.files.permissions import restrict_mode
from quantmill.ops.files.safetensors_header import Header, TensorSpec, build_header, read_header
from quantmill.ops.inputs import parse_device, to_tensor
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.devices import CPU

Tensors = dict[str, QuantizedTensor | Tensor]


def save_file(
    tensors: Mapping[str, Any], path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes quantized and unquantized tensors. An existing file at `path` is replaced atomically.

    The new file grants no read permission that the replaced file denied.
    """
    check_output_path(path)
    _, chunks = serialize_tensors(tensors, metadata or {})
    target = Path(path).resolve()
    temporary_path = target.with_name(f".quantmill-{secrets.token_hex(8)}.partial")
    with translate_file_errors("write", Path(path)):
        existing_stat = target.stat() if path_exists(target) else None
        # chmod does not revoke open descriptors, so the file stays private until its group and mode are known.
        initial_mode = 0o600 if existing_stat else 0o666
        try:
            with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, initial_mode)) as file:
                if existing_stat:
                    restrict_mode(temporary_path, [existing_stat], existing_stat.st_mode & 0o666)
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def load_file(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Tensors:
    """Reads a native file. Any other safetensors file loads as unquantized tensors."""
    path, device = Path(path), parse_device(device)
    header = read_file_header(path)
    with translate_file_errors("read", path), path.open("rb", buffering=0) as file:

        def read_tensor(name: str) -> Tensor:
            tensor = allocate_tensor(header.specs[name].shape, header.specs[name].dtype, CPU)
            read_at_offset(file.fileno(), header.offsets[name], view_as_bytes(tensor))
            return tensor.to(device)

        return _assemble_tensors(header, read_tensor, str(path))


def serialize_tensors(
    tensors: Mapping[str, Any], metadata: Mapping[str, str]
) -> tuple[int, Iterator[bytes | memoryview]]:
    """Returns the file size and an iterator over the file's bytes. All validation happens before it returns."""
    if not isinstance(tensors, Mapping):
        raise TensorError(f"tensors must be a mapping from names to tensors, not {type(tensors).__name__}")
    for string in (*tensors, *metadata, *metadata.values()):
        if not isinstance(string, str):
            raise TensorError(f"tensor names and metadata must be str, got {type(string).__name__} {string!r:.80}")
    quantized, entries = {}, []
    for name, value in tensors.items():
        if isinstance(value, QuantizedTensor):
            quantized[name] = QuantizedSpec(value.scheme, value.shape, value.dtype)
            entries += [(get_buffer_key(name, field), buffer) for field, buffer in value.buffers.to_dict().items()]
        else:
            with add_tensor_name_to_errors(name):
                entries.append((name, to_tensor(value, "the value")))
    stored = build_unique_mapping(entries)
    specs = {name: TensorSpec(tensor.dtype, tuple(tensor.shape)) for name, tensor in stored.items()}
    encoded, header = build_header(specs, {"format": "pt", **metadata, **build_native_metadata(quantized)})

    def iter_chunks() -> Iterator[bytes | memoryview]:
        yield encoded
        for name in header.specs:
            yield view_as_bytes(view_as_integers(stored[name].resolve_conj()).cpu().contiguous())

    return header.file_size, iter_chunks()


def deserialize_tensors(buffer: bytearray | memoryview, source_name: str) -> tuple[Tensors, dict[str, str]]:
    """Returns tensors that share the memory of `buffer`, and the metadata without quantmill's key."""
    view = memoryview(buffer)
    header = read_header(lambda offset, size: bytes(view[offset : offset + size]), len(view), source_name)

    def read_tensor(name: str) -> Tensor:
        spec = header.specs[name]
        if not spec.element_count:
            return torch.empty(spec.shape, dtype=spec.dtype)
        raw = np.frombuffer(view, np.uint8, spec.nbytes, header.offsets[name])
        # The format does not guarantee alignment, and torch assumes it.
        raw = raw.copy() if raw.ctypes.data % spec.dtype.itemsize else raw
        return torch.from_numpy(raw).view(spec.dtype).view(spec.shape)

    metadata = {key: value for key, value in header.metadata.items() if key != METADATA_KEY}
    return _assemble_tensors(header, read_tensor, source_name), metadata


def _assemble_tensors(header: Header, read_tensor: Callable[[str], Tensor], source_name: str) -> Tensors:
    quantized = read_quantized_specs(header, source_name)
    unquantized = {name: read_tensor(name) for name in header.specs}
    assembled: Tensors = {}
    for name, spec in quantized.items():
        buffers = {field: unquantized.pop(get_buffer_key(name, field)) for field in spec.get_buffer_specs()}
        assembled[name] = QuantizedTensor(**buffers, shape=spec.shape, scheme=spec.scheme, dtype=spec.dtype)
    return dict(sorted((assembled | unquantized).items()))
