"""Reads and writes the JSON files of a model directory."""

import json
from pathlib import Path
from typing import Any

from quantmill.formats.errors import FileError
from quantmill.ops.files.file_io import translate_file_errors


def read_json(path: Path) -> dict[str, Any]:
    try:
        with translate_file_errors("read", path):
            content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise FileError(f"{path} must contain a JSON object, got {type(content).__name__}")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
