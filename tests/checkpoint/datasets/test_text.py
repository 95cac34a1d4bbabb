"""Calibration and evaluation read only the parts of a text file that they use."""

import os

import pytest

import quantmill as qm
from quantmill.checkpoint.evaluation import DEFAULT_TEXT
from quantmill.checkpoint.modeling.pretrained import load_tokenizer
from quantmill.checkpoint.modeling.tokenization import read_first_tokens, read_sequences
from quantmill.checkpoint.sources.source import open_source

from tests.support.models import SMOLLM_ID


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(open_source(SMOLLM_ID))


@pytest.mark.parametrize(
    "text", [DEFAULT_TEXT.read_text(), "量子化\r\n🙂" * 900, (" " * 40 + "internationalization") * 900]
)
@pytest.mark.parametrize("token_count", [2, 333, 10**12])
def test_first_tokens_match_full_file_tokenization(tokenizer, tmp_path, text, token_count):
    (tmp_path / "text").write_bytes(text.encode("utf-8-sig"))
    expected = tokenizer((tmp_path / "text").read_text("utf-8-sig"), verbose=False).input_ids[:token_count]
    assert read_first_tokens(tokenizer, tmp_path / "text", token_count).tolist() == expected


def test_only_the_file_prefix_is_read(tokenizer, tmp_path):
    (tmp_path / "text").write_bytes(DEFAULT_TEXT.read_bytes() + b"\xff")
    os.truncate(tmp_path / "text", 1 << 36)
    assert len(read_first_tokens(tokenizer, tmp_path / "text", 500)) == 500
    with pytest.raises(qm.QuantmillError, match=f"not UTF-8 text .at byte {DEFAULT_TEXT.stat().st_size}"):
        read_first_tokens(tokenizer, tmp_path / "text", 5000)


def test_calibration_windows_cover_a_large_file_without_tokenizing_it(tokenizer, tmp_path):
    def tokenize_text(text, **options):
        text_lengths.append(len(text))
        return tokenizer(text, **options)

    text_lengths, words = [], ["red", "green", "blue", "青"]
    (tmp_path / "text").write_text("".join(f" {word}" * (2_000_000 // len(f" {word}".encode())) for word in words))
    windows = read_sequences(tokenize_text, tmp_path / "text", 8, 32)
    assert windows.shape == (8, 32)
    assert [tokenizer.decode(window).split()[2] for window in windows] == [word for word in words for _ in range(2)]
    assert sum(text_lengths) < 50_000
