"""Checks that replacing a previous output deletes only unmodified files that quantmill wrote."""

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.checksums import compute_sha256
from quantmill.checkpoint.storage.json_files import read_json
from quantmill.checkpoint.storage.manifest_checksums import PAGE_CHECKSUM_KEY, read_checksums
from quantmill.checkpoint.storage.model_directory import MANIFEST_FILE
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.path_checks import is_directory, is_regular_file
from quantmill.ops.files.paths import walk_files

# Linux's limit on the links that one path lookup follows.
_MAX_LINK_COUNT = 40
_CHECKSUM_THREAD_COUNT = 4


def check_unmodified(output: Path, manifest_path: Path, *, read_weights: bool) -> None:
    """Raises unless every file of `output` is in the manifest, and every file that is read has its checksum there."""
    checksums = {output / name: checksum for name, checksum in read_checksums(manifest_path).items()}
    files = (
        [file for file in walk_files(output) if file != output / MANIFEST_FILE] if is_directory(output) else [output]
    )
    for file in files:
        if file not in checksums or not is_regular_file(file):
            raise CheckpointError(f"{file} was not written by quantmill; move it, or --overwrite would delete it")
    files = [file for file in files if read_weights or not (file == output or file.suffix == ".safetensors")]
    with ThreadPoolExecutor(_CHECKSUM_THREAD_COUNT) as pool:
        for file, checksum in zip(files, pool.map(_get_checksum, files), strict=True):
            if checksum != checksums[file]:
                raise _build_edit_error(file)


def check_reports_unmodified(manifest_paths: Sequence[Path], page_paths: Sequence[Path]) -> None:
    """Raises unless the reports beside a single file were written by quantmill, and each page matches one manifest."""
    for manifest_path in manifest_paths:
        read_checksums(manifest_path)
    checksums = [read_json(manifest_path).get(PAGE_CHECKSUM_KEY) for manifest_path in manifest_paths]
    # Older manifests have no checksum for the page.
    if checksums and None not in checksums:
        for page_path in page_paths:
            if _get_checksum(page_path) not in checksums:
                raise _build_edit_error(page_path)


def check_no_source_links(source: Source, output: Path) -> None:
    for file in _list_source_entries(source, output):
        if any(target.is_relative_to(output) for target in _follow_links(file)):
            raise CheckpointError(
                f"the source's {file} links into the output {output}, and --overwrite would delete its target; "
                "choose another output"
            )


def _build_edit_error(file: Path) -> CheckpointError:
    return CheckpointError(f"{file} was edited since quantmill wrote it; move it, or --overwrite would delete it")


def _get_checksum(path: Path) -> str:
    status = path.stat()
    return _compute_checksum(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


# A job checks before its work and again before it publishes. The cache lets it read an unchanged file once.
@lru_cache(maxsize=1 << 14)
def _compute_checksum(path: Path, _file_version: tuple[int, ...]) -> str:
    return compute_sha256(path)


def _list_source_entries(source: Source, output: Path) -> Iterator[Path]:
    # These can be inside a linked directory, which the walk does not enter.
    yield from (*source.file_stats, *(source.get_file_path(name) for name in source.auxiliary_files))
    walks = (os.walk(os.path.realpath(root)) for root in source.root_paths)
    for parent, directory_names, file_names in itertools.chain.from_iterable(walks):
        directory_names[:] = [name for name in directory_names if Path(parent, name) != output]
        paths = (Path(parent, name) for name in (*directory_names, *file_names))
        yield from filter(os.path.islink, paths)


def _follow_links(path: Path) -> Iterator[Path]:
    """Yields each step of a chain of links, since removing any of them breaks it."""
    for _ in range(_MAX_LINK_COUNT):
        path = Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))
        yield path
        if not os.path.islink(path):  # noqa: PTH114
            return
        path = path.parent / path.readlink()
