"""Distinguishes errors after which a job can resume from errors that its input causes."""

import errno
from pathlib import Path

import torch

from quantmill.formats.errors import AccessError, BackendError, FileError, QuantmillError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class JobInterruptedError(FileError):
    """The job stopped for a reason other than invalid input."""

    # Set by `open_staging_directory`, and only if it retains work that a rerun can reuse.
    staging_directory: Path | None = None

    @property
    def reason(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        resume_hint = f". The same command resumes from {self.staging_directory}" if self.staging_directory else ""
        return self.reason + resume_hint


class ClusterLostError(JobInterruptedError):
    """The Ray cluster is unreachable. The error can be transient."""


def is_resumable(error: BaseException) -> bool:
    """Returns False if `error` rejects the input, which invalidates the finished work."""
    return not isinstance(error, QuantmillError) or isinstance(error, JobInterruptedError | AccessError | BackendError)


def to_interruption(error: BaseException, output: Path) -> JobInterruptedError | None:
    """Converts an I/O or out-of-memory error to a user-facing error. Returns None for any other error."""
    if isinstance(error, JobInterruptedError):
        return error
    if isinstance(error, AccessError):
        return JobInterruptedError(str(error))
    if isinstance(error, OSError):
        advice = ". Free some disk space" if error.errno in DISK_FULL_ERRNOS else ""
        return JobInterruptedError(f"cannot write {output}: {error.strerror or error}{advice}")
    # torch raises a generic RuntimeError for a failed CPU allocation.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    ):
        device = "GPU memory" if isinstance(error, torch.OutOfMemoryError) else "memory"
        return JobInterruptedError(f"out of {device}; free some, or choose another --device")
    return None
