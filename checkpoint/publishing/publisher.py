"""Moves a complete output from its staging directory to its final path."""

from contextlib import suppress

from quantmill.checkpoint.publishing.destination import check_replaceable
from quantmill.checkpoint.publishing.output_permissions import restrict_output_modes
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.interruptions import JobInterruptedError
from quantmill.checkpoint.storage.model_directory import get_sidecar_path
from quantmill.checkpoint.storage.staging import REPORT_NAMES, StagingDirectory, sync_to_disk
from quantmill.formats.errors import QuantmillError
from quantmill.ops.files.path_checks import path_exists


def publish_output(staging: StagingDirectory, single_file_name: str | None, source: Source | None) -> None:
    """Renames `staging.new_output`, or only the file `single_file_name` in it and that file's reports.

    `source` is None if it is on another machine.
    """
    new_output, output_path = staging.new_output, staging.output_path
    staged_paths = [*new_output.rglob("*"), new_output]
    for staged_path in staged_paths:
        sync_to_disk(staged_path)
    try:
        check_replaceable(output_path, staging.overwrite, source, single_file_name)
    except QuantmillError as error:
        raise JobInterruptedError(str(error)) from None
    if single_file_name:
        final_paths = {new_output / name: get_sidecar_path(output_path, name) for name in REPORT_NAMES}
        final_paths[new_output / single_file_name] = output_path
    else:
        final_paths = {path: output_path / path.relative_to(new_output) for path in staged_paths}
    restrict_output_modes(final_paths, output_path, source)
    if single_file_name:
        for name in REPORT_NAMES:
            with suppress(FileNotFoundError):
                get_sidecar_path(output_path, name).rename(staging.get_report_backup_path(name))
            (new_output / name).rename(get_sidecar_path(output_path, name))
    elif path_exists(output_path):
        output_path.rename(staging.old_output)
    (new_output / (single_file_name or "")).rename(output_path)
    sync_to_disk(output_path.parent)
