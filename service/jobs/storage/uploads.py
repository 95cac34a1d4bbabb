"""Uploaded sources. A file appears under its name only after it is completely written and synced."""

import hashlib
import os
import secrets
import shutil
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from fastapi import HTTPException

from quantmill.checkpoint.storage.staging import sync_to_disk as sync_to_disk
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory, is_regular_file
from quantmill.service.jobs.storage.disk_usage import list_file_statuses, measure_directory
from quantmill.service.jobs.storage.path_policy import PathPolicy, validate_path_name

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$"
# The minimum quota charge, because even an empty file uses an inode and may need directory blocks.
MIN_FILE_BYTES = 4096
_MAX_PATH_DEPTH = 5


class UploadStore:
    def __init__(self, path_policy: PathPolicy) -> None:
        self._root, self._partial_directory = path_policy.uploads_directory, path_policy.private_directory / "incoming"
        # Removes partial files left by a crash.
        shutil.rmtree(self._partial_directory, ignore_errors=True)
        for directory in (self._root, self._partial_directory):
            directory.mkdir(exist_ok=True)
        self._lock = threading.Lock()
        # Maps each file being received to its upload id.
        self._in_flight: dict[PartialUpload, str] = {}
        self.rescan_sizes()

    def rescan_sizes(self) -> None:
        """Measures every upload. Between scans, `commit_file` and `remove_upload` update `stored_bytes`."""
        with self._lock:
            self._sizes = Counter(
                {name: measure_directory(self.get_directory(name), MIN_FILE_BYTES) for name in self.list_ids()}
            )
            self.stored_bytes = self._sizes.total()

    def get_directory(self, upload_id: str) -> Path:
        return self._root / upload_id

    def list_ids(self) -> list[str]:
        return sorted(filter(self.has_upload, (entry.name for entry in self._root.iterdir())))

    def has_upload(self, upload_id: str) -> bool:
        return is_directory(self.get_directory(upload_id)) and not self.get_directory(upload_id).is_symlink()

    def list_files(self, upload_id: str) -> dict[str, os.stat_result]:
        return list_file_statuses(self.get_directory(upload_id))

    def resolve_file_path(self, upload_id: str, name: str) -> Path:
        validate_path_name(name)
        parts = name.split("/")
        if len(parts) > _MAX_PATH_DEPTH or {"", ".", ".."} & set(parts) or "\\" in name:
            raise CheckpointError(
                f"name must be a normalized relative path of at most {_MAX_PATH_DEPTH} levels, got {name!r}"
            )
        path = self.get_directory(upload_id) / name
        if Path(os.path.realpath(path)) != path:
            raise CheckpointError(f"the path {name!r} contains a symbolic link, which an upload does not follow")
        with translate_file_errors("write", Path(name)):
            if is_directory(path) or any(map(is_regular_file, path.parents)):
                raise HTTPException(409, f"{name!r} would be both a file and a directory of the upload")
        return path

    @contextmanager
    def begin_file(self, upload_id: str) -> Iterator["PartialUpload"]:
        with PartialUpload(self._partial_directory / secrets.token_hex(16), self._root) as partial_upload:
            with self._lock:
                self._in_flight[partial_upload] = upload_id
            try:
                yield partial_upload
            finally:
                with self._lock:
                    self._in_flight.pop(partial_upload, None)

    def commit_file(self, partial_upload: "PartialUpload", upload_id: str, name: str) -> None:
        target = self.resolve_file_path(upload_id, name)
        with self._lock:
            if partial_upload not in self._in_flight:
                raise HTTPException(409, f"the upload {upload_id!r} was removed while {name!r} was being received")
            replaced_bytes = max(target.stat().st_size, MIN_FILE_BYTES) if is_regular_file(target) else 0
            partial_upload.move_to(target)
            added_bytes = max(partial_upload.size, MIN_FILE_BYTES) - replaced_bytes
            self._sizes[upload_id] += added_bytes
            self.stored_bytes += added_bytes

    def remove_upload(self, upload_id: str) -> None:
        """Also discards the upload's partial files, because committing one would recreate the upload."""
        with self._lock:
            self._in_flight = {file: owner for file, owner in self._in_flight.items() if owner != upload_id}
            if not self.has_upload(upload_id):
                raise HTTPException(404, f"there is no upload {upload_id!r}")
            shutil.rmtree(self.get_directory(upload_id))
            self.stored_bytes -= self._sizes.pop(upload_id, 0)


class PartialUpload:
    def __init__(self, path: Path, root: Path) -> None:
        self._path, self._root, self._file = path, root, path.open("xb")
        self.size, self.checksum = 0, hashlib.sha256()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._path.unlink(missing_ok=True)
        # On a full disk, `close` raises the same error as the preceding write.
        with suppress(OSError):
            self._file.close()

    def write_chunks(self, chunks: list[bytes]) -> None:
        for chunk in chunks:
            self._file.write(chunk)
            self.checksum.update(chunk)
            self.size += len(chunk)

    def flush_to_disk(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def move_to(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._path.replace(target)
        for directory in target.parents:
            if directory.is_relative_to(self._root):
                sync_to_disk(directory)
