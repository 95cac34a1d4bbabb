"""Directory walks and checks of output paths."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from quantmill.formats.errors import FileError

# `Path` collapses the two slashes after a URL scheme into one.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def walk_files(directory: Path) -> Iterator[Path]:
    """Yields every entry under `directory` other than its subdirectories, sorted. Links are yielded, not followed.

    Unlike `Path.rglob`, it raises for a directory that it cannot read.
    """
    for entry in sorted(directory.iterdir()):
        if stat.S_ISDIR(entry.lstat().st_mode):
            yield from walk_files(entry)
        else:
            yield entry


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(path)))


def check_output_path(output: str | os.PathLike[str]) -> None:
    path_string = os.fspath(output)
    if not path_string:
        raise FileError("the output is empty; pass a file or directory path")
    if "\0" in path_string:
        raise FileError(f"the output {path_string!r} contains a NUL character")
    if is_url(path_string):
        raise FileError(f"the output {path_string} is a URL; write to a local path, then upload the result")
