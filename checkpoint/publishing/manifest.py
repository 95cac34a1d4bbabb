"""The manifest of an output: its report, the versions that wrote it, and a checksum for each file."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from quantmill.checkpoint.plan import raise_problems
from quantmill.checkpoint.publishing.report_page import render_report_page
from quantmill.checkpoint.stages import ShardResult
from quantmill.checkpoint.storage.checksums import compute_sha256
from quantmill.checkpoint.storage.json_files import write_json
from quantmill.checkpoint.storage.manifest_checksums import MANIFEST_VERSION, PAGE_CHECKSUM_KEY, read_checksums
from quantmill.checkpoint.storage.model_directory import (
    MANIFEST_FILE,
    REPORT_PAGE_FILE,
    find_weights_entry,
    get_sidecar_path,
)
from quantmill.formats.errors import FileError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory, is_regular_file, path_exists
from quantmill.ops.files.paths import walk_files

# The keys of a job's report that are not written into the output, because they can be private.
UNPUBLISHED_KEYS = frozenset({"output", "seconds", "excluded_files", "redacted_keys"})
# A single-file output can be renamed, so its checksum has a fixed key.
_SINGLE_FILE_KEY = "."


def write_reports(
    report: dict[str, Any], directory: Path, shards: Mapping[str, ShardResult], is_directory_output: bool
) -> None:
    report = {key: value for key, value in report.items() if key not in UNPUBLISHED_KEYS}
    (directory / REPORT_PAGE_FILE).write_text(render_report_page(report), encoding="utf-8", errors="backslashreplace")
    checksums = {name if is_directory_output else _SINGLE_FILE_KEY: shard.sha256 for name, shard in shards.items()}
    if is_directory_output:
        checksums |= {
            name: compute_sha256(directory / name) for name in _list_relative_files(directory) if name not in shards
        }
    header = {
        "version": MANIFEST_VERSION,
        "quantmill": version("quantmill"),
        "libraries": {
            "python": platform.python_version(),
            # Its package metadata omits the CUDA build, as in `+cu132`.
            "torch": str(torch.__version__),
            "numpy": version("numpy"),
            "numba": version("numba"),
        },
        "files": sorted(checksums),
        "sha256": dict(sorted(checksums.items())),
    }
    if not is_directory_output:
        header[PAGE_CHECKSUM_KEY] = compute_sha256(directory / REPORT_PAGE_FILE)
    write_json(directory / MANIFEST_FILE, header | report)


def verify_files(path: Path) -> dict[str, Any]:
    """Returns the verified files and the files that the manifest lacks. Raises if a file is missing or modified."""
    with translate_file_errors("read", path):
        manifest_path = path / MANIFEST_FILE if is_directory(path) else get_sidecar_path(path, MANIFEST_FILE)
        if not path_exists(manifest_path):
            raise FileError(f"there is no {manifest_path} to verify against; only outputs of quantmill have one")
        checksums = read_checksums(manifest_path)
        # Only files inside the directory are opened, whichever paths the manifest lists.
        present_names = set(_list_relative_files(path)) if is_directory(path) else {_SINGLE_FILE_KEY}
    problems = [f"{path / name} is missing" for name in checksums if name not in present_names]
    problems += [
        f"{path / name} has changed since it was written"
        for name, checksum in checksums.items()
        if name in present_names and compute_sha256(path / name) != checksum
    ]
    added_names = sorted(present_names - checksums.keys() - {MANIFEST_FILE})
    if (entry := find_weights_entry(present_names)) in added_names:
        problems.append(f"{path / str(entry)} was added, and loaders would read it in place of the checked weights")
    raise_problems(problems)
    return {"checked": sorted(checksums), "added": added_names}


def _list_relative_files(directory: Path) -> list[str]:
    return sorted(file.relative_to(directory).as_posix() for file in walk_files(directory) if is_regular_file(file))
