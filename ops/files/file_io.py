"""Reads and writes tensor bytes at file offsets, without memory-mapping the file."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from quantmill.formats.errors import AccessError, FileError
from quantmill.ops.files.safetensors_header import Header, read_header


@contextmanager
def translate_file_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise FileError(f"cannot {action} {path}: the file was truncated while it was being read") from None
    except OSError as error:
        raise AccessError(f"cannot {action} {path}: {error.strerror or error}") from None


def read_file_header(path: Path) -> Header:
    with translate_file_errors("read", path), path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return read_header(lambda offset, length: os.pread(file.fileno(), length, offset), size, str(path))


def view_as_bytes(tensor: Tensor) -> memoryview:
    """Returns a byte view of a row-major CPU tensor."""
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    # Uses the raw address, because each torch call in a conversion to NumPy would release the GIL.
    memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    vars(memory)["owner"] = tensor
    return memoryview(memory).cast("B")


def read_at_offset(descriptor: int, offset: int, target: memoryview) -> None:
    while target:
        count = os.preadv(descriptor, [target], offset)
        if not count:
            raise EOFError
        target, offset = target[count:], offset + count


def write_at_offset(descriptor: int, offset: int, source: memoryview) -> None:
    while source:
        count = os.pwrite(descriptor, source, offset)
        source, offset = source[count:], offset + count
