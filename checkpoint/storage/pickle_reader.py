"""Finds the file offsets of the tensors in a `pytorch_model.bin`, so that they can be streamed.

`torch.load` reads or maps whole files, so its weights-only unpickler is run here on `meta` storages instead.
"""

# mypy: allow-untyped-calls

import io
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, _weights_only_unpickler

from quantmill.checkpoint.storage.stored_tensors import StoredTensor
from quantmill.formats.errors import FileError
from quantmill.ops.files.file_io import translate_file_errors

_ZIP_ENTRY = struct.Struct("<4s22xHH")
_ZIP_MAGIC = b"PK\x03\x04"
# The file offset and the length in bytes of each storage.
_StorageRanges = dict[str, tuple[int, int]]


class _Unpickler(_weights_only_unpickler.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, torch.UntypedStorage] = {}

    def persistent_load(self, persistent_id: tuple[Any, ...]) -> torch.TypedStorage:
        _, storage_type, key, _, element_count = persistent_id
        dtype = torch.uint8 if storage_type is torch.UntypedStorage else storage_type.dtype
        storage = self.storages.setdefault(key, torch.UntypedStorage(element_count * dtype.itemsize, device="meta"))
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def read_pickled_tensors(path: Path) -> dict[str, StoredTensor]:
    with translate_file_errors("read", path), path.open("rb") as file:
        _check_zip_format(path, file.read(len(_ZIP_MAGIC)))
        try:
            unpickler, tensors, storage_ranges = _read_zip(file)
            if not isinstance(tensors, dict) or not all(
                isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in tensors.items()
            ):
                raise ValueError(f"its top-level {type(tensors).__name__} is not a dict from str to Tensor")
            ranges_by_storage_id = {id(storage): storage_ranges[key] for key, storage in unpickler.storages.items()}
            return {
                name: _locate_tensor(tensor, path, *ranges_by_storage_id[id(tensor.untyped_storage())])
                for name, tensor in tensors.items()
            }
        except pickle.UnpicklingError:
            raise FileError(
                f"{path} is corrupted or has objects other than tensors, which could execute code; use safetensors"
            ) from None
        # A corrupted pickle can raise any exception type.
        except Exception as error:
            raise FileError(f"{path} is truncated or is not a file of PyTorch weights: {error}") from None


def _check_zip_format(path: Path, magic: bytes) -> None:
    """torch supports its weights-only unpickler for the zip format only, so no other file may reach it."""
    if magic.startswith(pickle.PROTO):
        raise FileError(
            f"{path} is a pickle in the non-zip format of PyTorch 1.5, which torch's weights-only loader rejects as "
            "unsafe; if you trust the file, convert it with torch.save(torch.load(PATH, weights_only=False), PATH)"
        )
    if magic != _ZIP_MAGIC:
        raise FileError(f"{path} is truncated or is not a file of PyTorch weights: it is not a zip archive")


def _read_zip(file: IO[bytes]) -> tuple[_Unpickler, object, _StorageRanges]:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise ValueError("its zip entries are compressed")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("its byteorder is not little-endian")
        unpickler = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])))
    tensors, storage_ranges = unpickler.load(), {}
    for key in unpickler.storages:
        entry = entries[f"data/{key}"]
        file.seek(entry.header_offset)
        magic, name_bytes, extra_bytes = _ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))
        if magic != _ZIP_MAGIC:
            raise ValueError(f"its zip directory has an invalid header_offset {entry.header_offset}")
        storage_ranges[key] = (file.tell() + name_bytes + extra_bytes, entry.file_size)
    return unpickler, tensors, storage_ranges


def _locate_tensor(tensor: Tensor, path: Path, start: int, length: int) -> StoredTensor:
    first_index = int(tensor.storage_offset())
    last_index = first_index + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel() and (last_index + 1) * tensor.dtype.itemsize > length:
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} exceeds its storage of {length} bytes")
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError("it holds a negated or conjugated view")
    strides = None if tensor.is_contiguous() else tensor.stride()
    return StoredTensor(tensor.dtype, tuple(tensor.shape), path, start + first_index * tensor.dtype.itemsize, strides)
