"""The staging directory `.NAME.partial`, in which an output is built before it is renamed to its final path."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from quantmill.checkpoint.storage.interruptions import is_resumable, to_interruption
from quantmill.checkpoint.storage.model_directory import MANIFEST_FILE, REPORT_PAGE_FILE, get_sidecar_path
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory, path_exists

_LOCK_FILE_NAME = "lock"
REPORT_NAMES = (MANIFEST_FILE, REPORT_PAGE_FILE)


@dataclass(frozen=True)
class StagingDirectory:
    output_path: Path
    overwrite: bool = False

    @property
    def directory(self) -> Path:
        return self.output_path.with_name(f".{self.output_path.name}.partial")

    @property
    def new_output(self) -> Path:
        return self.directory / "new"

    @property
    def scratch_directory(self) -> Path:
        return self.directory / "scratch"

    @property
    def old_output(self) -> Path:
        return self.directory / "old"

    @property
    def records_directory(self) -> Path:
        return self.directory / "finished"

    @property
    def has_finished_work(self) -> bool:
        return any(self.records_directory.glob("*/*.json")) or any(self.records_directory.glob("*/*/*.safetensors"))

    @property
    def has_reusable_work(self) -> bool:
        """Entries that a caller has added to the directory count as reusable work too."""
        standard_entries = {
            self.new_output,
            self.scratch_directory,
            self.records_directory,
            self.directory / _LOCK_FILE_NAME,
        }
        return self.has_finished_work or any(entry not in standard_entries for entry in self.directory.iterdir())

    @property
    def has_unpublished_files(self) -> bool:
        return any(self.new_output.glob("*"))

    def get_report_backup_path(self, report_name: str) -> Path:
        """Returns where a report of a single-file output is kept while that output is being replaced."""
        return self.directory / f"old-{report_name}"


@contextmanager
def open_staging_directory(path: Path, overwrite: bool) -> Iterator[StagingDirectory]:
    """Creates and locks the staging directory of `path`. After a resumable error, the finished work is retained.

    Otherwise the directory is removed on exit, together with any empty parent directories that were created for it.
    """
    staging = StagingDirectory(path, overwrite)
    with translate_file_errors("write", path), ExitStack() as cleanup:
        for parent in reversed([parent for parent in path.parents if not path_exists(parent)]):
            parent.mkdir(exist_ok=True)
            cleanup.callback(remove_if_empty, parent)
        # Mode 0o700, because the staged files get their final modes only when they are published.
        staging.directory.mkdir(mode=0o700, exist_ok=True)
        cleanup.callback(os.close, _acquire_lock(staging.directory, path))
        # The directory may have existed with another mode. Some file systems reject every chmod.
        with suppress(OSError):
            staging.directory.chmod(stat.S_IMODE(staging.directory.stat().st_mode) & ~(stat.S_IRWXG | stat.S_IRWXO))
        _recover_replacement(staging)
        can_resume = False
        try:
            yield staging
        except BaseException as error:
            can_resume = is_resumable(error)
            interruption = to_interruption(error, path)
            if interruption is None:
                raise
            interruption.staging_directory = staging.directory if staging.has_reusable_work else None
            raise interruption from None
        finally:
            _recover_replacement(staging)
            # An unfinished shard cannot be resumed, and can be the cause of a full disk.
            obsolete_directory = (
                staging.scratch_directory if can_resume and staging.has_reusable_work else staging.directory
            )
            shutil.rmtree(obsolete_directory, ignore_errors=True)


def remove_path(path: Path) -> None:
    if is_directory(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _recover_replacement(staging: StagingDirectory) -> None:
    """Restores the previous output if a run stopped between the two renames that replace it."""
    if path_exists(staging.old_output) and not path_exists(staging.output_path):
        staging.old_output.rename(staging.output_path)
    remove_path(staging.old_output)
    for report_name in REPORT_NAMES:
        backup_path = staging.get_report_backup_path(report_name)
        if path_exists(backup_path) and staging.has_unpublished_files:
            backup_path.rename(get_sidecar_path(staging.output_path, report_name))
        remove_path(backup_path)


def _acquire_lock(directory: Path, path: Path) -> int:
    """Returns the lock's file descriptor. The OS releases the lock when the process exits or is killed."""
    descriptor = os.open(directory / _LOCK_FILE_NAME, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A run that exited after the `open` call has unlinked this lock file.
        if not os.path.samestat(os.fstat(descriptor), (directory / _LOCK_FILE_NAME).stat()):
            raise BlockingIOError
    except (BlockingIOError, FileNotFoundError):
        os.close(descriptor)
        raise CheckpointError(f"another run is writing {path}; wait for it, or choose another output") from None
    return descriptor


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
