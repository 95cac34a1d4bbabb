"""A job's output files and staging directory."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantmill.checkpoint.publishing.manifest import UNPUBLISHED_KEYS
from quantmill.checkpoint.storage.checksums import compute_sha256
from quantmill.checkpoint.storage.interruptions import JobInterruptedError
from quantmill.checkpoint.storage.json_files import read_json
from quantmill.checkpoint.storage.model_directory import MANIFEST_FILE, REPORT_PAGE_FILE, get_sidecar_path
from quantmill.checkpoint.storage.staging import StagingDirectory, open_staging_directory, remove_if_empty
from quantmill.formats.errors import QuantmillError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_regular_file, path_exists
from quantmill.service.jobs.storage.disk_usage import list_file_statuses, measure_directory
from quantmill.service.jobs.storage.path_policy import OUTPUTS, PathPolicy
from quantmill.service.jobs.storage.records import JobRecord


class JobOutput:
    def __init__(self, path_policy: PathPolicy, record: JobRecord) -> None:
        self._record, self._data_directory = record, path_policy.data_directory
        self.path = path_policy.data_directory / record.output
        self.directory = self.path if record.is_model else self.path.parent
        self.manifest_path = (
            self.path / MANIFEST_FILE if record.is_model else get_sidecar_path(self.path, MANIFEST_FILE)
        )

    @property
    def is_named(self) -> bool:
        """Whether the request specified the `output` path, in which case other programs may depend on its files."""
        return not self.path.is_relative_to(self._data_directory / OUTPUTS / self._record.id)

    def get_identity(self) -> str | None:
        """Returns a token that changes whenever an output is published at `path`."""
        return _get_file_identity(self.manifest_path if self._record.is_model else self.path)

    def load_published_report(self) -> dict[str, Any] | None:
        """Returns the manifest if the job published its output but was stopped before its success was recorded."""
        record = self._record
        if not record.output_bytes or self.get_identity() in (None, record.earlier_output):
            return None
        with suppress(QuantmillError):
            report = read_json(self.manifest_path)
            if (report.get("scheme"), report.get("source_bytes")) == (record.options["scheme"], record.bytes_total):
                return report
        return None

    def get_file_sizes(self) -> dict[str, int]:
        if self._record.is_model:
            paths = [self.path / name for name in sorted({*read_json(self.manifest_path)["files"], MANIFEST_FILE})]
        else:
            paths = [self.path, self.manifest_path, get_sidecar_path(self.path, REPORT_PAGE_FILE)]
        return {path.relative_to(self.directory).as_posix(): path.stat().st_size for path in paths}

    def is_private(self, names: Iterable[str]) -> bool:
        """Whether other users lack read permission for any file in `names`. Outputs inherit the source's modes."""
        # The modes of a Hub download do not indicate whether the model is private.
        if self._record.from_hub and not self._record.local_adapter:
            return False
        files = {self.directory / name for name in names}
        directories = {parent for file in files for parent in file.parents if parent.is_relative_to(self.path)}
        return any(not path.stat().st_mode & stat.S_IROTH for path in files | directories)

    def find_file(self, name: str) -> Path | None:
        """Returns the path of output file `name`, or None if it is unknown, a symbolic link or was overwritten."""
        path, sizes = self.directory / name, self._record.files
        with translate_file_errors("read", Path(name)):
            if name not in sizes or Path(os.path.realpath(path)) != path or not is_regular_file(path):
                return None
            manifest = self.manifest_path.relative_to(self.directory).as_posix()
            is_replaced = is_regular_file(self.manifest_path) and self.manifest_path.stat().st_size != sizes.get(
                manifest
            )
            return None if is_replaced or path.stat().st_size != sizes[name] else path

    def count_finished_files(self) -> int:
        """Counts the journal's files. Each completed shard and calibrated layer adds to them."""
        return len(list_file_statuses(StagingDirectory(self.path).records_directory))

    def clean_staging(self, keep_finished_work: bool) -> int:
        """Returns the number of bytes kept in the staging directory.

        Opening the directory restores an output that was being replaced, and fails if another run has locked it.
        """
        record, directory = self._record, StagingDirectory(self.path).directory
        # This job created no staging directory, so an existing staging directory belongs to another job.
        if record.options.get("dry_run") or not (record.attempts or record.output_bytes):
            return 0
        with suppress(QuantmillError, OSError):
            if path_exists(directory):
                with open_staging_directory(self.path, overwrite=False):
                    if keep_finished_work:
                        raise JobInterruptedError
        self._remove_default_directory()
        return measure_directory(directory) if keep_finished_work else 0

    def adopt_staging(self, failed_output: "JobOutput") -> None:
        """Moves the staging directory of a failed job to this job's staging path."""
        if failed_output.path != self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                StagingDirectory(failed_output.path).directory.rename(StagingDirectory(self.path).directory)
            failed_output._remove_default_directory()

    def find_unmodified_files(self) -> dict[Path, str | None]:
        """Returns the identity of each file that is unchanged since the job wrote it. May hash every file.

        Copying the data directory updates every mtime, so a file newer than the job is compared by checksum.
        """
        identities, checksums = {}, self._load_checksums()
        for name in self._record.files:
            # The file may be removed concurrently.
            with suppress(QuantmillError, OSError):
                if path := self.find_file(name):
                    identity, is_newer = _get_file_identity(path), path.stat().st_mtime > (self._record.ended_at or 0)
                    # The manifest and the report page of a single-file output have no checksum.
                    if not is_newer or (
                        checksums and (path not in checksums or compute_sha256(path) == checksums[path])
                    ):
                        identities[path] = identity
        return identities

    def remove_files(self, unmodified_files: dict[Path, str | None]) -> None:
        """Keeps files that were added, modified or replaced after the job, and their directories."""
        for path in [file for file in map(self.find_file, self._record.files) if file]:
            if _get_file_identity(path) != unmodified_files.get(path):
                continue
            with translate_file_errors("remove", path):
                path.unlink()
            for directory in path.parents:
                if directory.is_relative_to(self.path):
                    remove_if_empty(directory)
        self._remove_default_directory()

    def _load_checksums(self) -> dict[Path, str]:
        """Returns {} unless the manifest matches this job's report: another run's checksums match that run's files."""
        with suppress(QuantmillError):
            manifest, report = read_json(self.manifest_path), self._record.report or {}
            if report and all(manifest.get(name) == report[name] for name in report.keys() - UNPUBLISHED_KEYS):
                return {self.path / name: checksum for name, checksum in manifest.get("sha256", {}).items()}
        return {}

    def _remove_default_directory(self) -> None:
        remove_if_empty(self._data_directory / OUTPUTS / self._record.id)


def _get_file_identity(path: Path) -> str | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return f"{status.st_ino} {status.st_mtime_ns}"
