"""Names the auxiliary files in an output, whose model is always in the top directory."""

import json
import posixpath
from collections.abc import Collection
from pathlib import Path
from typing import Any

from quantmill.checkpoint.sources.auxiliary_names import is_tokenizer_input
from quantmill.checkpoint.storage.model_directory import CARD_FILE
from quantmill.formats.errors import FileError
from quantmill.ops.files.file_io import translate_file_errors


def map_output_names(source_names: Collection[str], model_subdirectory: str) -> dict[str, str]:
    """Returns the source's name of each file, by its name in the output."""
    names = {name: name for name in source_names}
    prefix = f"{model_subdirectory}/"
    for name in (name for name in source_names if name.startswith(prefix)):
        moved_name = name.removeprefix(prefix)
        # A file that the model's loader reads replaces an unused one. A second licence or card stays where it is.
        if moved_name not in names or is_tokenizer_input(moved_name) or moved_name.endswith((".json", ".py")):
            names[moved_name] = names.pop(name)
    # On a case-insensitive file system, the output's card would overwrite `readme.md`.
    if CARD_FILE not in names and (card_name := next((name for name in names if name.lower() == "readme.md"), None)):
        names[CARD_FILE] = names.pop(card_name)
    return dict(sorted(names.items()))


def move_model_module(modules_path: Path, model_subdirectory: str) -> list[dict[str, Any]]:
    """Returns the content of a modules.json, with the module in `model_subdirectory` moved to the top directory."""
    try:
        with translate_file_errors("read", modules_path):
            modules = json.loads(modules_path.read_bytes())
        directories = [posixpath.normpath(module["path"]) for module in modules]
    except (ValueError, RecursionError, TypeError, KeyError):
        directories = []
    if model_subdirectory not in directories or "." in directories:
        raise FileError(
            f"{modules_path} must list a module with the path {model_subdirectory!r}, and none in the top directory"
        )
    return [
        module | {"path": ""} if directory == model_subdirectory else module
        for module, directory in zip(modules, directories, strict=True)
    ]
