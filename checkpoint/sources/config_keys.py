"""Classifies the keys of a JSON config by what their values refer to."""

import re
from collections.abc import Iterator
from typing import Any

_PATH_KEY = re.compile(r"(?:.*[_.-])?(dir|directory|folder|file|filename|path)s?", re.IGNORECASE)
_TRAINING_KEY = re.compile(
    r"(?:^|[_.-])(?:train\w*|eval\w*|valid\w*|val|test|data|datasets?|corpus|calib\w*|input|output|save|log|logging"
    r"|cache|resume|work)(?:$|[_.-])",
    re.IGNORECASE,
)


def get_path_kind(key: str) -> str | None:
    """Returns `file`, `directory` or `path` if the key's suffix declares its value as one."""
    match = _PATH_KEY.fullmatch(key)
    kind = match[1].lower() if match else None
    return {"dir": "directory", "folder": "directory", "filename": "file"}.get(kind, kind) if kind else None


def is_training_key(key: str) -> bool:
    """Returns whether the key describes the run that produced the model, which no loader needs."""
    return bool(_TRAINING_KEY.search(key))


def list_strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields every string at any depth with its key. The elements of a list have the list's key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for child_key, element in value.items():
            yield from list_strings(element, child_key)
    elif isinstance(value, list):
        for element in value:
            yield from list_strings(element, key)
