"""Selects the files of a model directory that are copied to an output.

Outputs get published, so a file is selected only if a loader opens it, or if it is the model card or a licence.
"""

import json
import os
import posixpath
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from quantmill.checkpoint.sources import auxiliary_names, config_keys, remote_code
from quantmill.checkpoint.sources.source_tree import SourceTree, find_model_subdirectory
from quantmill.checkpoint.storage.model_directory import (
    CONFIG_FILE,
    MANIFEST_FILE,
    PICKLED_WEIGHTS_FILE,
    SENTENCE_MODULES_FILE,
    WEIGHTS_FILE,
)
from quantmill.formats.errors import CheckpointError


class AuxiliaryFiles(NamedTuple):
    """Sorted paths, relative to the model directory."""

    copied: list[str]
    # A directory from which nothing is copied is one entry, with a trailing slash. Hidden entries are not listed.
    excluded: tuple[str, ...]


def select_auxiliary_files(
    tree: SourceTree,
    shard_names: Collection[str],
    include: Sequence[str],
    check_file: Callable[[str], None] = lambda _: None,
) -> AuxiliaryFiles:
    """`include` holds shell patterns for more files. Raises if one of them matches no file that can be copied.

    `check_file` is called with each selected file before that file is read, and raises to reject it.
    """
    selector = _Selector(tree, shard_names, check_file)
    selector.add_directory("")
    selector.add_declared_adapters()
    selector.add_files_read_by_code()
    for pattern in include:
        selector.add_pattern(pattern)
    return AuxiliaryFiles(sorted(selector.selected), tuple(selector.list_excluded("")))


def list_tokenizer_inputs(tree: SourceTree) -> list[str]:
    """Returns the files that transformers can open to load the tokenizer, whether or not they are copied."""
    prefix = find_model_subdirectory(tree)
    entries = filter(auxiliary_names.is_tokenizer_input, _list_standard_entries(tree, prefix))
    names = (posixpath.join(prefix, entry) for entry in entries)
    return [name for name in names if not tree.is_directory(name)]


class _Selector:
    def __init__(self, tree: SourceTree, shard_names: Collection[str], check_file: Callable[[str], None]) -> None:
        self._tree, self._shard_names, self._check_file = tree, set(shard_names), check_file
        self._model_subdirectory = find_model_subdirectory(tree)
        self._config_name = posixpath.join(self._model_subdirectory, CONFIG_FILE)
        self._code_identifiers: set[str] = set()
        self._visited_directories: set[str] = set()
        self.selected: set[str] = set()

    def add_directory(self, prefix: str) -> None:
        """Adds the standard files of the model, or with a `prefix` those of a component, and what they refer to."""
        if prefix in self._visited_directories:
            return
        self._visited_directories.add(prefix)
        names = _list_standard_entries(self._tree, prefix)
        if WEIGHTS_FILE in names and PICKLED_WEIGHTS_FILE in names:
            names.remove(PICKLED_WEIGHTS_FILE)
        for name in names:
            if auxiliary_names.is_standard_file(name, in_component=bool(prefix)):
                self._add_file(posixpath.join(prefix, name))
            elif not prefix and auxiliary_names.is_component_directory(name):
                self.add_directory(name)
        if not prefix:
            self.add_directory(self._model_subdirectory)
            self._add_references(self._config_name)

    def add_declared_adapters(self) -> None:
        """Adds each adapter whose directory is named after a key of config.json, as `speech-lora` of `speech_lora`."""
        config = self._read_json(self._config_name)
        for name in _list_visible_entries(self._tree, ""):
            is_declared = isinstance(config, dict) and name.endswith("lora") and config.get(name.replace("-", "_"))
            if is_declared and self._tree.has_entry(f"{name}/adapter_config.json"):
                self.add_directory(name)

    def add_files_read_by_code(self) -> None:
        """Adds the files that config.json names under a key that the remote code reads."""
        for key, path in _list_file_settings(self._read_json(self._config_name)):
            if key in self._code_identifiers:
                self._add_file(posixpath.join(self._model_subdirectory, path))

    def add_pattern(self, pattern: str) -> None:
        matches = self._match_pattern("", [part for part in pattern.split("/") if part not in ("", ".")])
        if pattern.endswith("/"):
            matches = filter(self._tree.is_directory, matches)
        names = {name for match in matches for name in self._list_files(match)}
        if not names:
            raise CheckpointError(
                f"the include pattern {pattern!r} matches no file of the source except its {CONFIG_FILE} and weights"
            )
        for name in sorted(names):
            self._check_file(name)
        self.selected |= names

    def list_excluded(self, prefix: str) -> Iterator[str]:
        used_directories = {
            parent.as_posix() for name in self.selected | self._shard_names for parent in Path(name).parents
        }
        for entry_name in _list_visible_entries(self._tree, prefix):
            name = posixpath.join(prefix, entry_name)
            if name in self.selected or name in self._shard_names or _is_output(self._tree, name):
                continue
            # A shard that the index does not list can hold weights that no other file has.
            if self._is_reserved(name) and not name.endswith(".safetensors"):
                continue
            if name in used_directories:
                yield from self.list_excluded(name)
            else:
                yield f"{name}/" if self._tree.is_directory(name) else name

    def _add_file(self, name: str) -> None:
        name = posixpath.normpath(name)
        if name in self.selected or self._is_reserved(name) or not _is_inside(name):
            return
        if self._tree.is_model_file(name):
            self._check_file(name)
            self.selected.add(name)
            self._add_references(name)

    def _add_references(self, name: str) -> None:
        prefix, file_name = posixpath.split(name)
        references: list[str] = []
        if name.endswith(".py"):
            code = self._tree.read_bytes(name).decode(errors="replace")
            self._code_identifiers |= remote_code.find_identifiers(code)
            for dependency in remote_code.find_dependencies(name, code):
                self._add_file(dependency)
        elif file_name == SENTENCE_MODULES_FILE and isinstance(modules := self._read_json(name), list):
            for module in (module for module in modules if isinstance(module, dict)):
                references += self._add_module(prefix, str(module.get("path", "")), str(module.get("type")))
        elif file_name.endswith("config.json") and isinstance(config := self._read_json(name), dict):
            references += remote_code.find_entry_modules(config)
            if file_name.endswith(("tokenizer_config.json", "processor_config.json")):
                references += self._list_named_files(prefix, config)
            # Older releases of sentence-transformers save a router's config as config.json.
            if (prefix or file_name == "router_config.json") and isinstance(config.get("types"), dict):
                for module_directory, class_reference in config["types"].items():
                    references += self._add_module(prefix, module_directory, str(class_reference))
        for reference in references:
            self._add_file(posixpath.join(prefix, reference))

    def _add_module(self, prefix: str, module_directory: str, class_reference: str) -> list[str]:
        """Adds a sentence-transformers module. Returns the paths, relative to `prefix`, that its code can have."""
        name = posixpath.normpath(posixpath.join(prefix, module_directory))
        if _is_inside(name):
            self.add_directory(name)
        code_paths = list(remote_code.list_class_modules(class_reference))
        return [*code_paths, *(posixpath.join(module_directory, path) for path in code_paths)]

    def _list_named_files(self, prefix: str, config: Any) -> Iterator[str]:
        for key, path in _list_file_settings(config):
            # The loader prefers a file of the same name beside the config to the one that it was saved from.
            base_name = posixpath.basename(path)
            if config_keys.get_path_kind(key) == "file":
                yield base_name if self._tree.has_entry(posixpath.join(prefix, base_name)) else path

    def _match_pattern(self, name: str, parts: list[str]) -> Iterator[str]:
        """Matches like a shell: `**` spans directories, and a wildcard does not match a leading dot."""
        if not parts:
            yield name
            return
        part, remaining_parts = parts[0], parts[1:]
        if part == "**":
            yield from self._match_pattern(name, remaining_parts)
        for child in self._tree.list_directory(name):
            if fnmatchcase(child, part) and (part.startswith(".") or not child.startswith(".")):
                yield from self._match_pattern(posixpath.join(name, child), parts if part == "**" else remaining_parts)

    def _is_reserved(self, name: str) -> bool:
        output_name = name.removeprefix(f"{self._model_subdirectory}/")
        return name in self._shard_names or auxiliary_names.is_reserved_file(output_name)

    def _list_files(self, name: str) -> list[str]:
        """Returns `name` if it is a file that can be copied, and the visible files under it if it is a directory."""
        files = (file for file in self._tree.list_files(name) if "/." not in f"/{file}"[len(name) + bool(name) :])
        return [file for file in files if not (self._is_reserved(file) or _is_output(self._tree, file.split("/")[0]))]

    def _read_json(self, name: str) -> Any:
        """A file that is not valid JSON refers to nothing."""
        try:
            return json.loads(self._tree.read_bytes(name))
        except (ValueError, RecursionError):
            return None


def _list_file_settings(config: Any) -> Iterator[tuple[str, str]]:
    """Yields the keys and values that can name a file of the model, and not its training data or credentials."""
    for key, path in config_keys.list_strings(config):
        is_private = config_keys.is_training_key(key) or auxiliary_names.is_private_file(posixpath.normpath(path))
        if config_keys.get_path_kind(key) and not is_private:
            yield key, path


def _is_output(tree: SourceTree, name: str) -> bool:
    """An output that was written into the source directory is a separate model."""
    return bool(name) and tree.has_entry(posixpath.join(name, MANIFEST_FILE))


def _list_visible_entries(tree: SourceTree, name: str) -> list[str]:
    return [] if _is_output(tree, name) else [entry for entry in tree.list_directory(name) if not entry.startswith(".")]


def _list_standard_entries(tree: SourceTree, prefix: str) -> list[str]:
    """Returns the entries of the directory `prefix` and of its standard subdirectories, relative to `prefix`."""
    names = _list_visible_entries(tree, prefix)
    for name in filter(auxiliary_names.is_standard_subdirectory, list(names)):
        names += [f"{name}/{child}" for child in _list_visible_entries(tree, posixpath.join(prefix, name))]
    return names


def _is_inside(normalized_path: str) -> bool:
    """Returns whether a path that a file of the model names is a visible entry below the model directory."""
    parts = normalized_path.split("/")
    return normalized_path.isprintable() and all(
        0 < len(os.fsencode(part)) < 256 and not part.startswith(".") for part in parts
    )
