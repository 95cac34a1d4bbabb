"""Estimates the disk space that a job requires, and checks that it is available."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal

from quantmill.checkpoint.plan import Plan
from quantmill.checkpoint.storage.staging import StagingDirectory
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import path_exists


def estimate_disk_bytes(plan: Plan) -> int:
    """Returns the job's peak disk usage."""
    # The approximate size of the headers, the index, the config and the reports.
    byte_count = 32_768 + 1024 * len(plan.tensors)
    for name in plan.source.auxiliary_files:
        with translate_file_errors("read", plan.source.get_file_path(name)):
            byte_count += plan.source.get_file_path(name).stat().st_size
    return byte_count + sum(stage.estimate_disk_bytes() for stage in plan.stages)


def check_disk_space(path: Path, required_bytes: int) -> None:
    """The files of an unfinished run are reused or removed, so they count as free space."""
    with translate_file_errors("write", path):
        free_bytes = shutil.disk_usage(next(filter(path_exists, path.parents))).free
    for directory, _, names in os.walk(StagingDirectory(path).directory):
        for name in names:
            # A run that holds the lock can move its files concurrently.
            with suppress(FileNotFoundError):
                free_bytes += 512 * Path(directory, name).lstat().st_blocks
    if required_bytes > free_bytes:
        raise CheckpointError(
            f"the output needs {decimal(required_bytes)}, and the disk of {path} has {decimal(free_bytes)} free"
        )
