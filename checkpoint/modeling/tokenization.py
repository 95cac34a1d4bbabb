"""Tokenizes parts of a data set, in time and memory that do not depend on its size."""

import codecs
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantmill.checkpoint.datasets.data_files import OpenFile, open_data_file
from quantmill.checkpoint.datasets.dataset import Dataset, open_dataset, sample_documents
from quantmill.checkpoint.datasets.records import is_plain_text, list_segments
from quantmill.checkpoint.modeling.chat_template import tokenize_documents
from quantmill.formats.errors import CheckpointError, FileError
from quantmill.formats.geometry import ceil_div

# Tokens within this distance of a truncation point can differ from those of the whole file.
_MARGIN_TOKENS = 64
_INITIAL_BYTES_PER_TOKEN = 6
_MAX_INITIAL_BYTES = 1 << 24
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# A text file with less than this multiple of the required tokens is tokenized completely.
_MAX_TOKENIZED_RATIO = 8
# Documents are drawn from about 32 times the text that is required.
_SAMPLED_CHARACTERS_PER_TOKEN = 128
# Keeps a few long documents from filling the sample.
_MAX_DOCUMENT_TOKENS = 2048


def read_first_tokens(tokenizer: Any, dataset: Dataset | Path, token_count: int) -> Tensor:
    """Returns the first `token_count` tokens of the data, or all of them if it has fewer."""
    dataset = _to_dataset(dataset)
    tokens: list[int] = []
    for file in dataset.files:
        with open_data_file(file) as opened:
            remaining = token_count - len(tokens)
            if _is_unstructured(opened, dataset):
                tokens += _tokenize_text(tokenizer, opened, 0, remaining)
            else:
                records = (record for segment in list_segments(opened, dataset.parser, 1) for record in segment)
                tokens += tokenize_documents(
                    tokenizer, dataset, dataset.parser.iter_documents(records), remaining, remaining
                )
        if len(tokens) == token_count:
            break
    return _to_tensor(tokens, dataset)


def read_sequences(
    tokenizer: Any, dataset: Dataset | Path, sequence_count: int, sequence_length: int, seed: int = 0
) -> Tensor:
    """Returns int64 tokens as [sequence_count, sequence_length]. Short data yields fewer rows, or one shorter row.

    A text file gives evenly spaced windows. Other data gives documents that `seed` samples, concatenated.
    """
    dataset, token_count = _to_dataset(dataset), sequence_count * sequence_length
    if len(dataset.files) == 1:
        with open_data_file(dataset.files[0]) as opened:
            if _is_unstructured(opened, dataset):
                return _read_text_windows(tokenizer, dataset, opened, sequence_count, sequence_length)
    documents = sample_documents(dataset, _SAMPLED_CHARACTERS_PER_TOKEN * token_count, seed)
    max_document_tokens = max(_MAX_DOCUMENT_TOKENS, sequence_length)
    tokens = tokenize_documents(tokenizer, dataset, documents, token_count, max_document_tokens)
    if max_document_tokens <= len(tokens) < token_count:
        tokens = tokenize_documents(tokenizer, dataset, documents, token_count, token_count)
    return _split_into_windows(_to_tensor(tokens, dataset), sequence_count, sequence_length)


def _to_dataset(dataset: Dataset | Path) -> Dataset:
    return dataset if isinstance(dataset, Dataset) else open_dataset(dataset)


def _is_unstructured(file: OpenFile, dataset: Dataset) -> bool:
    return dataset.parser.field is None and is_plain_text(file, dataset.parser)


def _to_tensor(tokens: list[int], dataset: Dataset) -> Tensor:
    if len(tokens) < 2:
        raise CheckpointError(
            f"{dataset.label} has fewer than two tokens ({len(tokens)}); check the file and the tokenizer"
        )
    return torch.tensor(tokens)


def _split_into_windows(tokens: Tensor, max_count: int, max_length: int) -> Tensor:
    length = min(max_length, len(tokens))
    starts = torch.linspace(0, len(tokens) - length, min(max_count, ceil_div(len(tokens), length)), dtype=torch.float64)
    return tokens.unfold(0, length, 1)[starts.long()]


def _read_text_windows(tokenizer: Any, dataset: Dataset, file: OpenFile, count: int, length: int) -> Tensor:
    max_token_count = _MAX_TOKENIZED_RATIO * count * length
    tokens = _to_tensor(_tokenize_text(tokenizer, file, 0, max_token_count), dataset)
    windows = _split_into_windows(tokens, count, length)
    if len(tokens) == max_token_count and file.size is not None:
        for index in range(1, count):
            offset = file.stream.seek(file.size * index // count)
            window = _tokenize_text(tokenizer, file, offset, _MARGIN_TOKENS + length)[_MARGIN_TOKENS:]
            # If too few tokens follow the offset, the window from the file's prefix is used.
            if len(window) == length:
                windows[index] = torch.tensor(window)
    return windows


def _tokenize_text(tokenizer: Any, file: OpenFile, byte_offset: int, token_count: int) -> list[int]:
    """Reads from the file's position, `byte_offset`, and doubles the size until the text has enough tokens or ends."""
    content, size = b"", min(_INITIAL_BYTES_PER_TOKEN * (token_count + _MARGIN_TOKENS), _MAX_INITIAL_BYTES)
    while True:
        content += file.stream.read(size - len(content))
        is_complete = len(content) < size
        text = _decode_text(content, file.label, byte_offset, is_complete)
        tokens: list[int] = tokenizer(text, verbose=False).input_ids
        if is_complete or len(tokens) >= token_count + _MARGIN_TOKENS:
            return tokens[:token_count]
        size *= 2


def _decode_text(content: bytes, label: str, byte_offset: int, is_complete: bool) -> str:
    """Drops a byte order mark and partial characters at either end, and translates newlines as `open` does."""
    trimmed = content.lstrip(_CONTINUATION_BYTES) if byte_offset else content.removeprefix(codecs.BOM_UTF8)
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(trimmed, is_complete)
    except UnicodeDecodeError as error:
        error_offset = byte_offset + len(content) - len(trimmed) + error.start
        raise FileError(f"{label} is not UTF-8 text (at byte {error_offset}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
