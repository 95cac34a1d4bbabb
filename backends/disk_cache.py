"""The on-disk cache for compiled kernels and self-check results."""

import atexit
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def get_cache_directory() -> Path:
    """Falls back to a temporary directory, removed at exit, if the configured one is not writable."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    directory = Path(os.environ.get("QUANTMILL_CACHE_DIR") or Path(cache_home, "quantmill"))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        directory = Path(tempfile.mkdtemp(prefix="quantmill-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def get_cache_path(suffix: str, key: str) -> Path:
    return get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.{suffix}"


def get_cached_file(suffix: str, key: str, write_file: Callable[[Path], object]) -> Path:
    """Returns the cache path for `key`. A missing or corrupt file is replaced atomically by `write_file`'s output."""
    path = get_cache_path(suffix, key)
    checksum_path = path.with_suffix(f".{suffix}.sha256")
    with suppress(FileNotFoundError):
        if checksum_path.read_bytes() == hashlib.sha256(path.read_bytes()).digest():
            return path
    temporary_path = path.with_suffix(f".{secrets.token_hex(8)}.partial")
    try:
        write_file(temporary_path)
        checksum_path.write_bytes(hashlib.sha256(temporary_path.read_bytes()).digest())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    return path
