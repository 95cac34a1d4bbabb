"""Lists and measures the files under a directory that another process may be changing."""

import os
from contextlib import suppress
from pathlib import Path


def list_file_statuses(directory: Path) -> dict[str, os.stat_result]:
    """Returns each file's `lstat` result by relative path, sorted. Symbolic links are not followed."""
    statuses = {}
    for path in sorted(Path(parent, name) for parent, _, names in os.walk(directory) for name in names):
        with suppress(FileNotFoundError):
            statuses[path.relative_to(directory).as_posix()] = path.lstat()
    return statuses


def measure_directory(directory: Path, min_file_bytes: int = 0) -> int:
    return sum(max(status.st_size, min_file_bytes) for status in list_file_statuses(directory).values())
