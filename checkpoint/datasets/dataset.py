"""A data set as a list of files, with an identity that contains no local path."""

import hashlib
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantmill.checkpoint.datasets.data_files import DataFile, open_data_file
from quantmill.checkpoint.datasets.documents import Document, DocumentParser, get_text
from quantmill.checkpoint.datasets.identifiers import DATASET_URL_PREFIX, resolve_location
from quantmill.checkpoint.datasets.records import list_segments
from quantmill.checkpoint.datasets.repository import list_split_files
from quantmill.checkpoint.sources.hub import build_download_error
from quantmill.checkpoint.storage.checksums import compute_sha256
from quantmill.checkpoint.streaming.fingerprints import compute_file_fingerprint
from quantmill.formats.errors import FileError, QuantmillError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory, is_regular_file

# Larger data is identified by samples, because hashing it would read far more than calibration does.
_MAX_HASHED_BYTES = 1 << 28
# A sample is spread over at least this many files, and this many segments in all, if the data has them.
_SAMPLED_FILE_COUNT, _SEGMENT_COUNT = 4, 32
# A longer document counts as this length, so that a sample has many documents.
_MAX_COUNTED_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Dataset:
    # A file or directory name, or a Hub id. Never a path, because reports contain it.
    label: str
    files: Sequence[DataFile]
    parser: DocumentParser
    # The Hub id with its commit. None for local data.
    revision: str | None = None
    # The subset and the split of a directory or a Hub id.
    selection: str = ""

    @cached_property
    def identity(self) -> str:
        """The manifest's entry, which changes with the data."""
        if self.revision:
            return f"{self.revision} ({self.selection})"
        is_sampled = self._is_sampled()
        digests = [
            compute_file_fingerprint(Path(file), with_mtime=False) if is_sampled else compute_sha256(Path(file))
            for file in self.files
        ]
        digest = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
        return f"{'sampled ' if is_sampled else ''}SHA-256 {digest}"

    def get_fingerprint_inputs(self) -> object:
        """Returns what a resumed job must compare beside the identity: samples can miss an edit, but mtimes do not."""
        is_sampled = not self.revision and self._is_sampled()
        return [compute_file_fingerprint(Path(file)) for file in self.files] if is_sampled else None

    def _is_sampled(self) -> bool:
        size = 0
        for path in map(Path, self.files):
            with translate_file_errors("read", path):
                size += path.stat().st_size
        return size > _MAX_HASHED_BYTES


def open_dataset(
    location: str | os.PathLike[str],
    flag: str = "--calibration",
    *,
    field: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    default_splits: Sequence[str] = ("train",),
    allow_hub: bool = True,
) -> Dataset:
    """Lists the files, and reads no record. Errors name the options `flag`-field, `flag`-subset and `flag`-split."""
    if not os.fspath(location):
        raise FileError(f"{flag} is an empty string; specify a file, a directory or a Hub data set id")
    resolved, parser = resolve_location(location), DocumentParser(field, f"{flag}-field")
    if isinstance(resolved, Path):
        with translate_file_errors("read", resolved):
            resolved.stat()
            if not is_directory(resolved):
                if subset is not None or split is not None:
                    raise FileError(
                        f"{flag}-subset and {flag}-split need a directory or a Hub id, got the file {resolved}"
                    )
                return Dataset(resolved.name, [resolved], parser)
    elif not allow_hub:
        raise FileError(
            f"{location} is not a local path, and Hugging Face Hub downloads are disabled (allow_hub=False)"
        )
    try:
        revision = None if isinstance(resolved, Path) else _pin_revision(resolved)
        base = f"{DATASET_URL_PREFIX}{revision}" if revision else Path(resolved).resolve()
        subset, split, names = list_split_files(base, str(resolved), flag, subset, split, default_splits)
    except QuantmillError:
        raise
    # The Hub client, the YAML parser and `datasets` have no base class in common.
    except Exception as error:
        if isinstance(resolved, str):
            raise build_download_error(resolved, error) from None
        raise FileError(f"cannot list the data set {resolved}: {type(error).__name__}: {error}") from None
    selection = f"subset {subset}, split {split}" if subset else f"split {split}"
    if revision:
        return Dataset(str(resolved), names, parser, revision, selection)
    return Dataset(Path(base).name, list(map(Path, names)), parser, None, selection)


def sample_documents(dataset: Dataset, character_count: int, seed: int) -> list[Document]:
    """Returns shuffled documents with about `character_count` characters, or all of a smaller data set."""
    generator, documents = random.Random(seed), []
    file_count, remaining = min(len(dataset.files), _SAMPLED_FILE_COUNT), character_count
    for file in generator.sample(dataset.files, len(dataset.files)):
        file_quota = min(remaining, -(-character_count // file_count))
        if file_quota <= 0:
            break
        with open_data_file(file) as opened:
            segments = list_segments(opened, dataset.parser, _SEGMENT_COUNT // file_count)
            for index, records in enumerate(segments):
                # A segment's unused quota passes to the following ones.
                segment_end = remaining - file_quota // (len(segments) - index)
                for document in dataset.parser.iter_documents(records):
                    documents.append(document)
                    length = min(len(get_text(document)), _MAX_COUNTED_CHARACTERS)
                    remaining, file_quota = remaining - length, file_quota - length
                    if remaining <= segment_end:
                        break
    generator.shuffle(documents)
    return documents


def check_first_document(dataset: Dataset) -> None:
    """Raises for a wrong format or unclear fields. A pipe is rejected, because calibration reads its data again."""
    if isinstance(file := dataset.files[0], Path) and not is_regular_file(file):
        raise FileError(f"{file} is not a regular file; save the data to one")
    with open_data_file(file) as opened:
        for records in list_segments(opened, dataset.parser, 1):
            next(dataset.parser.iter_documents(records), None)


def _pin_revision(dataset_id: str) -> str:
    from huggingface_hub import constants, dataset_info

    repository, _, revision = dataset_id.partition("@")
    info = dataset_info(repository, revision=revision or None, timeout=constants.HF_HUB_ETAG_TIMEOUT, expand=["sha"])
    return f"{repository}@{info.sha}"
