"""Finds snapshots in the Hugging Face cache without network access, and removes abandoned partial downloads."""

from contextlib import suppress
from pathlib import Path

from quantmill.checkpoint.storage.model_directory import ADAPTER_CONFIG_FILE, CONFIG_FILE, SENTENCE_MODULES_FILE

# The client downloads to ETAG.RANDOM.incomplete, and never resumes such a file.
_INCOMPLETE_FILES = "models--*/blobs/*.????????.incomplete"
_LOCK_TIMEOUT_SECONDS = 0.05


def find_cached_snapshot(repository: str, revision: str | None) -> Path | None:
    """Returns the directory of `revision`, which is named after its commit and may be incomplete."""
    from huggingface_hub import try_to_load_from_cache

    names = (CONFIG_FILE, ADAPTER_CONFIG_FILE, SENTENCE_MODULES_FILE)
    paths = (try_to_load_from_cache(repository, name, revision=revision) for name in names)
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def load_cached_listing(repository: str, commit: str) -> list[str] | None:
    """Returns the names of all files of `commit`. Only `snapshot_download` caches them."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def remove_incomplete_downloads() -> None:
    """Removes the temporary files of killed downloads. A running download holds its blob's lock, and is skipped."""
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    cache_directory = Path(constants.HF_HUB_CACHE)
    for path in cache_directory.glob(_INCOMPLETE_FILES):
        etag = path.name.rsplit(".", 2)[0]
        lock_path = cache_directory / ".locks" / path.parents[1].name / f"{etag}.lock"
        # A lock timeout is an OSError too, and the cache may be read-only.
        with suppress(OSError), WeakFileLock(lock_path, timeout=_LOCK_TIMEOUT_SECONDS):
            path.unlink()
