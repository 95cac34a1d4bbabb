"""The results that a resumed calibration reuses."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quantmill.checkpoint.storage.checksums import compute_sha256
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.native_file import load_file, save_file
from quantmill.ops.files.path_checks import path_exists


@dataclass(frozen=True)
class CalibrationStore:
    """Holds one native file and one checksum file for each key."""

    directory: Path
    device: torch.device

    def get_path(self, key: str) -> Path:
        return self.directory / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.safetensors"

    def save_tensors(self, key: str, tensors: dict[str, Any]) -> None:
        save_file(tensors, path := self.get_path(key))
        with translate_file_errors("write", path):
            path.with_suffix(".sha256").write_text(compute_sha256(path), encoding="ascii")

    def load_tensors(self, key: str) -> dict[str, Any]:
        """Returns no tensors if the file is missing, truncated or corrupted, so that the caller computes them again."""
        path = self.get_path(key)
        with translate_file_errors("read", path):
            if not (path_exists(path) and path_exists(checksum_path := path.with_suffix(".sha256"))):
                return {}
            if checksum_path.read_bytes() != compute_sha256(path).encode():
                return {}
        return dict(load_file(path, self.device))
