"""Creates the data directory, restricts it to its owner, and locks it for this process."""

import fcntl
import os
import stat
from pathlib import Path
from typing import IO

from quantmill.formats.errors import QuantmillError
from quantmill.service.jobs.storage.path_policy import OUTPUTS, PathPolicy

_GROUP_AND_OTHERS = 0o077


def open_data_directory(path_policy: PathPolicy) -> IO[str]:
    """Returns the lock file, which must stay open to hold the lock."""
    for directory in (
        path_policy.data_directory,
        path_policy.private_directory,
        path_policy.uploads_directory,
        path_policy.data_directory / OUTPUTS,
    ):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
        # Another user's volume, or a shared directory such as /tmp, keeps its mode: see `get_job_umask`.
        if status.st_mode & _GROUP_AND_OTHERS and status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX:
            directory.chmod(stat.S_IMODE(status.st_mode) & ~_GROUP_AND_OTHERS)
    lock_file = (path_policy.private_directory / "lock").open("a")
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock_file.close()
        raise QuantmillError(
            f"another service is using {path_policy.data_directory}; set QUANTMILL_DATA_DIR to a different directory"
        ) from None
    return lock_file


def get_job_umask(data_directory: Path) -> int:
    """Returns an owner-only umask if other users can access `data_directory`, else -1 to inherit the service's."""
    return _GROUP_AND_OTHERS if data_directory.stat().st_mode & _GROUP_AND_OTHERS else -1
