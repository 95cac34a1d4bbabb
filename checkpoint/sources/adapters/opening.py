"""Opens a base model together with its adapter. Only headers and configs are read."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.sources import hub
from quantmill.checkpoint.sources.adapters import adapter_files
from quantmill.checkpoint.sources.adapters.adapter_tensors import has_peft_names, split_state_dict
from quantmill.checkpoint.sources.adapters.lora_config import MERGE_ADVICE, LoraConfig
from quantmill.checkpoint.sources.auxiliary_names import ADAPTER_FILE_SUFFIX
from quantmill.checkpoint.sources.directory_layouts import check_adapter_layout
from quantmill.checkpoint.sources.source import (
    LocatedSource,
    Location,
    Source,
    locate_source,
    open_located_source,
    read_file_stats,
    read_weights_file,
)
from quantmill.checkpoint.sources.source_tree import RepositoryTree
from quantmill.checkpoint.sources.wrapper_names import PEFT_PREFIX, remove_wrapper_names
from quantmill.checkpoint.storage.json_files import read_json
from quantmill.checkpoint.storage.model_directory import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    check_not_pickled,
    find_adapter_weights,
    find_weights_entry,
    is_adapter_directory,
)
from quantmill.formats.errors import CheckpointError, FileError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import path_exists

# The value of the option `adapter` that ignores an adapter in the model's own directory.
NO_ADAPTER = "none"
BASE_ADVICE = "specify the base model as the source, and the adapter with --adapter"


class BaseReference(NamedTuple):
    """The base model that an adapter's config names."""

    name: str
    revision: str | None

    @property
    def hub_id(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


def parse_base_reference(config: Config, label: str) -> BaseReference:
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (name and isinstance(name, str) and name.isprintable() and isinstance(revision, str | None)):
        raise CheckpointError(
            f"the adapter {label} has base_model_name_or_path={name!r} and revision={revision!r}; {BASE_ADVICE}"
        )
    return BaseReference(name, revision)


def open_adapted_source(
    location: Location, adapter_location: Location | None, allow_hub: bool, options: hub.DownloadOptions
) -> Source:
    """`location` is a model or an adapter. `prepare_for_quantization` merges the `adapter` of the result."""
    # The adapter is opened first, so that an unsupported one is rejected before the base is downloaded.
    adapter = None
    if adapter_location is not None and adapter_location != NO_ADAPTER:
        adapter = open_adapter(adapter_location, allow_hub, options.allow_pickle)
    located = locate_source(location, allow_hub, options)
    if is_adapter_directory(located.file_names):
        if adapter_location is not None:
            raise CheckpointError(f"the source {located.label} is an adapter; with --adapter it must be a base model")
        adapter = _open_located_adapter(located, options.allow_pickle)
        located = _locate_base(adapter, allow_hub, options)
    return open_base_model(located, adapter, options, ignores_own_adapter=adapter_location == NO_ADAPTER)


def open_base_model(
    located: LocatedSource, adapter: Source | None, options: hub.DownloadOptions, ignores_own_adapter: bool = False
) -> Source:
    source = open_located_source(located, options.allow_pickle, options.include)
    if (config := source.config) is None:
        if adapter:
            raise CheckpointError(f"an adapter needs a model directory, and {source.label} is a single file")
        return source
    tensors, wrappers = remove_wrapper_names(source.tensors, source.label, config)
    if wrappers:
        note = f"training wrappers are removed from the tensor names: {', '.join(wrappers)}"
        source = replace(source, tensors=tensors, notes=(*source.notes, note))
    has_adapter_config = ADAPTER_CONFIG_FILE in located.file_names
    # Remote code can have LoRA layers of its own, which it switches at run time.
    has_builtin_lora = "auto_map" in config and PEFT_PREFIX not in wrappers and not has_adapter_config
    if has_peft_names(tensors) and not has_builtin_lora:
        if adapter or ignores_own_adapter:
            raise CheckpointError(f"{source.label} has LoRA matrices among its weights; give it alone to merge them")
        return _split_peft_model(source, has_adapter_config)
    if adapter:
        return _attach_adapter(source, adapter)
    if has_adapter_config and not ignores_own_adapter and (weights_name := find_adapter_weights(located.file_names)):
        raise CheckpointError(
            f"{source.label} has both a model and the adapter {weights_name}, which may be merged already; add "
            f"--adapter with the same location to merge it, or --adapter {NO_ADAPTER} to quantize the model alone"
        )
    return source


def open_adapter(location: Location, allow_hub: bool, allow_pickle: bool) -> Source:
    """The result has adapter_config.json as its `config`."""
    if not (path_exists(Path(location).expanduser()) or (isinstance(location, str) and hub.is_hub_id(location))):
        raise FileError(f"the adapter {os.fspath(location)!r} does not exist; specify a PEFT directory or a Hub id")
    options = hub.DownloadOptions(allow_pickle, as_adapter=True)
    return _open_located_adapter(locate_source(location, allow_hub, options), allow_pickle)


def _attach_adapter(source: Source, adapter: Source) -> Source:
    tensors, _ = remove_wrapper_names(adapter.tensors, adapter.label, source.config or {})
    base_names = set(source.auxiliary_files)
    names = [name for name in adapter.auxiliary_files if name not in base_names or adapter_files.is_loader_input(name)]
    superseded_names = adapter_files.list_superseded_files(base_names, names, adapter.path)
    excluded_names = set(source.excluded_files) - {*adapter_files.ADAPTER_FILES, *names}
    if not adapter.path.samefile(source.path):
        omitted_names = {*adapter.excluded_files, *adapter.auxiliary_files} - {*adapter_files.ADAPTER_FILES, *names}
        excluded_names |= {name + ADAPTER_FILE_SUFFIX for name in omitted_names}
    return replace(
        source,
        adapter=replace(adapter, tensors=tensors, auxiliary_files=names),
        auxiliary_files=sorted((base_names - superseded_names) | set(names)),
        excluded_files=tuple(sorted(excluded_names)),
        file_stats=source.file_stats | adapter.file_stats,
    )


def _open_located_adapter(located: LocatedSource, allow_pickle: bool) -> Source:
    directory, label = located.path, located.label
    weights_name = check_adapter_layout(located.file_names, label)
    if not allow_pickle:
        check_not_pickled(weights_name, label)
    # Beside a model's weights, config.json describes that model and not the adapted one.
    has_config = CONFIG_FILE in located.file_names and not find_weights_entry(located.file_names)
    input_names = [ADAPTER_CONFIG_FILE, weights_name, *([CONFIG_FILE] if has_config else [])]
    file_stats = read_file_stats(directory / name for name in input_names)
    config = read_json(directory / ADAPTER_CONFIG_FILE)
    LoraConfig.parse_json(config, label)
    tensors = read_weights_file(directory / weights_name)
    with translate_file_errors("read", directory):
        snapshot = located.snapshot
        tree = RepositoryTree(*snapshot) if snapshot else adapter_files.LocalAdapterTree(directory, [weights_name])
        selection = adapter_files.select_adapter_files(tree)
    revision = directory.name if snapshot else None
    return Source(label, directory, config, tensors, {}, selection.copied, file_stats, revision, selection.excluded)


def _locate_base(adapter: Source, allow_hub: bool, options: hub.DownloadOptions) -> LocatedSource:
    base = parse_base_reference(adapter.config or {}, adapter.label)
    try:
        # A downloaded config must not select a local file, so the base of a Hub adapter is always on the Hub.
        if adapter.revision is None and path_exists(Path(base.name).expanduser()):
            located = locate_source(base.name, False, options)
        elif not hub.is_hub_id(base.hub_id) or ".." in base.hub_id:
            raise FileError("it is not a Hub id" if adapter.revision else "it does not exist")
        elif not allow_hub:
            raise FileError("it is not a local path, and Hugging Face Hub downloads are disabled (allow_hub=False)")
        else:
            snapshot = hub.download_snapshot(base.hub_id, options)
            located = LocatedSource(base.hub_id, snapshot.directory, snapshot.file_names, snapshot)
    except FileError as error:
        raise FileError(
            f"cannot open {base.hub_id}, the base model of the adapter {adapter.label}: {error}; {BASE_ADVICE}"
        ) from None
    return located


def _split_peft_model(source: Source, has_adapter_config: bool) -> Source:
    """Separates the state dict of a `PeftModel` into the base model and the adapter."""
    if not has_adapter_config:
        name = next(name for name, tensor in source.tensors.items() if has_peft_names({name: tensor}))
        raise CheckpointError(
            f"{source.label} is the state dict of a PEFT model, with tensors such as {name!r}, and has no "
            f"{ADAPTER_CONFIG_FILE} that gives their scaling; add that file, or {MERGE_ADVICE}"
        )
    config_path = source.path / ADAPTER_CONFIG_FILE
    file_stats = read_file_stats([config_path])
    base_tensors, adapter_tensors = split_state_dict(source.tensors)
    config = read_json(config_path)
    adapter = Source(source.label, source.path, config, adapter_tensors, {}, [], file_stats, source.revision)
    return _attach_adapter(replace(source, tensors=base_tensors), adapter)
