"""Defines `SourceTree`, and implements it for a local directory and for a Hub repository's file listing."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Protocol

from quantmill.checkpoint.sources.auxiliary_names import is_standard_file
from quantmill.checkpoint.storage.model_directory import CONFIG_FILE, SENTENCE_MODULES_FILE, find_weights_entry
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory, is_regular_file, path_exists
from quantmill.ops.files.paths import walk_files

# A blob of one repository in the Hugging Face cache, or of the store that all repositories share.
_HUB_CACHE_BLOB = re.compile(r".*/(?:models--[^/]+/blobs/[^/]+|blobs/[0-9a-f]{2}/[0-9a-f]{64})")


class SourceTree(Protocol):
    """Each `name` is a normalized path relative to the model directory, which is itself the empty string."""

    def has_entry(self, name: str) -> bool: ...

    def is_directory(self, name: str) -> bool: ...

    def is_model_file(self, name: str) -> bool:
        """Returns whether `name` is a regular file, or a link to the model's own copy of that file."""

    def list_directory(self, name: str) -> list[str]:
        """Returns the sorted names of the entries, or an empty list if `name` is not a directory."""

    def list_files(self, name: str) -> list[str]:
        """Returns `name` if it is a file, and the files under it if it is a directory."""

    def read_bytes(self, name: str) -> bytes: ...


class LocalTree:
    def __init__(self, directory: Path, shard_names: Collection[str]) -> None:
        self._directory = directory
        # The directories of the link targets, if `directory` consists of symlinks.
        real_parents = {Path(os.path.realpath(directory / name)).parent for name in (CONFIG_FILE, *shard_names)}
        self._real_directories = {Path(os.path.realpath(directory)), *real_parents}

    # These two methods do not raise, so an entry for which `stat` fails is excluded instead of failing the job.
    def has_entry(self, name: str) -> bool:
        return os.path.lexists(self._directory / name)

    def is_directory(self, name: str) -> bool:
        return os.path.isdir(self._directory / name)  # noqa: PTH112

    def is_model_file(self, name: str) -> bool:
        target = Path(os.path.realpath(self._directory / name))
        real_names = [target.relative_to(real).as_posix() for real in self._real_directories if real in target.parents]
        is_in_model_directory = name in real_names or any(map(is_standard_file, real_names))
        is_blob = _HUB_CACHE_BLOB.fullmatch(target.as_posix()) or (
            target.parent.name == "blobs" and target.parent in self._real_directories
        )
        with translate_file_errors("read", self._directory / name):
            return bool(is_in_model_directory or is_blob) and is_regular_file(target)

    def list_directory(self, name: str) -> list[str]:
        path = self._directory / name
        with translate_file_errors("read", path):
            return sorted(entry.name for entry in path.iterdir()) if is_directory(path) else []

    def list_files(self, name: str) -> list[str]:
        path = self._directory / name
        with translate_file_errors("read", path):
            paths = walk_files(path) if is_directory(path) else [path]
            return [file.relative_to(self._directory).as_posix() for file in paths if is_regular_file(file)]

    def read_bytes(self, name: str) -> bytes:
        with translate_file_errors("read", self._directory / name):
            return (self._directory / name).read_bytes()


class RepositoryTree:
    """A commit on the Hub. A file that is not in `snapshot` yet reads as empty, and so refers to no other file."""

    def __init__(self, snapshot: Path | None, file_names: Iterable[str]) -> None:
        self._snapshot, self._file_names = snapshot, set(file_names)
        self._children: dict[str, set[str]] = defaultdict(set)
        for file_name in self._file_names:
            parts = file_name.split("/")
            for index, part in enumerate(parts):
                self._children["/".join(parts[:index])].add(part)

    def has_entry(self, name: str) -> bool:
        return self.is_model_file(name) or self.is_directory(name)

    def is_directory(self, name: str) -> bool:
        return name in self._children

    def is_model_file(self, name: str) -> bool:
        return name in self._file_names

    def list_directory(self, name: str) -> list[str]:
        return sorted(self._children.get(name, ()))

    def list_files(self, name: str) -> list[str]:
        if self.is_model_file(name):
            return [name]
        return [file for child in self.list_directory(name) for file in self.list_files(posixpath.join(name, child))]

    def read_bytes(self, name: str) -> bytes:
        if self._snapshot is None:
            return b""
        path = self._snapshot / name
        with translate_file_errors("read", path):
            return path.read_bytes() if path_exists(path) else b""


def find_model_subdirectory(tree: SourceTree) -> str:
    """Returns the directory of the model's config and weights. Only names are read.

    It is the empty string, except where sentence-transformers has saved its first module in a directory `0_NAME`.
    """
    names = tree.list_directory("")
    if SENTENCE_MODULES_FILE not in names or find_weights_entry(names):
        return ""
    for name in names:
        children = tree.list_directory(name) if name.startswith("0_") else []
        if CONFIG_FILE in children and find_weights_entry(children):
            return name
    return ""
