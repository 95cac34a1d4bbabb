"""Jobs' Hub downloads. Each Hub id has a separate cache in the data directory, which counts against the quota."""

import hashlib
import re
import secrets
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory, is_regular_file
from quantmill.service.jobs.storage.disk_usage import list_file_statuses, measure_directory


class HubCache:
    def __init__(self, root: Path) -> None:
        root.mkdir(exist_ok=True)
        self._root, self._lock = root, threading.Lock()
        self._sizes = {directory: measure_directory(directory) for directory in root.iterdir()}
        self.stored_bytes = sum(self._sizes.values())

    def get_directory(self, hub_id: str) -> Path:
        return self._root / hashlib.sha256(hub_id.encode()).hexdigest()[:32]

    def import_user_cache(self, hub_id: str, download_id: str) -> None:
        """Links the user's cached files of `hub_id` into the cache of `download_id`, to save their download."""
        repository = hub_id.removeprefix("https://huggingface.co/").partition("@")[0].rstrip("/")
        origin = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        with translate_file_errors("reuse", origin):
            for relative_path in list_file_statuses(origin) if is_directory(origin) else ():
                section, source = relative_path.partition("/")[0], origin / relative_path
                if section != "blobs" and is_regular_file(source):
                    _import_file(source, self.get_directory(download_id) / origin.name / relative_path, section)

    def rewrite_snapshot_advice(self, hub_id: str, message: str) -> str:
        """Makes an offline error suggest the user's snapshot, because the service's cache is not a valid source."""
        user_cache = Path(constants.HF_HUB_CACHE).absolute()

        def rewrite_match(match: re.Match[str]) -> str:
            snapshot = user_cache / match["snapshot"]
            if not is_directory(snapshot):
                return ""
            return f", or add {user_cache} to QUANTMILL_MODEL_ROOTS and specify {snapshot}{match['rest']}"

        directory = re.escape(str(self.get_directory(hub_id)))
        return re.sub(rf", or \w+ {directory}/(?P<snapshot>\S+)(?P<rest>.*)", rewrite_match, message)

    def update_size(self, hub_id: str) -> None:
        directory = self.get_directory(hub_id)
        with self._lock:
            size = measure_directory(directory)
            self.stored_bytes += size - self._sizes.pop(directory, 0)
            if size:
                self._sizes[directory] = size

    def remove_download(self, hub_id: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.get_directory(hub_id))
        self.update_size(hub_id)


def _import_file(source: Path, target: Path, section: str) -> None:
    # Files outside `refs` are immutable.
    if is_regular_file(target) and (section != "refs" or target.stat().st_mtime >= source.stat().st_mtime):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    # Renamed atomically, so that neither a crash nor a concurrent job sees a truncated file.
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    if section == "snapshots":
        temporary.symlink_to(source.resolve())
    else:
        # Copied, because the Hub client may write to these files and must not modify the user's cache.
        shutil.copyfile(source, temporary)
    temporary.replace(target)
