"""Selects the files of one subset and split in a data set directory or Hub repository. No script is ever run."""

import posixpath
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from quantmill.checkpoint.datasets.data_files import get_format, import_optional
from quantmill.formats.errors import FileError

_CARD_FILE = "README.md"
# Written by `save_to_disk`, beside the data.
_METADATA_FILES = ("state.json", "dataset_info.json", "dataset_dict.json")


def list_split_files(
    base: Path | str, label: str, flag: str, subset: str | None, split: str | None, default_splits: Collection[str]
) -> tuple[str | None, str, list[str]]:
    """Returns the subset, the split, and its files under `base`, which is a directory or an hf:// URL.

    `default_splits` are name prefixes, in order of preference. `flag` is the prefix of the options' names.
    """
    data_files = import_optional("datasets.data_files", label, "datasets")
    subset, config = _select_subset(_read_configs(base), label, f"{flag}-subset", subset)
    patterns = data_files.sanitize_patterns(config["data_files"]) if config.get("data_files") else {}
    data_directory = config.get("data_dir") or ""
    # `datasets` would follow a card to any local path or URL.
    for pattern in (data_directory, *(pattern for values in patterns.values() for pattern in values)):
        if ":" in pattern or pattern.startswith(("/", "~")) or ".." in PurePosixPath(pattern).parts:
            raise FileError(f"the {_CARD_FILE} of {label} refers to {pattern!r}, which is outside the data set")
    directory = posixpath.join(base, data_directory).rstrip("/")
    try:
        patterns = patterns or data_files.get_data_patterns(directory)
        split = _select_split(list(map(str, patterns)), label, f"{flag}-split", split, default_splits)
        split_patterns = next(values for name, values in patterns.items() if str(name) == split)
    except FileNotFoundError:
        split, split_patterns = split or "train", []
    names = set()
    for pattern in split_patterns:
        try:
            names.update(data_files.resolve_pattern(pattern, directory))
        except FileNotFoundError:
            continue
    files = sorted(name for name in names if get_format(name) and posixpath.basename(name) not in _METADATA_FILES)
    if not files:
        raise FileError(
            f"{label} has no text, JSON, CSV, Parquet or Arrow files in the split {split!r}. "
            "Data set scripts are never run; export the data to a file"
        )
    # A directory of records often has a licence or notes as text.
    return subset, split, [name for name in files if get_format(name) != "text"] or files


def _read_configs(base: Path | str) -> dict[str, dict[str, Any]]:
    from huggingface_hub import DatasetCard, HfFileSystem

    try:
        content = (base / _CARD_FILE).read_bytes() if isinstance(base, Path) else None
        content = HfFileSystem().cat_file(f"{base}/{_CARD_FILE}") if content is None else content
    except FileNotFoundError:
        return {}
    card = DatasetCard(content.decode("utf-8-sig", errors="replace"), ignore_metadata_errors=True)
    return {str(config.get("config_name", "default")): config for config in card.data.get("configs") or ()}


def _select_subset(
    configs: dict[str, dict[str, Any]], label: str, flag: str, subset: str | None
) -> tuple[str | None, dict[str, Any]]:
    if subset is None and not configs:
        return None, {}
    defaults = [
        name for name, config in configs.items() if len(configs) == 1 or name == "default" or config.get("default")
    ]
    name = next(iter(defaults), None) if subset is None else subset
    if name is None or name not in configs:
        reason = "has no default subset" if subset is None else f"has no subset {subset!r}"
        raise FileError(f"{label} {reason}; its subsets for {flag} are: {', '.join(configs) or 'none'}")
    return name, configs[name]


def _select_split(names: list[str], label: str, flag: str, split: str | None, defaults: Collection[str]) -> str:
    if split is None:
        matches = [name for prefix in defaults for name in sorted(names, key=prefix.__ne__) if name.startswith(prefix)]
        if matches or len(names) == 1:
            return (matches or names)[0]
    elif split in names:
        return split
    reason = "has no default split" if split is None else f"has no split {split!r}"
    raise FileError(f"{label} {reason}; its splits for {flag} are: {', '.join(names)}")
