"""Downloads the files that a job needs from a model on the Hugging Face Hub."""

import glob
import re
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from quantmill.checkpoint.sources.adapters.adapter_files import select_adapter_files
from quantmill.checkpoint.sources.auxiliary_selection import select_auxiliary_files
from quantmill.checkpoint.sources.directory_layouts import check_adapter_layout, check_model_layout
from quantmill.checkpoint.sources.hub_cache import (
    find_cached_snapshot,
    load_cached_listing,
    remove_incomplete_downloads,
)
from quantmill.checkpoint.sources.source_tree import RepositoryTree, find_model_subdirectory
from quantmill.checkpoint.storage.manifest_checksums import read_checksums
from quantmill.checkpoint.storage.model_directory import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    MANIFEST_FILE,
    REPORT_PAGE_FILE,
    check_not_pickled,
    check_single_weight_set,
    find_adapter_weights,
    find_weights_entry,
    is_adapter_directory,
    list_shards,
)
from quantmill.formats.errors import FileError, QuantmillError
from quantmill.ops.files.path_checks import path_exists

_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)/?(?:@(?P<revision>\S+))?")
# How long a fully cached model waits for the Hub to report a newer commit.
_REVALIDATION_TIMEOUT_SECONDS = 10
_MAX_REASON_LENGTH = 1000


class Snapshot(NamedTuple):
    # A directory of the Hub cache, named after the commit.
    directory: Path
    # All files of the commit, downloaded or not.
    file_names: list[str]


class DownloadOptions(NamedTuple):
    allow_pickle: bool
    include: Sequence[str] = ()
    # Whether the files that the manifest of a published output lists are required too.
    with_manifest_files: bool = False
    # Selects the adapter of a repository that has a model too.
    as_adapter: bool = False


def is_hub_id(location: str) -> bool:
    return bool(_HUB_ID.fullmatch(location)) and not location.endswith(".safetensors")


def parse_repository(hub_id: str) -> str | None:
    """Returns `hub_id` without its URL prefix and revision, or None if it is not a Hub id."""
    match = _HUB_ID.fullmatch(hub_id)
    return match["repository"] if match else None


def download_snapshot(hub_id: str, options: DownloadOptions) -> Snapshot:
    """`hub_id` is `owner/name`, optionally with `@revision`."""
    match = _HUB_ID.fullmatch(hub_id)
    assert match
    try:
        remove_incomplete_downloads()
        return _resolve_snapshot(match["repository"], match["revision"], options)
    except QuantmillError:
        raise
    # The client raises its own errors, its HTTP library's and the system's, with no base class in common.
    except Exception as error:
        raise build_download_error(hub_id, error) from None


def _resolve_snapshot(repository: str, revision: str | None, options: DownloadOptions) -> Snapshot:
    """Returns the Hub's current commit of `revision`, or a complete cached one if the Hub is unavailable."""
    from huggingface_hub import constants, hf_hub_download, model_info

    complete_snapshot, incomplete_reason = None, ""
    try:
        complete_snapshot = _load_complete_snapshot(repository, revision, options)
    except QuantmillError as error:
        incomplete_reason = str(error)
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    if complete_snapshot:
        timeout = min(timeout, _REVALIDATION_TIMEOUT_SECONDS)
    try:
        info = model_info(repository, revision=revision, timeout=timeout)
    except Exception as error:
        if _is_permanent_error(error):
            raise
        if complete_snapshot:
            return complete_snapshot
        raise FileError(f"{build_download_error(repository, error)}. {incomplete_reason}") from None
    if complete_snapshot and complete_snapshot.directory.name == info.sha:
        return complete_snapshot
    assert info.sha
    snapshot = _download_commit(repository, info.sha, [file.rfilename for file in info.siblings or ()], options)
    # Updates the cached branch reference. This comes last, so that a failed update keeps the old snapshot.
    hf_hub_download(repository, _list_required_files(None, snapshot.file_names, options)[0], revision=revision)
    return snapshot


def _download_commit(repository: str, commit: str, file_names: list[str], options: DownloadOptions) -> Snapshot:
    """Downloads iteratively, because an index, a config or a module can refer to more files."""
    from huggingface_hub import snapshot_download

    label = f"the Hub's {repository}"
    if options.as_adapter or is_adapter_directory(file_names):
        entry = check_adapter_layout(file_names, label)
    else:
        model_names = _list_model_directory(file_names)[1]
        entry = check_model_layout(model_names, label)
        check_single_weight_set(entry, model_names, label)
    if not options.allow_pickle:
        check_not_pickled(entry, repository)
    # The reports allow a cached output to be verified offline.
    new_names = {MANIFEST_FILE, REPORT_PAGE_FILE, *_list_required_files(None, file_names, options)}
    requested_names: set[str] = set()
    while new_names:
        patterns = sorted(map(glob.escape, new_names))
        directory = Path(snapshot_download(repository, revision=commit, allow_patterns=patterns))
        requested_names |= new_names
        new_names = set(_list_required_files(directory, file_names, options)) - requested_names
    return Snapshot(directory, file_names)


def _list_required_files(directory: Path | None, file_names: list[str], options: DownloadOptions) -> list[str]:
    """Returns the files that a job reads or copies, based on those already in `directory`. The config is first."""
    if options.as_adapter or is_adapter_directory(file_names):
        input_names = [ADAPTER_CONFIG_FILE, find_adapter_weights(file_names), CONFIG_FILE]
        copied_names = select_adapter_files(RepositoryTree(directory, file_names)).copied
        return [*(name for name in input_names if name and name in file_names), *copied_names]
    prefix, model_names = _list_model_directory(file_names)
    entry, shard_names = find_weights_entry(model_names), []
    if directory and entry and path_exists(directory / prefix / entry):
        shard_names = [prefix + shard for shard in list_shards(directory / prefix, entry)]
    copied_names = select_auxiliary_files(RepositoryTree(directory, file_names), shard_names, options.include).copied
    names = [*(prefix + name for name in (CONFIG_FILE, entry) if name), *copied_names, *shard_names]
    if ADAPTER_CONFIG_FILE in file_names:
        names.append(ADAPTER_CONFIG_FILE)
    if options.with_manifest_files and MANIFEST_FILE in file_names:
        names.append(MANIFEST_FILE)
        if directory and path_exists(directory / MANIFEST_FILE):
            names += sorted(read_checksums(directory / MANIFEST_FILE).keys() & file_names)
    return list(dict.fromkeys(names))


def _list_model_directory(file_names: list[str]) -> tuple[str, list[str]]:
    """Returns the prefix of the model's directory, and the file names under it without that prefix."""
    subdirectory = find_model_subdirectory(RepositoryTree(None, file_names))
    prefix = subdirectory and f"{subdirectory}/"
    return prefix, [name.removeprefix(prefix) for name in file_names if name.startswith(prefix)]


def _load_complete_snapshot(repository: str, revision: str | None, options: DownloadOptions) -> Snapshot:
    """Raises with the reason unless the cache is known to have every required file."""
    directory = find_cached_snapshot(repository, revision)
    if directory is None:
        raise FileError("The model is not cached")
    file_names = load_cached_listing(repository, directory.name)
    if file_names is None:
        cached_names = ", ".join(sorted(path.name for path in directory.iterdir()))
        reason = f"has no file listing, so tokenizer or licence files may be missing (it has {cached_names})"
    else:
        required_names = _list_required_files(directory, file_names, options)
        missing_names = [name for name in required_names if not path_exists(directory / name)]
        if not missing_names:
            return Snapshot(directory, file_names)
        reason = f"lacks {', '.join(missing_names)}"
    raise FileError(
        f"The cached copy {reason}; run once with access to the Hub, or specify {directory} to use it anyway"
    )


def _is_permanent_error(error: Exception) -> bool:
    """Returns whether the Hub rejected the request, as it does for an invalid name or token."""
    from huggingface_hub.errors import HfHubHTTPError

    return (
        isinstance(error, HfHubHTTPError)
        and error.response.is_client_error
        and error.response.status_code not in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    )


def build_download_error(hub_id: str, error: BaseException) -> FileError:
    from huggingface_hub import errors, get_token

    # The client reports every failed file request as a cache miss, with the reason as its cause.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
    # A proxy may echo the token, and the query of a download URL is a signature.
    reason = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", reason)
    if token := get_token():
        reason = reason.replace(token, "[HF_TOKEN]")
    hint = ". Check the name; a gated model needs HF_TOKEN" if isinstance(error, errors.RepositoryNotFoundError) else ""
    return FileError(
        f"{hub_id} is not a local path, and downloading it from the Hugging Face Hub failed: "
        f"{reason[:_MAX_REASON_LENGTH].rstrip('.: ')}{hint}"
    )
