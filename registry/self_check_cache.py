"""Caches passed checks on disk, keyed by device, library versions and kernel source.

A failure is never stored: its cause, such as insufficient memory, may be transient.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import quantmill.backends
import quantmill.formats
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.disk_cache import get_cache_path

# Bounds the file, which is read into memory, because callers can request any number of schemes.
_MAX_CACHED_CHECKS = 10_000


def run_cached_check(properties: DeviceProperties, check_key: str, check: Callable[[], str | None]) -> str | None:
    """Returns the error message of `check`, or None. Skips `check` if `check_key` is cached as passed."""
    device_key = f"{properties.name} {properties.architecture} {properties.driver or properties.features}"
    path = get_cache_path("passed", f"{device_key} {properties.libraries} {_compute_source_digest()}")
    passed_keys = _load_passed_keys(path)
    if check_key in passed_keys:
        return None
    error_message = check()
    if error_message is None and len(passed_keys) < _MAX_CACHED_CHECKS:
        passed_keys.add(check_key)
        with suppress(OSError), path.open("a", encoding="utf-8") as file:
            file.write(f"{check_key}\n")
    return error_message


@cache
def _load_passed_keys(path: Path) -> set[str]:
    try:
        # The string after the last newline is empty or a truncated entry.
        return set(path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1])
    except OSError:
        return set()


@cache
def _compute_source_digest() -> str:
    directories = (Path(file).parent for file in (quantmill.formats.__file__, quantmill.backends.__file__, __file__))
    paths = (path for directory in directories for path in directory.rglob("*"))
    files = sorted(path for path in paths if path.suffix in (".py", ".cu", ".cpp"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
