"""Calibration and evaluation data in each file format and record layout."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import os
import sys
import threading
import zipfile
from importlib import import_module

import pyarrow
import pyarrow.parquet
import pytest
import torch

import quantmill as qm
from quantmill.checkpoint import plan_checkpoint
from quantmill.checkpoint.datasets.dataset import open_dataset
from quantmill.checkpoint.modeling.pretrained import load_tokenizer
from quantmill.checkpoint.modeling.tokenization import read_first_tokens, read_sequences
from quantmill.checkpoint.sources.source import open_source

from tests.support.helpers import mark_full_except
from tests.support.models import SMOLLM_ID, write_files

QUESTION, ANSWER = 'Is "2, 3" a list?', "Yes; a short one.\nÇa va 🙂"
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
SHAREGPT = [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]
BOS_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(open_source(SMOLLM_ID))


@pytest.fixture(scope="module")
def bos_tokenizer():
    """Adds a beginning-of-sequence token to each text, as Llama's does. Each test sets its chat template."""
    tokenizer = load_tokenizer(open_source(SMOLLM_ID))
    tokenizer.add_bos_token = True
    assert tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return tokenizer


def encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encode_csv(records, **options):
    writer = csv.DictWriter(output := io.StringIO(), list(records[0]), **options)
    writer.writeheader()
    writer.writerows(records)
    return output.getvalue().encode()


def encode_parquet(records, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), output := io.BytesIO(), **options)
    return output.getvalue()


def encode_arrow(records, create_writer=pyarrow.ipc.new_stream):
    table = pyarrow.Table.from_pylist(records)
    with create_writer(output := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return output.getvalue()


def compress_zip(content, *names):
    with zipfile.ZipFile(output := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return output.getvalue()


ENCODERS = {
    "lines.jsonl": encode_json_lines,
    "lines.json": encode_json_lines,
    "lines-without-suffix": encode_json_lines,
    "bom.jsonl": lambda records: b"\xef\xbb\xbf" + encode_json_lines(records).replace(b"\n", b"\r\n\r\n"),
    "array.json": lambda records: json.dumps(records, indent=1).encode("utf-8-sig"),
    "array.jsonl": lambda records: json.dumps(records).encode(),
    "wrapped.json": lambda records: json.dumps({"version": 1, "data": records}).encode(),
    "indented.jsonl": lambda records: "\n".join(json.dumps(record, indent=1) for record in records).encode(),
    "comma.csv": encode_csv,
    "semicolon.CSV": lambda records: b"\xef\xbb\xbfExport of today\r\n\r\n" + encode_csv(records, delimiter=";"),
    "tab.tsv": lambda records: encode_csv(records, delimiter="\t"),
    "table.parquet": lambda records: encode_parquet(records, row_group_size=1),
    "stream.arrow": encode_arrow,
    "file.arrow": lambda records: encode_arrow(records, pyarrow.ipc.new_file),
    "lines.json.gz": lambda records: gzip.compress(encode_json_lines(records)),
    "lines.jsonl.zst": lambda records: import_module("compression.zstd").compress(encode_json_lines(records)),
    "array.json.xz": lambda records: lzma.compress(json.dumps(records).encode()),
    "comma.csv.bz2": lambda records: bz2.compress(encode_csv(records)),
    "archive.zip": lambda records: compress_zip(encode_csv(records), "data.csv"),
}
QUICK_FORMATS = ["bom.jsonl", "wrapped.json", "semicolon.CSV", "table.parquet", "stream.arrow", "lines.json.gz"]


def write_dataset(directory, name, content, **options):
    (directory / name).write_bytes(content)
    return open_dataset(directory / name, **options)


def decode_records(tokenizer, directory, records, **options):
    dataset = write_dataset(directory, "data.jsonl", encode_json_lines(records), **options)
    return tokenizer.decode(read_first_tokens(tokenizer, dataset, 1000))


@pytest.mark.parametrize("name", mark_full_except(QUICK_FORMATS, ENCODERS))
def test_each_format_gives_the_same_tokens(tokenizer, tmp_path, name):
    texts = write_dataset(tmp_path, name, ENCODERS[name]([{"id": 1, "Text": QUESTION}, {"id": 2, "Text": ANSWER}]))
    expected = [*tokenizer(QUESTION).input_ids, tokenizer.eos_token_id, *tokenizer(ANSWER).input_ids]
    assert read_first_tokens(tokenizer, texts, 1000).tolist() == expected
    chats = write_dataset(tmp_path, name, ENCODERS[name]([{"id": index, "messages": CHAT} for index in range(3)]))
    expected = tokenizer.apply_chat_template(CHAT).input_ids
    assert read_first_tokens(tokenizer, chats, 1000).tolist() == expected * 3
    rows = read_sequences(tokenizer, chats, 2, len(expected))
    assert (rows.dtype, rows.tolist()) == (torch.int64, [expected] * 2)


@pytest.mark.parametrize(
    ("records", "field", "expected"),
    [
        ([{"conversations": SHAREGPT}], None, CHAT),
        ([{"conversations": SHAREGPT, "system": "Be brief."}], None, [SYSTEM, *CHAT]),
        ([{"conversations": [QUESTION, ANSWER]}], None, CHAT),
        ([{"conversations": {"from": ["human", "gpt"], "value": [QUESTION, ANSWER]}}], None, CHAT),
        ([{"prompt": QUESTION, "prompt_id": "7", "messages": CHAT}], None, CHAT),
        ([{"prompt": QUESTION, "completion": ANSWER}], None, CHAT),
        ([{"prompt": CHAT[:1], "completion": CHAT[1:]}], None, CHAT),
        ([{"prompt": QUESTION, "chosen": CHAT, "rejected": []}], None, CHAT),
        ([{"system_prompt": "Be brief.", "question": QUESTION, "response": ANSWER}], None, [SYSTEM, *CHAT]),
        ([{"instruction": QUESTION, "input": "", "output": ANSWER, "text": "### Instruction"}], None, CHAT),
        (
            [{"instruction": "Sum.", "input": "1 2", "output": 3}],
            None,
            [{"role": "user", "content": "Sum.\n\n1 2"}, {"role": "assistant", "content": "3"}],
        ),
        (
            [{"messages": [CHAT[0] | {"content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}, CHAT[1]]}],
            None,
            CHAT,
        ),
        ([CHAT, []], None, CHAT),
        (CHAT, None, CHAT),
        ([{"messages": None}, {"text": " "}, {"messages": CHAT}], None, CHAT),
        ([{"text": "other", "turns": SHAREGPT}], "turns", CHAT),
        ([{"q": QUESTION, "a": {"best": ANSWER}}], "q,a.best", CHAT),
    ],
)
def test_chat_layouts_use_the_template(tokenizer, tmp_path, records, field, expected):
    actual = decode_records(tokenizer, tmp_path, records, field=field)
    assert actual == tokenizer.apply_chat_template(expected, tokenize=False)


def test_special_tokens_occur_once(bos_tokenizer, tmp_path):
    bos_tokenizer.chat_template, bos, eos = BOS_TEMPLATE, bos_tokenizer.bos_token, bos_tokenizer.eos_token
    records = [{"messages": CHAT}, {"text": "one"}, {"text": f"{bos}two{eos}"}, {"text": "three \ud83d"}]
    assert decode_records(bos_tokenizer, tmp_path, records) == (
        f"{bos}user: {QUESTION}{eos}assistant: {ANSWER}{eos}{bos}one{eos}{bos}two{eos}{bos}three \ufffd"
    )


def test_restrictive_templates(bos_tokenizer, tmp_path):
    bos_tokenizer.chat_template = (
        "{% if messages[0].role != 'user' %}{{ raise_exception('the first role must be user') }}{% endif %}"
        "{% for m in messages %}[{% for part in m.content if part.text %}{{ part.text }}{% endfor %}]{% endfor %}"
    )
    records = [{"messages": CHAT[1:]}, {"messages": [SYSTEM, *CHAT]}]
    assert decode_records(bos_tokenizer, tmp_path, records) == f"[Be brief.\n\n{QUESTION}][{ANSWER}]"
    with pytest.raises(qm.QuantmillError, match=r"rejects 2 of 3 chats .* the first role must be user"):
        decode_records(bos_tokenizer, tmp_path, [records[0], *records])


def test_chat_with_a_role_that_the_template_skips_is_rejected(bos_tokenizer, tmp_path):
    bos_tokenizer.chat_template = (
        "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(qm.QuantmillError, match=r"omits a message .*\['customer', 'assistant'\]"):
        decode_records(bos_tokenizer, tmp_path, [{"messages": [CHAT[0] | {"role": "customer"}, CHAT[1]]}])


def test_model_without_chat_template(bos_tokenizer, tmp_path):
    bos_tokenizer.chat_template, bos, eos = None, bos_tokenizer.bos_token, bos_tokenizer.eos_token
    assert decode_records(bos_tokenizer, tmp_path, [{"prompt": "a", "completion": "b"}]) == f"{bos}a\n\nb"
    with pytest.raises(qm.QuantmillError, match=r"no chat template.*--calibration-field messages\.content"):
        decode_records(bos_tokenizer, tmp_path, [{"messages": CHAT}])
    actual = decode_records(bos_tokenizer, tmp_path, [{"messages": CHAT}], field="messages.content")
    assert actual == f"{bos}{QUESTION}{eos}{bos}{ANSWER}"


@pytest.mark.parametrize("name", ["lines.jsonl", "wrapped.json", "comma.csv", "table.parquet", "stream.arrow"])
def test_unclear_fields_are_listed(tokenizer, tmp_path, name):
    content = ENCODERS[name]([{"title": "A title", "review": QUESTION}] * 2)
    for field, message in ((None, "Specify --calibration-field NAME"), ("reveiw", "lacks the field 'reveiw'")):
        with pytest.raises(qm.QuantmillError, match="its fields are 'title', 'review'") as error:
            read_sequences(tokenizer, write_dataset(tmp_path, name, content, field=field), 1, 4)
        assert message in str(error.value)
    rows = read_sequences(tokenizer, write_dataset(tmp_path, name, content, field="review"), 1, 4)
    assert rows.tolist() == [tokenizer(QUESTION).input_ids[:4]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b",}\n', r"a\.jsonl \(line 2\) is not valid JSON"),
        ("a.json", b'[{"text": "a"}, {"text": "b"', "not valid UTF-8 JSON after 1 records"),
        ("a.jsonl", b'{"text": 5}', "field 'text' .* must be a string or a list of messages"),
        ("a.jsonl", b'{"messages": [{"speaker": "a"}]}', "with `role` and `content`, got .*speaker"),
        ("a.jsonl", b'{"body": "a", "code": "b"}', "its fields are 'body', 'code'"),
        ("a.jsonl", b"", "fewer than two tokens"),
        ("a.csv", b"text,id\nwell, well,1\n", r"\(line 2\) has 3 cells, but the header has 2"),
        ("a.csv", b"review,kind\nGood,code\nBad,prose\n", "its fields are 'review', 'kind'"),
        ("a.csv", "text\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.csv", "text\na".encode("utf-16"), "not UTF-8"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "cannot read .*Parquet"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 9, mtime=0)[:-9], "cannot read .*ended before"),
        ("a.zip", compress_zip(b"text", "a.csv", "b.csv"), "archive of 2 files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_are_rejected(tokenizer, tmp_path, name, content, message):
    with pytest.raises(qm.QuantmillError, match=message):
        read_sequences(tokenizer, write_dataset(tmp_path, name, content), 2, 16)


def test_plan_rejects_unclear_fields_and_pipes(llama, tmp_path):
    write_files(tmp_path, {"a.jsonl": {"title": "a", "review": "b"}})
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("a.jsonl", "its fields are 'title', 'review'"), ("pipe", "not a regular file")):
        with pytest.raises(qm.QuantmillError, match=message):
            plan_checkpoint(llama, method="calibrated", calibration=tmp_path / name)


def test_missing_library_names_the_extra(tokenizer, tmp_path, monkeypatch):
    dataset = write_dataset(tmp_path, "a.parquet", encode_parquet([{"text": QUESTION}]))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(qm.QuantmillError, match="its extra `datasets`"):
        read_first_tokens(tokenizer, dataset, 9)


def count_bytes_read():
    with open("/proc/self/io") as counters:  # noqa: PTH123
        return int(counters.readline().split()[1])


@pytest.mark.parametrize(
    ("name", "encode", "is_seekable"),
    [
        ("a.jsonl", encode_json_lines, True),
        ("a.parquet", lambda records: encode_parquet(records, row_group_size=500, compression=None), True),
        pytest.param("a.csv", encode_csv, False, marks=pytest.mark.full),
        pytest.param("a.json", lambda records: json.dumps(records).encode(), False, marks=pytest.mark.full),
    ],
)
def test_large_files_are_sampled_by_seed_and_read_in_part(tokenizer, tmp_path, name, encode, is_seekable):
    words = ["red", "green", "blue", "black"]
    records = [{"text": f"{word} {index}", "url": "x" * 500} for word in words for index in range(10_000)]
    dataset = write_dataset(tmp_path, name, encode(records))
    rows, start_bytes = read_sequences(tokenizer, dataset, 8, 16), count_bytes_read()
    assert torch.equal(rows, read_sequences(tokenizer, dataset, 8, 16))
    assert count_bytes_read() - start_bytes < 8_000_000
    assert not torch.equal(rows, read_sequences(tokenizer, dataset, 8, 16, seed=1))
    assert [word for word in words if word in tokenizer.decode(rows.flatten())] == (words if is_seekable else ["red"])


def test_long_documents_share_the_sample_and_are_used_fully_if_needed(tokenizer, tmp_path):
    dataset = write_dataset(tmp_path, "a.jsonl", encode_json_lines({"text": word * 6000} for word in (" red", " blue")))
    text = tokenizer.decode(read_sequences(tokenizer, dataset, 16, 256).flatten())
    assert min(text.count("red"), text.count("blue")) > 2000
    assert read_sequences(tokenizer, dataset, 40, 256).shape == (40, 256)


def test_compressed_text_and_pipes(tokenizer, tmp_path):
    expected = tokenizer(ANSWER).input_ids
    dataset = write_dataset(tmp_path, "a.txt.gz", gzip.compress(ANSWER.encode()))
    assert read_sequences(tokenizer, dataset, 4, 100).tolist() == [expected]
    os.mkfifo(pipe := tmp_path / "pipe")
    for content in (ANSWER.encode(), gzip.compress(encode_json_lines([{"text": ANSWER}]))):
        threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
        assert read_first_tokens(tokenizer, pipe, 100).tolist() == expected


def test_identity_of_small_and_large_files(tmp_path):
    path = tmp_path / "a.txt"
    assert write_dataset(tmp_path, "a.txt", b"abc").identity == f"SHA-256 {hashlib.sha256(b'abc').hexdigest()}"
    os.truncate(path, 1 << 36)
    identity, inputs = open_dataset(path).identity, open_dataset(path).get_fingerprint_inputs()
    os.utime(path, (1, 1))
    assert identity.startswith("sampled SHA-256")
    assert (open_dataset(path).identity, open_dataset(path).get_fingerprint_inputs() != inputs) == (identity, True)


def test_directory_selects_split_and_runs_no_script(tokenizer, tmp_path):
    script = f"open({str(tmp_path / 'executed')!r}, 'w')"
    files = {f"data/{name}.jsonl": {"text": f"from {name}"} for name in ("train-0", "train-1", "test-0")}
    write_files(tmp_path / "corpus", files | {"corpus.py": script})
    write_files(tmp_path / "script", {"script.py": script})
    text = tokenizer.decode(read_sequences(tokenizer, open_dataset(tmp_path / "corpus"), 1, 99)[0])
    assert sorted(text.split(tokenizer.eos_token)) == ["from train-0", "from train-1"]
    assert [path.name for path in open_dataset(tmp_path / "corpus", split="test").files] == ["test-0.jsonl"]
    with pytest.raises(qm.QuantmillError, match="no split 'dev'; its splits for --calibration-split are: train, test"):
        open_dataset(tmp_path / "corpus", split="dev")
    with pytest.raises(qm.QuantmillError, match="scripts are never run"):
        open_dataset(tmp_path / "script")
    assert not (tmp_path / "executed").exists()


def test_directory_from_save_to_disk(tokenizer, tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list([{"text": f"from {name}"}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert tokenizer.decode(read_first_tokens(tokenizer, open_dataset(tmp_path), 99)) == "from train"


@pytest.mark.parametrize("pattern", ["../outside.jsonl", "{}/outside.jsonl", "file://{}/outside.jsonl"])
def test_card_cannot_refer_to_other_locations(tmp_path, pattern):
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {pattern.format(tmp_path)}\n---\n"
    write_files(tmp_path, {"outside.jsonl": {"text": "private"}, "corpus/README.md": card})
    with pytest.raises(qm.QuantmillError, match="outside the data set"):
        open_dataset(tmp_path / "corpus")
