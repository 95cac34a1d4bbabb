"""Finds the inputs of a remote job that are on this machine, and names their files in the upload."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantmill.checkpoint.planning.options import parse_include
from quantmill.checkpoint.sources.adapters.opening import (
    NO_ADAPTER,
    open_adapter,
    open_base_model,
    parse_base_reference,
)
from quantmill.checkpoint.sources.hub import DownloadOptions
from quantmill.checkpoint.sources.source import Source, locate_source, open_located_source
from quantmill.checkpoint.storage.model_directory import (
    ADAPTER_CONFIG_FILE,
    find_weights_entry,
    is_adapter_directory,
    list_files,
)
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import path_exists


@dataclass
class LocalInputs:
    # The local model with any local adapter, or the adapter alone. It limits the output's path and modes.
    source: Source | None = None
    has_local_model: bool = False
    # The files to upload, by their names in the upload.
    files: dict[str, Path] = field(default_factory=dict)
    # The request fields that name an uploaded file or directory.
    request_fields: dict[str, str] = field(default_factory=dict)


def find_local_inputs(source: str, options: dict[str, Any]) -> LocalInputs:
    """An adapter as the source is uploaded with its base if that is local too. Otherwise the service finds the base."""
    inputs, adapter_location = LocalInputs(), options.get("adapter")
    download_options = DownloadOptions(False, parse_include(options.get("include")))
    located = locate_source(source, False, download_options) if _is_local_path(source) else None
    if located and adapter_location is None and is_adapter_directory(located.file_names):
        inputs.source = open_adapter(source, allow_hub=False, allow_pickle=False)
        base_name = parse_base_reference(inputs.source.config or {}, inputs.source.label).name
        located = locate_source(base_name, False, download_options) if _is_local_path(base_name) else None
        _add_adapter(inputs, inputs.source, "adapter" if located else "source")
    elif adapter_location not in (None, NO_ADAPTER) and _is_local_path(adapter_location):
        inputs.source = open_adapter(adapter_location, allow_hub=False, allow_pickle=False)
        _add_adapter(inputs, inputs.source, "adapter")
    if located:
        model = open_located_source(located, False, download_options.include)
        # With an adapter on the Hub or on the service, only the service can check the pair.
        is_complete = inputs.source is not None or adapter_location in (None, NO_ADAPTER)
        ignores_own_adapter = adapter_location == NO_ADAPTER
        inputs.source = (
            open_base_model(located, inputs.source, download_options, ignores_own_adapter) if is_complete else model
        )
        inputs.has_local_model, inputs.request_fields["source"] = True, model.label
        inputs.files |= _list_model_files(model, inputs.source)
    for option, path in options.items():
        if isinstance(path, Path):
            inputs.request_fields[option] = name = f".options/{option}/{path.name}"
            inputs.files[name] = path
    return inputs


def _is_local_path(location: Any) -> bool:
    with translate_file_errors("read", Path(location)):
        return bool(location) and path_exists(Path(location).expanduser())


def _add_adapter(inputs: LocalInputs, adapter: Source, request_field: str) -> None:
    inputs.request_fields[request_field] = prefix = f".options/adapter/{adapter.label}"
    names = [*(path.name for path in adapter.file_stats), *adapter.auxiliary_files]
    inputs.files |= {f"{prefix}/{name}": adapter.path / name for name in names}


def _list_model_files(model: Source, adapted_model: Source) -> dict[str, Path]:
    if not model.is_model:
        return {model.label: model.path}
    directory = model.path / model.model_subdirectory
    paths = [directory / str(find_weights_entry(list_files(directory))), *model.file_stats]
    names = [*model.stored_names.values(), *(path.relative_to(model.path).as_posix() for path in paths)]
    # The state dict of a PEFT model needs its config.
    if model.path / ADAPTER_CONFIG_FILE in adapted_model.file_stats:
        names.append(ADAPTER_CONFIG_FILE)
    return {f"{model.label}/{name}": model.path / name for name in names}
