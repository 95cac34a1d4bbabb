"""The paths that jobs may read and write. Every path is checked after its symbolic links are resolved."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantmill.checkpoint.datasets.identifiers import DATASET_URL_PREFIX, is_dataset_url, parse_dataset_id
from quantmill.checkpoint.sources.adapters.adapter_files import LocalAdapterTree, select_adapter_files
from quantmill.checkpoint.sources.adapters.opening import parse_base_reference
from quantmill.checkpoint.sources.auxiliary_selection import list_tokenizer_inputs, select_auxiliary_files
from quantmill.checkpoint.sources.directory_layouts import check_adapter_layout
from quantmill.checkpoint.sources.hub import is_hub_id
from quantmill.checkpoint.sources.source_tree import LocalTree, find_model_subdirectory
from quantmill.checkpoint.storage.json_files import read_json
from quantmill.checkpoint.storage.model_directory import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    check_not_pickled,
    find_weights_entry,
    get_index_name,
    is_adapter_directory,
    list_files,
    list_shards,
)
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory, is_regular_file, path_exists

UPLOADS, OUTPUTS = "uploads", "outputs"
# Below the 255-byte file name limit, to allow for the prefix and suffix of temporary names.
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class PathPolicy:
    data_directory: Path
    model_roots: tuple[Path, ...]

    @property
    def private_directory(self) -> Path:
        """Contains the service's internal files, which jobs cannot access."""
        return self.data_directory / ".quantmill"

    @property
    def uploads_directory(self) -> Path:
        return self.data_directory / UPLOADS

    def to_stored_path(self, path: Path) -> str:
        return str(path.relative_to(self.data_directory) if path.is_relative_to(self.data_directory) else path)

    def find_path(self, path_name: str) -> Path | None:
        """Searches the data directory, the uploads, then each model root for a relative path."""
        validate_path_name(path_name)
        paths = [root / path_name for root in (self.data_directory, self.uploads_directory, *self.model_roots)]
        # Rejected whether or not the path exists, so that the response reveals nothing about other directories.
        self._check_readable(paths[0], path_name)
        with translate_file_errors("read", Path(path_name)):
            match = next((path for path in paths if self._is_readable(path) and path_exists(path)), None)
        # A file's last component is not resolved, because link targets in the Hub cache are named by checksum.
        return match and (
            _resolve_symlinks(match) if is_directory(match) else _resolve_symlinks(match.parent) / match.name
        )

    def resolve_input_file(self, path_name: str) -> Path:
        path = self.find_path(path_name)
        if path is None or not is_regular_file(path):
            raise CheckpointError(f"{path_name!r} is not a file in the service's directories; upload it first")
        return path

    def resolve_dataset_id(self, location: str, allow_hub: bool) -> str:
        """Returns the URL of a Hub data set id, which a file that appears later cannot shadow. A path is unchanged."""
        dataset_id = parse_dataset_id(location)
        is_reserved = location.startswith((f"{UPLOADS}/", f"{OUTPUTS}/")) or ".." in location
        if not is_dataset_url(location) and (not dataset_id or is_reserved or self.find_path(location)):
            return location
        if not dataset_id:
            raise CheckpointError(f"{location!r} is not a data set id of the form owner/name")
        if not allow_hub:
            raise CheckpointError(
                f"the data set {location!r} is not in the service's directories, and QUANTMILL_ALLOW_HUB is off"
            )
        return DATASET_URL_PREFIX + dataset_id

    def resolve_source(self, path_name: str, allow_hub: bool, include: Sequence[str] = ()) -> Path | None:
        """Returns None if `path_name` is a Hub id."""
        if (path := self._find_path_or_hub_id("source", path_name, allow_hub)) is None:
            return None
        with translate_file_errors("read", Path(path_name)):
            path = self._resolve_single_file_upload(path)
            if is_adapter_path(path):
                self._check_adapter_files(path)
            elif is_directory(path):
                self._check_model_files(path, include)
            else:
                self._check_input_file(path)
        return path

    def resolve_adapter(self, path_name: str, allow_hub: bool) -> Path | None:
        """Returns None if `path_name` is a Hub id."""
        if path := self._find_path_or_hub_id("adapter", path_name, allow_hub):
            with translate_file_errors("read", Path(path_name)):
                self._check_adapter_files(path)
        return path

    def find_base_name(self, adapter: Path, allow_hub: bool) -> str:
        """Returns the base that a checked adapter names, as a request would name it. It is not yet checked itself."""
        label = self.to_stored_path(adapter)
        base = parse_base_reference(read_json(adapter / ADAPTER_CONFIG_FILE), label)
        try:
            return base.name if self._find_path_or_hub_id("base model", base.name, allow_hub) else base.hub_id
        except CheckpointError as error:
            raise CheckpointError(
                f"cannot use the base of the adapter {label!r}: {error}. "
                "To use another copy of that model, give it as `source`, and the adapter as `adapter`"
            ) from None

    def resolve_output(self, path_name: str) -> Path:
        validate_path_name(path_name)
        path = _resolve_symlinks(self.data_directory / path_name)
        if not path.is_relative_to(self.data_directory):
            raise CheckpointError(
                f"the output {path_name!r} is outside the data directory; specify a path relative to it"
            )
        is_reserved = path in (self.data_directory, self.data_directory / OUTPUTS) or path.is_relative_to(
            self.uploads_directory
        )
        if is_reserved or any(part.startswith(".") for part in path.relative_to(self.data_directory).parts):
            raise CheckpointError(f"the output {path_name!r} is hidden or reserved by the service; choose another")
        # The data directory stays writable when it is inside a model root.
        if any(
            has_path_overlap(path, root) and not self.data_directory.is_relative_to(root) for root in self.model_roots
        ):
            raise CheckpointError(f"the output {path_name!r} overlaps a model root, which is read-only")
        return path

    def _find_path_or_hub_id(self, role: str, path_name: str, allow_hub: bool) -> Path | None:
        if path := self.find_path(path_name):
            return path
        if not is_hub_id(path_name) or ".." in path_name or path_name.startswith((f"{UPLOADS}/", f"{OUTPUTS}/")):
            raise CheckpointError(
                f"the {role} {path_name!r} does not exist in the service's directories; upload it first"
            )
        if not allow_hub:
            raise CheckpointError(
                f"the {role} {path_name!r} is not in the service's directories, and QUANTMILL_ALLOW_HUB is off"
            )
        return None

    def _check_adapter_files(self, directory: Path) -> None:
        def check_file(name: str) -> None:
            self._check_input_file(directory / name)

        label = self.to_stored_path(directory)
        weights_name = check_adapter_layout(list_files(directory) if is_directory(directory) else [], label)
        check_not_pickled(weights_name, label)
        tree = LocalAdapterTree(directory, [weights_name])
        nested_config = posixpath.join(find_model_subdirectory(tree), CONFIG_FILE)
        for name in (ADAPTER_CONFIG_FILE, CONFIG_FILE, nested_config, weights_name):
            check_file(name)
        select_adapter_files(tree, check_file)

    def _check_model_files(self, directory: Path, include: Sequence[str]) -> None:
        """Checks every file that a job reads or copies, each before it is opened."""

        def check_file(name: str) -> None:
            self._check_input_file(directory / name)

        subdirectory = find_model_subdirectory(LocalTree(directory, ()))
        check_file(posixpath.join(subdirectory, CONFIG_FILE))
        names = list_files(directory / subdirectory)
        if entry := find_weights_entry(names):
            for name in {entry, get_index_name(entry), ADAPTER_CONFIG_FILE}.intersection(names):
                check_file(posixpath.join(subdirectory, name))
            check_not_pickled(entry, directory.name)
            shard_names = [posixpath.join(subdirectory, name) for name in list_shards(directory / subdirectory, entry)]
            tree = LocalTree(directory, shard_names)
            # Calibration loads the tokenizer through links that are not copied, too.
            for name in (*shard_names, *list_tokenizer_inputs(tree)):
                check_file(name)
            if CONFIG_FILE in names:
                select_auxiliary_files(tree, shard_names, include, check_file)

    def _check_input_file(self, path: Path) -> None:
        self._check_readable(path, self.to_stored_path(path))
        if path_exists(path) and not is_regular_file(path):
            raise CheckpointError(f"{self.to_stored_path(path)} is not a regular file")

    def _resolve_single_file_upload(self, path: Path) -> Path:
        """Returns the safetensors file of an upload that has exactly one and no config, otherwise `path`."""
        if path.parent != self.uploads_directory or not is_directory(path) or path_exists(path / CONFIG_FILE):
            return path
        weight_files = [] if is_adapter_path(path) else list(path.glob("*.safetensors"))
        return weight_files[0] if len(weight_files) == 1 else path

    def _is_readable(self, path: Path) -> bool:
        real_path = _resolve_symlinks(path)
        return any(
            map(real_path.is_relative_to, (self.data_directory, *self.model_roots))
        ) and not real_path.is_relative_to(self.private_directory)

    def _check_readable(self, path: Path, label: str) -> None:
        if not self._is_readable(path):
            raise CheckpointError(f"{label!r} resolves outside the data directory and QUANTMILL_MODEL_ROOTS")


def is_adapter_path(path: Path) -> bool:
    with translate_file_errors("read", path):
        return is_directory(path) and is_adapter_directory(list_files(path))


def has_path_overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def validate_path_name(path_name: str) -> None:
    if not path_name.isprintable() or any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in path_name.split("/")):
        raise CheckpointError(
            f"the path {path_name!r} has a control character or a component over {_MAX_NAME_BYTES} bytes"
        )


def _resolve_symlinks(path: Path) -> Path:
    # Unlike `Path.resolve`, this does not raise on a symbolic link loop.
    return Path(os.path.realpath(path))
