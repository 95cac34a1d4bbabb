"""Opens a local or Hub data file, decompresses it, and detects its format."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

from quantmill.checkpoint.datasets.identifiers import COMPRESSION_SUFFIXES, FORMATS_BY_SUFFIX
from quantmill.checkpoint.sources.hub import build_download_error
from quantmill.formats.errors import FileError, QuantmillError
from quantmill.ops.files.file_io import translate_file_errors

# A local path, or an hf:// URL with a commit.
DataFile = Path | str
HEAD_BYTES = 1 << 20
_HUB_BLOCK_BYTES = 1 << 18
_DECOMPRESSORS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d1AY&SY": "bz2",
    rb"\xfd7zXZ\x00": "lzma",
    rb"\x28\xb5\x2f\xfd": "compression.zstd",
}
_PARQUET_MAGIC, _ZIP_MAGIC, _TAR_MAGIC = b"PAR1\x15", b"PK\x03\x04", re.compile(rb"(?s).{257}ustar[ \x00]")


@dataclass(frozen=True)
class OpenFile:
    label: str
    # The decompressed bytes, positioned at the start.
    stream: Any
    # The first `HEAD_BYTES` of `stream`.
    head: bytes
    # A value of `FORMATS_BY_SUFFIX`.
    format: str
    # None unless `stream` seeks in constant time.
    size: int | None


@contextmanager
def open_data_file(file: DataFile) -> Iterator[OpenFile]:
    """Also translates the errors that reading raises in the `with` block. `file` can be a pipe."""
    with _translate_read_errors(file), ExitStack() as stack:
        stream = stack.enter_context(_open_binary(file))
        name, size = str(file), stream.seek(0, io.SEEK_END) if stream.seekable() else None
        if size is None:
            stream, head = _peek_head(stream)
        else:
            stream.seek(0)
            head = stream.read(HEAD_BYTES)
            stream.seek(0)
        if head.startswith(_ZIP_MAGIC):
            archive = stack.enter_context(zipfile.ZipFile(stream))
            name = _select_member(archive, str(file))
            (stream, head), size = _peek_head(stack.enter_context(archive.open(name))), None
        if module := next((module for magic, module in _DECOMPRESSORS.items() if re.match(magic, head)), None):
            (stream, head), size = _peek_head(stack.enter_context(import_module(module).open(stream))), None
        if _TAR_MAGIC.match(head):
            raise FileError(f"{file} is a tar archive; extract it, and specify a file or the directory")
        file_format = "parquet" if head.startswith(_PARQUET_MAGIC) else get_format(name) or "text"
        yield OpenFile(str(file), stream, head, file_format, size)


def get_format(name: str) -> str | None:
    """Returns the format that the suffix of `name` implies, ignoring a compression suffix."""
    path = PurePosixPath(name.lower())
    return FORMATS_BY_SUFFIX.get((path.with_suffix("") if path.suffix in COMPRESSION_SUFFIXES else path).suffix)


def import_optional(module_name: str, label: str, extra: str) -> Any:
    try:
        return import_module(module_name)
    except ImportError:
        raise FileError(f"reading {label} needs {module_name}; install quantmill with its extra `{extra}`") from None


def _open_binary(file: DataFile) -> Any:
    if isinstance(file, Path):
        return file.open("rb")
    from huggingface_hub import HfFileSystem

    # Range requests fetch only the parts that are read, and nothing is stored.
    return HfFileSystem().open(file, "rb", block_size=_HUB_BLOCK_BYTES)


def _peek_head(stream: Any) -> tuple[Any, bytes]:
    buffered = io.BufferedReader(stream, HEAD_BYTES)
    return buffered, buffered.peek()


def _select_member(archive: zipfile.ZipFile, label: str) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in names:
        raise FileError(f"{label} is an Office document; export it as CSV or as UTF-8 text")
    if len(names) != 1:
        raise FileError(f"{label} is an archive of {len(names)} files; extract it, and specify a file or the directory")
    return names[0]


@contextmanager
def _translate_read_errors(file: DataFile) -> Iterator[None]:
    try:
        yield
    except QuantmillError:
        raise
    except UnicodeDecodeError:
        raise FileError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    # Decompressors, parsers and the Hub client have no base class in common.
    except Exception as error:
        if isinstance(file, str):
            raise build_download_error(file, error) from None
        if isinstance(error, OSError) and error.errno:
            with translate_file_errors("read", file):
                raise
        raise FileError(f"cannot read {file}: {type(error).__name__}: {' '.join(str(error).split()):.300}") from None
