"""Reads the checksums in the manifest of an output."""

from pathlib import Path

from quantmill.checkpoint.storage.json_files import read_json
from quantmill.formats.errors import FileError

MANIFEST_VERSION = 1
# A single file's page is optional, so its checksum is not among those that `inspect --verify` requires.
PAGE_CHECKSUM_KEY = "page_sha256"


def read_checksums(manifest_path: Path) -> dict[str, str]:
    """Returns the SHA-256 of each file by its path relative to the output."""
    manifest = read_json(manifest_path)
    checksums = manifest.get("sha256")
    if manifest.get("version") != MANIFEST_VERSION or not isinstance(checksums, dict) or not checksums:
        raise FileError(f"{manifest_path} is corrupted, or was written by a newer release of quantmill")
    return checksums
