"""Path predicates that raise an OSError where the result is unknown.

Since Python 3.14, pathlib's predicates return False on any error, so an unreadable path looks like a missing one.
"""

import errno
import stat
from pathlib import Path

_MISSING_PATH_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def path_exists(path: Path) -> bool:
    return _get_file_type(path) is not None


def is_directory(path: Path) -> bool:
    return _get_file_type(path) == stat.S_IFDIR


def is_regular_file(path: Path) -> bool:
    return _get_file_type(path) == stat.S_IFREG


def _get_file_type(path: Path) -> int | None:
    """Follows symlinks. Returns None if `path` is missing, or is invalid because it contains a null byte."""
    try:
        return stat.S_IFMT(path.stat().st_mode)
    except ValueError:
        return None
    except OSError as error:
        if error.errno in _MISSING_PATH_ERRORS:
            return None
        raise
