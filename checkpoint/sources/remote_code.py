"""Finds the files that a model's remote code refers to. The code is scanned as text and never imported."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from quantmill.checkpoint.sources.auxiliary_names import is_private_file
from quantmill.checkpoint.sources.config_keys import list_strings

_FROM_IMPORT = re.compile(r"^[ \t]*from[ \t]+(\.*)([\w.]*)[ \t]+import\b(\s*\([^)]*\)|(?:\\\n|.)*)", re.MULTILINE)
_IMPORT = re.compile(r"^[ \t]*import[ \t]+([\w., ]+)", re.MULTILINE)
_COMMENT = re.compile(r"(?:^|\s)#.*")
_FILE_NAME_LITERAL = re.compile(r"""["'](?:\./)?(\w[\w./-]*\.\w+)["']""")


def find_entry_modules(config: Any) -> Iterator[str]:
    """Yields the relative paths of the modules that `auto_map` and `custom_pipelines` name, at any depth."""
    for class_reference in _list_class_references(config):
        yield from list_class_modules(class_reference)


def has_external_modules(config: Any) -> bool:
    """Returns whether the config names a class in another repository."""
    return any(
        "--" in reference and not reference.startswith(("/", ".", "~")) for reference in _list_class_references(config)
    )


def find_identifiers(code: str) -> set[str]:
    """Returns the words of `code`, which include every config key that it reads by name."""
    return set(re.findall(r"\w+", _COMMENT.sub("", code)))


def list_class_modules(class_reference: str) -> Iterator[str]:
    """`class_reference` is `module.Class`, or `owner/repository--module.Class`."""
    return _list_module_files("", class_reference.rpartition("--")[2].rpartition(".")[0])


def find_dependencies(relative_path: str, code: str) -> Iterator[str]:
    """Yields the relative paths that the module's imports and string literals can refer to. They may not exist."""
    package, code = posixpath.dirname(relative_path), _COMMENT.sub("", code)
    for dots, module, imported_names in _FROM_IMPORT.findall(code):
        parent = posixpath.join(package, *[".."] * (len(dots) - 1)) if dots else ""
        for name in ("", *re.findall(r"\w+", imported_names)):
            yield from _list_module_files(parent, f"{module}.{name}")
    for modules in _IMPORT.findall(code):
        for module in modules.split(","):
            yield from _list_module_files("", module.strip().partition(" ")[0])
    # Tokenizers name their vocabulary files in literals. Those in a `__main__` block are not dependencies.
    for name in _FILE_NAME_LITERAL.findall(re.split(r"^if __name__ ==", code, flags=re.MULTILINE)[0]):
        if not is_private_file(name):
            yield from (name, posixpath.join(package, name))


def _list_module_files(parent: str, module: str) -> Iterator[str]:
    for part in filter(None, module.split(".")):
        parent = posixpath.join(parent, part)
        yield from (f"{parent}.py", f"{parent}/__init__.py")


def _list_class_references(config: Any) -> Iterator[str]:
    if not isinstance(config, dict):
        return
    for key, value in config.items():
        if key in ("auto_map", "custom_pipelines"):
            yield from (reference for _, reference in list_strings(value))
        else:
            yield from _list_class_references(value)
