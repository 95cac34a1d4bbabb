"""Distinguishes Hub data set ids from paths. The command imports this module, so it imports no torch."""

import os
import re
from pathlib import Path, PurePosixPath

from quantmill.ops.files.path_checks import path_exists

# An id with this prefix is never a local path.
DATASET_URL_PREFIX = "hf://datasets/"
FORMATS_BY_SUFFIX = {
    ".txt": "text",
    ".text": "text",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
_DATASET_ID = re.compile(
    r"(?:hf://datasets/|https://huggingface\.co/datasets/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)/?(?P<revision>@\S+)?"
)


def parse_dataset_id(location: object) -> str | None:
    """Returns `owner/name` with any `@revision`. A name with a data file's suffix is a path."""
    match = _DATASET_ID.fullmatch(location) if isinstance(location, str) else None
    if not match or PurePosixPath(match["repository"]).suffix.lower() in (*FORMATS_BY_SUFFIX, *COMPRESSION_SUFFIXES):
        return None
    return match["repository"] + (match["revision"] or "")


def is_dataset_url(location: object) -> bool:
    return isinstance(location, str) and location.startswith(DATASET_URL_PREFIX)


def resolve_location(location: str | os.PathLike[str]) -> Path | str:
    """Returns a path, or an id if `location` has that form and no such path exists."""
    path, dataset_id = Path(location).expanduser(), parse_dataset_id(location)
    try:
        return dataset_id if dataset_id and (is_dataset_url(location) or not path_exists(path)) else path
    except OSError:
        # Opening the path reports the error.
        return path
