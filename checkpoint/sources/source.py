"""Opens a model directory, a Hub id or a single safetensors file. Only headers are read."""

import dataclasses
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.sources import hub
from quantmill.checkpoint.sources.auxiliary_renaming import map_output_names
from quantmill.checkpoint.sources.auxiliary_selection import select_auxiliary_files
from quantmill.checkpoint.sources.directory_layouts import check_model_layout
from quantmill.checkpoint.sources.source_tree import LocalTree, RepositoryTree, find_model_subdirectory
from quantmill.checkpoint.storage.json_files import read_json, write_json
from quantmill.checkpoint.storage.model_directory import (
    CONFIG_FILE,
    PICKLED_WEIGHTS_FILE,
    WEIGHTS_FILE,
    check_not_pickled,
    check_single_weight_set,
    list_files,
    read_index,
)
from quantmill.checkpoint.storage.pickle_reader import read_pickled_tensors
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor, StoredTensor, StoredTensors
from quantmill.checkpoint.storage.tensor_encodings import NATIVE
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.formats.errors import FileError
from quantmill.ops.files.file_io import read_file_header, translate_file_errors
from quantmill.ops.files.native_format import METADATA_KEY, get_buffer_key, read_quantized_specs
from quantmill.ops.files.path_checks import is_directory, path_exists

Location = str | os.PathLike[str]
_SOURCE_HINT = "specify a model directory, a Hugging Face model id or a safetensors file"


class FileStat(NamedTuple):
    """File metadata that detects a modification without reading the file."""

    size: int
    mtime_ns: int


@dataclass(frozen=True)
class Source:
    # A Hub id or a file name. Never a path, because it is written into the output, which may be published.
    label: str
    path: Path
    # None for a single file.
    config: Config | None
    tensors: StoredTensors
    metadata: dict[str, str]
    # By their names in the output.
    auxiliary_files: list[str]
    # The state of the weight files when they were opened.
    file_stats: dict[Path, FileStat]
    # The commit that a Hub id resolved to.
    revision: str | None = None
    # Files that are neither read nor copied to the output.
    excluded_files: tuple[str, ...] = ()
    # What was changed in the tensors or the config, for the plan.
    notes: tuple[str, ...] = ()
    # The adapter to merge. Its files are also in `file_stats` and `auxiliary_files`.
    adapter: "Source | None" = None
    # The directory of config.json and the weights, relative to `path`.
    model_subdirectory: str = ""
    # The name under `path` of config.json and of each auxiliary file, by its name in the output.
    stored_names: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def is_model(self) -> bool:
        return self.config is not None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def root_paths(self) -> list[Path]:
        return [self.path, *([self.adapter.path] if self.adapter else [])]

    def get_file_path(self, name: str) -> Path:
        """Returns the path of an auxiliary file, which is the adapter's if that has one."""
        if self.adapter and name in self.adapter.auxiliary_files:
            return self.adapter.path / name
        return self.path / self.stored_names.get(name, name)

    @contextmanager
    def open_loader_directory(self) -> Iterator[Path]:
        """Yields a directory from which transformers reads this source's config and tokenizer."""
        if self.adapter is None:
            yield self.path / self.model_subdirectory
            return
        with TemporaryDirectory() as directory:
            for name in self.auxiliary_files:
                Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
                Path(directory, name).symlink_to(self.get_file_path(name))
            write_json(Path(directory, CONFIG_FILE), self.config or {})
            yield Path(directory)

    def check_unchanged(self) -> None:
        for path, file_stat in read_file_stats(self.file_stats).items():
            if file_stat != self.file_stats[path]:
                raise FileError(f"{path} changed while it was being read; retry after it is completely written")


class LocatedSource(NamedTuple):
    """A source that is on disk, and of which no file has been opened."""

    label: str
    path: Path
    # Empty for a single file.
    file_names: list[str]
    snapshot: hub.Snapshot | None = None


def open_source(
    location: Location,
    *,
    allow_pickle: bool = True,
    allow_hub: bool = True,
    include: Sequence[str] = (),
    with_manifest_files: bool = False,
) -> Source:
    """For a Hub id, `with_manifest_files` also downloads every file that its manifest lists."""
    options = hub.DownloadOptions(allow_pickle, include, with_manifest_files)
    return open_located_source(locate_source(location, allow_hub, options), allow_pickle, include)


def locate_source(location: Location, allow_hub: bool, options: hub.DownloadOptions) -> LocatedSource:
    """Downloads `location` if it is a Hub id."""
    if not os.fspath(location):
        raise FileError(f"source is an empty string; {_SOURCE_HINT}")
    # The path must be absolute, because a task may run in another process.
    path = Path(location).expanduser().absolute()
    with translate_file_errors("read", path):
        if is_directory(path):
            return LocatedSource(path.resolve().name, path, list_files(path))
        if path_exists(path):
            return LocatedSource(path.name, path, [])
    if not isinstance(location, str) or not hub.is_hub_id(location):
        raise FileError(f"{os.fspath(location)} does not exist; {_SOURCE_HINT}")
    if not allow_hub:
        raise FileError(
            f"{location} is not a local path, and Hugging Face Hub downloads are disabled (allow_hub=False)"
        )
    snapshot = hub.download_snapshot(location, options)
    return LocatedSource(location, snapshot.directory, snapshot.file_names, snapshot)


def open_located_source(located: LocatedSource, allow_pickle: bool, include: Sequence[str]) -> Source:
    path = located.path
    with translate_file_errors("read", path):
        if is_directory(path):
            return _open_directory(path, located.label, allow_pickle, include, located.snapshot)
        file_stats = read_file_stats([path])
        return Source(located.label, path, None, _read_safetensors(path), _read_metadata(path), [], file_stats)


def _open_directory(
    root: Path, label: str, allow_pickle: bool, include: Sequence[str], snapshot: hub.Snapshot | None = None
) -> Source:
    model_subdirectory = find_model_subdirectory(LocalTree(root, ()))
    directory = root / model_subdirectory
    file_names = list_files(directory)
    nested_configs = [] if CONFIG_FILE in file_names else _list_nested_configs(directory)
    entry = check_model_layout([*file_names, *nested_configs], str(directory))
    if not allow_pickle:
        check_not_pickled(entry, label)
    check_single_weight_set(entry, file_names, str(directory), directory)
    index = read_index(directory / entry) if entry.endswith(".json") else {}
    shards = sorted(set(index.values())) if entry.endswith(".json") else [entry]
    read_shard = read_pickled_tensors if entry.startswith(PICKLED_WEIGHTS_FILE) else _read_safetensors
    tensors = _read_shards(directory, shards, index, read_shard)
    file_stats = read_file_stats(directory / shard for shard in shards)
    shard_names = [posixpath.join(model_subdirectory, shard) for shard in shards]
    tree = RepositoryTree(*snapshot) if snapshot else LocalTree(root, shard_names)
    copied_names, excluded_files = select_auxiliary_files(tree, shard_names, include)
    stored_names = map_output_names(copied_names, model_subdirectory)
    config = read_json(directory / CONFIG_FILE)
    # The output has different weight files, so this key must not be copied to its config.
    if (declared_entry := config.pop("transformers_weights", entry)) not in (entry, None):
        raise FileError(
            f"{directory / CONFIG_FILE} has transformers_weights={declared_entry!r}; rename that file to {WEIGHTS_FILE}"
        )
    return Source(
        label=label,
        path=root,
        config=config,
        tensors=tensors,
        metadata={},
        auxiliary_files=list(stored_names),
        file_stats=file_stats,
        revision=root.name if snapshot else None,
        excluded_files=excluded_files,
        model_subdirectory=model_subdirectory,
        stored_names=stored_names | {CONFIG_FILE: posixpath.join(model_subdirectory, CONFIG_FILE)},
    )


def _list_nested_configs(directory: Path) -> list[str]:
    """Finds a trainer's checkpoints, and the snapshots of a repository in the Hugging Face cache."""
    paths = (*directory.glob("*/*config.json"), *directory.glob("snapshots/*/*config.json"))
    return [path.relative_to(directory).as_posix() for path in paths]


def read_weights_file(path: Path) -> StoredTensors:
    return dict(read_pickled_tensors(path)) if path.suffix == ".bin" else _read_safetensors(path)


def _read_shards(
    directory: Path,
    shards: list[str],
    index: dict[str, str],
    read_shard: Callable[[Path], Mapping[str, TensorReader]],
) -> StoredTensors:
    """Reads every tensor of the shards that the index lists, and no other file, as loaders do."""
    tensors: StoredTensors = {}
    stored_names: set[str] = set()
    errors = {}
    for shard in shards:
        try:
            shard_tensors = read_shard(directory / shard)
        except FileError as error:
            errors[shard] = str(error)
            continue
        for name, tensor in shard_tensors.items():
            if name not in tensors or index.get(name) == shard:
                tensors[name] = tensor
            fields = tensor.buffers if isinstance(tensor, StoredQuantizedTensor) else ["data"]
            stored_names.update(get_buffer_key(name, field) for field in fields)
    for name in sorted(index.keys() - stored_names):
        errors.setdefault(
            index[name], f"{directory / index[name]} lacks {name!r}, which the index lists; download the model again"
        )
    if errors:
        raise FileError("\n".join(errors.values()))
    return tensors


def _read_safetensors(path: Path) -> StoredTensors:
    header = read_file_header(path)
    unquantized = {
        name: StoredTensor(spec.dtype, spec.shape, path, header.offsets[name]) for name, spec in header.specs.items()
    }
    quantized = {}
    for name, spec in read_quantized_specs(header, str(path)).items():
        buffers = {field: unquantized.pop(key) for field, (key, _) in NATIVE.get_buffer_specs(name, spec).items()}
        quantized[name] = StoredQuantizedTensor(spec, buffers, NATIVE)
    return {**unquantized, **quantized}


def _read_metadata(path: Path) -> dict[str, str]:
    return {key: value for key, value in read_file_header(path).metadata.items() if key != METADATA_KEY}


def read_file_stats(paths: Iterable[Path]) -> dict[Path, FileStat]:
    file_stats = {}
    for path in paths:
        with translate_file_errors("read", path):
            status = path.stat()
        file_stats[path] = FileStat(status.st_size, status.st_mtime_ns)
    return file_stats
