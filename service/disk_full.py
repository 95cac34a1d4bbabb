"""Detects a disk-full error anywhere in an exception chain."""

import sqlite3
from collections.abc import Iterator

from quantmill.checkpoint.storage.interruptions import DISK_FULL_ERRNOS


def is_disk_full(error: BaseException) -> bool:
    return any(
        (isinstance(cause, OSError) and cause.errno in DISK_FULL_ERRNOS)
        or getattr(cause, "sqlite_errorcode", None) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
        for cause in iter_error_chain(error)
    )


def iter_error_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__
