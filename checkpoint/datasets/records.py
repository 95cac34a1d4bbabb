"""Reads the records of an open file lazily, in segments that are spread over the file if its format can seek."""

import codecs
import csv
import io
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from quantmill.checkpoint.datasets.data_files import HEAD_BYTES, OpenFile, import_optional
from quantmill.checkpoint.datasets.documents import DocumentParser
from quantmill.formats.errors import FileError

# Each record, after its position for error messages.
Records = Iterator[tuple[str, Any]]
_MAX_RECORD_BYTES = 1 << 26
_TEXT_RECORD_CHARACTERS = 1 << 13
_CSV_DELIMITERS = ",\t;|"
# Spreadsheets put titles and empty rows above the header.
_MAX_HEADER_INDEX = 10
_BATCH_ROWS = 32


def is_plain_text(file: OpenFile, parser: DocumentParser) -> bool:
    """JSON with known fields is recognized under any file name, because a pipe has no suffix."""
    if file.format != "text":
        return False
    head = _strip_head(file)
    with suppress(ValueError, RecursionError):
        record, _ = json.JSONDecoder().raw_decode(head.decode(errors="replace").removeprefix("[").lstrip())
        return not (isinstance(record, dict) and parser.select_fields(record))
    return True


def list_segments(file: OpenFile, parser: DocumentParser, max_count: int) -> list[Records]:
    """Returns disjoint runs of records. They share the file's position, so read only one at a time."""
    if is_plain_text(file, parser):
        if parser.field is not None:
            raise FileError(
                f"{file.label} is plain text, which has no field {parser.field!r}; omit {parser.field_flag}"
            )
        return [_iter_text_records(file)]
    if file.format == "parquet":
        return _list_parquet_segments(file, parser, max_count)
    if file.format == "arrow":
        return [_iter_arrow_records(file, parser)]
    if file.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in file.head[:4]:
        raise FileError(f"{file.label} is not UTF-8 text; save it as UTF-8")
    if file.format == "csv":
        return [_iter_csv_records(file, parser)]
    if not _is_json_lines(file):
        return [_iter_json_records(file, parser)]
    # A small file is one segment, so that errors have line numbers.
    if file.size is None or file.size <= HEAD_BYTES or max_count == 1:
        return [_iter_json_lines(file, 0, None)]
    offsets = [file.size * index // max_count for index in range(max_count + 1)]
    return [_iter_json_lines(file, start, end) for start, end in itertools.pairwise(offsets)]


def _strip_head(file: OpenFile) -> bytes:
    return file.head.removeprefix(codecs.BOM_UTF8).strip()


def _iter_text_records(file: OpenFile) -> Records:
    with io.TextIOWrapper(file.stream, "utf-8-sig") as lines:
        while text := lines.read(_TEXT_RECORD_CHARACTERS):
            yield file.label, text + lines.readline(_TEXT_RECORD_CHARACTERS)


def _is_json_lines(file: OpenFile) -> bool:
    first_line, separator, _ = _strip_head(file).partition(b"\n")
    try:
        json.loads(first_line, strict=False)
    except ValueError:
        return not file.head.strip()
    return bool(separator)


def _iter_json_lines(file: OpenFile, start: int, end: int | None) -> Records:
    """Yields the lines that start in the byte range."""
    offset = start
    if start:
        file.stream.seek(start - 1)
        offset += len(file.stream.readline(_MAX_RECORD_BYTES)) - 1
    for line_number in itertools.count(1):
        if (end is not None and offset >= end) or not (line := file.stream.readline(_MAX_RECORD_BYTES)):
            return
        position = f"{file.label} ({f'the line at byte {offset}' if start else f'line {line_number}'})"
        offset += len(line)
        if len(line) == _MAX_RECORD_BYTES:
            raise FileError(f"{position} is longer than {_MAX_RECORD_BYTES} bytes; split it into several records")
        try:
            if text := line.decode("utf-8-sig").strip():
                yield position, json.loads(text, strict=False)
        except json.JSONDecodeError as error:
            raise FileError(f"{position} is not valid JSON: {error.msg} at column {error.colno}") from None


def _iter_json_records(file: OpenFile, parser: DocumentParser) -> Records:
    """Streams the items of an array, which an object may wrap, or a sequence of values."""
    ijson = import_optional("ijson", file.label, "models")
    if file.head.startswith(codecs.BOM_UTF8):
        file.stream.read(len(codecs.BOM_UTF8))
    prefix, record_count = _find_records_prefix(ijson, file, parser), 0
    try:
        for record_count, record in enumerate(ijson.items(file.stream, prefix, multiple_values=True), 1):
            yield f"{file.label} (record {record_count})", record
    except ijson.JSONError as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise FileError(
            f"{file.label} is not valid UTF-8 JSON after {record_count} records: {' '.join(reason.split()):.200}"
        ) from None


def _find_records_prefix(ijson: Any, file: OpenFile, parser: DocumentParser) -> str:
    if (head := _strip_head(file)).startswith(b"["):
        return "item"
    keys, array_keys = [], []
    # The head may end inside a value.
    with suppress(ijson.JSONError):
        for prefix, event, value in ijson.parse(io.BytesIO(head)):
            if not prefix and event == "map_key":
                keys.append(value)
            elif event == "start_array" and keys and prefix == keys[-1]:
                array_keys.append(prefix)
    return f"{array_keys[0]}.item" if len(array_keys) == 1 and not parser.select_fields(keys) else ""


def _iter_csv_records(file: OpenFile, parser: DocumentParser) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_RECORD_BYTES))
    delimiter, header_index = _find_csv_header(file, parser)
    with io.TextIOWrapper(file.stream, "utf-8-sig", newline="") as lines:
        rows = _build_csv_reader(lines, delimiter)
        header = next(itertools.islice(rows, header_index, None))
        if duplicates := [name for name in parser.select_fields(header) if header.count(name) > 1]:
            raise FileError(f"{file.label} has several columns named {duplicates[0]!r}; rename all but one")
        for row in rows:
            position = f"{file.label} (line {rows.line_num})"
            cells = [delimiter.join(row)] if len(header) == 1 else row
            if any(map(str.strip, cells[len(header) :])):
                raise FileError(
                    f"{position} has {len(cells)} cells, but the header has {len(header)}; "
                    f"quote the cells that contain {delimiter!r}"
                )
            if cells != header:
                padded = [cell.replace("\r\n", "\n") for cell in cells] + [""] * len(header)
                yield position, dict(zip(header, padded, strict=False))


def _build_csv_reader(lines: Any, delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _find_csv_header(file: OpenFile, parser: DocumentParser) -> tuple[str, int]:
    """Returns the delimiter and the index of the first row that names a field with a document."""
    head, candidates = file.head.decode("utf-8-sig", errors="replace"), []
    for delimiter in _CSV_DELIMITERS:
        rows, max_cell_count = _build_csv_reader(io.StringIO(head, ""), delimiter), 0
        for index, row in enumerate(itertools.islice(rows, _MAX_HEADER_INDEX)):
            # A title has fewer cells than the header. A data row that contains a field's name has no more.
            if (cell_count := sum(map(bool, row))) > max_cell_count or cell_count == max_cell_count == 1:
                candidates.append((index, -len(row), delimiter, row))
                max_cell_count = cell_count
    candidates.sort(key=lambda candidate: candidate[:2])
    for index, _, delimiter, row in candidates:
        if parser.select_fields(row):
            return delimiter, index
    raise parser.build_fields_error(file.label, candidates[0][-1] if candidates else [])


def _list_parquet_segments(file: OpenFile, parser: DocumentParser, max_count: int) -> list[Records]:
    if file.size is None:
        raise FileError(f"{file.label} is Parquet, which cannot be read from a pipe or an archive; extract it")
    parquet = import_optional("pyarrow.parquet", file.label, "datasets")
    # With a buffer, a column is read page by page instead of whole.
    reader = parquet.ParquetFile(file.stream, buffer_size=HEAD_BYTES, pre_buffer=False)
    columns, group_count = _select_columns(file, parser, reader.schema_arrow.names), reader.num_row_groups

    def iter_records(first_group: int, end_group: int) -> Records:
        first_row = sum(reader.metadata.row_group(index).num_rows for index in range(first_group))
        batches = reader.iter_batches(_BATCH_ROWS, range(first_group, end_group), columns, use_threads=False)
        yield from _iter_rows(file, batches, first_row)

    boundaries = sorted({group_count * index // max_count for index in range(max_count + 1)})
    return list(itertools.starmap(iter_records, itertools.pairwise(boundaries)))


def _iter_arrow_records(file: OpenFile, parser: DocumentParser) -> Records:
    # The file format is the stream format between a magic number and an index.
    if file.head.startswith(magic := b"ARROW1\0\0"):
        file.stream.read(len(magic))
    reader = import_optional("pyarrow.ipc", file.label, "datasets").open_stream(file.stream)
    columns = _select_columns(file, parser, reader.schema.names)
    slices = (
        batch.select(columns).slice(start, _BATCH_ROWS)
        for batch in reader
        for start in range(0, len(batch), _BATCH_ROWS)
    )
    return _iter_rows(file, slices, 0)


def _select_columns(file: OpenFile, parser: DocumentParser, names: list[str]) -> list[str]:
    if not (columns := parser.select_fields(names)):
        raise parser.build_fields_error(file.label, names)
    return columns


def _iter_rows(file: OpenFile, batches: Iterator[Any], first_row: int) -> Records:
    for row_number, row in enumerate((row for batch in batches for row in batch.to_pylist()), first_row + 1):
        yield f"{file.label} (row {row_number})", row
