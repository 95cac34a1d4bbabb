"""Writes the files of an output directory other than its weights and reports."""

import shutil
from pathlib import Path
from typing import Any

from quantmill.checkpoint.sources.auxiliary_renaming import move_model_module
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.json_files import write_json
from quantmill.checkpoint.storage.model_directory import PICKLED_WEIGHTS_FILE, SENTENCE_MODULES_FILE
from quantmill.ops.files.file_io import translate_file_errors


def write_auxiliary_files(source: Source, json_files: dict[str, Any], directory: Path) -> None:
    """Writes `json_files` by their relative paths, and copies the source's other auxiliary files."""
    if source.model_subdirectory:
        modules = move_model_module(source.path / SENTENCE_MODULES_FILE, source.model_subdirectory)
        json_files = json_files | {SENTENCE_MODULES_FILE: modules}
    for name in {*source.auxiliary_files, *json_files}:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if name in json_files:
            write_json(directory / name, json_files[name])
            continue
        with translate_file_errors("read", source.get_file_path(name)):
            source_file = source.get_file_path(name).open("rb")
        with source_file, (directory / name).open("wb") as output_file:
            shutil.copyfileobj(source_file, output_file)


def list_copied_file_notes(source: Source) -> list[str]:
    notes = []
    if source.model_subdirectory:
        notes.append(f"the model in {source.model_subdirectory}/ moves to the top directory of the output")
    if names := [name for name in source.auxiliary_files if name.endswith((".safetensors", PICKLED_WEIGHTS_FILE))]:
        notes.append(f"these weights are copied as they are: {', '.join(names)}")
    return notes
