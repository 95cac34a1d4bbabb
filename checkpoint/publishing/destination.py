"""Resolves the output path, and checks that writing to it destroys no data."""

import os
from pathlib import Path

from quantmill.checkpoint.publishing.overwriting import (
    check_no_source_links,
    check_reports_unmodified,
    check_unmodified,
)
from quantmill.checkpoint.sources.source import Location, Source
from quantmill.checkpoint.storage.model_directory import MANIFEST_FILE, REPORT_PAGE_FILE, get_sidecar_path
from quantmill.checkpoint.storage.staging import StagingDirectory
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory, is_regular_file, path_exists
from quantmill.ops.files.paths import check_output_path


def resolve_output_path(output: Location, overwrite: bool, source: Source | None, single_file_name: str | None) -> Path:
    """Raises if writing to `output` could destroy data. `source` is None if it is on another machine.

    `single_file_name` is set for a single-file output, and is appended to an `output` that names a directory.
    """
    check_output_path(output)
    path = Path(output).expanduser()
    with translate_file_errors("write", path):
        if single_file_name and (is_directory(path) or os.fspath(output).endswith("/")):
            path /= single_file_name
        path = Path(os.path.realpath(path))
        for source_path in source.root_paths if source else ():
            _check_source_overlap(source_path.resolve(), path)
        if source and not single_file_name and is_regular_file(path):
            raise CheckpointError(f"the output {path} is a file, and a model needs a directory; choose another output")
        check_replaceable(path, overwrite, source, single_file_name)
    return path


def _check_source_overlap(source_path: Path, path: Path) -> None:
    if path_exists(path) and any(path.samefile(ancestor) for ancestor in (source_path, *source_path.parents)):
        relation = "is" if path.samefile(source_path) else "contains"
        raise CheckpointError(f"the output {path} {relation} the source; choose another output")


def check_unoccupied(path: Path, overwrite: bool) -> None:
    """The fast subset of `check_replaceable`, which reads no weights."""
    if not path_exists(path):
        return
    if path.is_mount() or path.samefile("."):
        raise CheckpointError(
            f"the output {path} is a mount point or the working directory and cannot be replaced; use a subdirectory"
        )
    if is_directory(path) and not any(path.iterdir()):
        return
    manifest_path = _find_manifest(path)
    if manifest_path is None:
        raise CheckpointError(
            f"{path} exists and is not an output of quantmill with its {MANIFEST_FILE}, so it is never replaced; "
            "choose another output"
        )
    if not overwrite:
        raise CheckpointError(f"{path} contains a previous output; pass --overwrite to replace it")
    check_unmodified(path, manifest_path, read_weights=False)


def check_replaceable(path: Path, overwrite: bool, source: Source | None, single_file_name: str | None) -> None:
    """Raises unless `path` is absent, empty, or an unmodified output that `overwrite` allows replacing."""
    check_unoccupied(path, overwrite)
    if manifest_path := _find_manifest(path):
        if source:
            check_no_source_links(source, path)
        check_unmodified(path, manifest_path, read_weights=True)
    # The reports beside a single file are replaced even if the file itself was deleted.
    if not is_directory(path) and (single_file_name or source is None):
        check_reports_unmodified(_list_reports(path, MANIFEST_FILE), _list_reports(path, REPORT_PAGE_FILE))


def _find_manifest(path: Path) -> Path | None:
    if not is_regular_file(path):
        return path / MANIFEST_FILE if is_regular_file(path / MANIFEST_FILE) else None
    return next(iter(_list_reports(path, MANIFEST_FILE)), None)


def _list_reports(path: Path, report_name: str) -> list[Path]:
    # A run that was killed before its final rename has already moved the previous output's reports to the backup paths.
    staging = StagingDirectory(path)
    backup_paths = [staging.get_report_backup_path(report_name)] if staging.has_unpublished_files else []
    return list(filter(is_regular_file, [*backup_paths, get_sidecar_path(path, report_name)]))
