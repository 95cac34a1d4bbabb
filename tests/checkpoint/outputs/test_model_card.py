"""The model card of an output."""

import shutil

import pytest
from huggingface_hub import ModelCard

from quantmill.checkpoint import dequantize_checkpoint, inspect_checkpoint, quantize_checkpoint
from quantmill.checkpoint.publishing.card_metadata import parse_card, select_valid_metadata

from tests.checkpoint.outputs.card_code import run_card_code
from tests.support.models import compute_logits, compute_relative_error, copy_model, load_strict, write_files

TERMS = "# Original\n\nBy the Example Lab. Use is subject to these terms."
SOURCE_CARD = f"""---
license: other
license_name: example-terms
language: [en, no]
base_model: /home/alice/base
base_model_relation: finetune
library_name: transformers.js
extra_gated_prompt: Accept the terms.
tags: [chat, onnx, OpenVINO, tf, jax, fp16, hf-asr-leaderboard]
model-index: [{{name: invalid}}]
---
{TERMS}
"""
VALID_METADATA = {
    "license": "other",
    "license_name": "example-terms",
    "language": ["en", "no"],
    "library_name": "transformers",
    "extra_gated_prompt": "Accept the terms.",
    "tags": ["chat"],
}


@pytest.fixture
def source(llama, tmp_path):
    write_files(copy_model(llama, tmp_path / "in"), {"README.md": SOURCE_CARD})
    return tmp_path / "in"


def test_card_describes_the_output_and_keeps_the_terms_of_the_source(source, tmp_path):
    report = quantize_checkpoint(source, output := tmp_path / "out", "int8")
    card = ModelCard.load(output / "README.md")
    assert card.data.to_dict() == VALID_METADATA | {"tags": ["chat", "quantmill", "compressed-tensors"]}
    assert all(
        text in card.text for text in ("`int8`", f"{report['relative_error']:.2%}", report["worst_tensor"], TERMS)
    )
    assert str(tmp_path) not in card.content
    assert "README.md" in inspect_checkpoint(output, verify=True)["verified"]["checked"]


@pytest.mark.parametrize("output_format", ["compressed-tensors", "native"])
def test_card_code_loads_the_output_and_its_dequantized_copy(source, tmp_path, output_format):
    quantize_checkpoint(source, tmp_path / "out", "int8", format=output_format)
    dequantize_checkpoint(tmp_path / "out", tmp_path / "restored")
    expected = compute_logits(load_strict(source))
    for name in ("out", "restored"):
        assert compute_relative_error(compute_logits(run_card_code(tmp_path / name)), expected) < 0.03
    card = ModelCard.load(tmp_path / "restored/README.md")
    assert card.data.to_dict() == VALID_METADATA
    assert card.text.count(TERMS) == 1
    assert not any(text in card.text for text in ("quantized", "int8", "compressed-tensors"))


@pytest.mark.parametrize(
    "front_matter",
    [
        "a: [",
        "- a list",
        "1: 2",
        "self: 1",
        "to_dict: 1",
        "date: 2024-13-45",
        "a: !!python/name:os.system",
        "a: " + "[" * 900,
    ],
    ids=range(8),
)
def test_invalid_front_matter_becomes_text(front_matter):
    card = parse_card(f"---\n{front_matter}\nlicense: mit\n---\n{TERMS}".encode())
    assert card == ({"license": "mit"}, TERMS, f"{front_matter}\nlicense: mit")


@pytest.mark.parametrize(("tags", "expected"), [("chat", ["chat"]), ([["a"], {"b": 1}, 3, "c"], ["c"]), (None, [])])
def test_tags_are_normalized_to_strings(tags, expected):
    assert select_valid_metadata({"tags": tags}) == {"tags": expected}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_damaged_card_does_not_fail_the_job(llama, tmp_path, encoding):
    content = "---\r\nlicense: mit\r\nterms: [no resale\r\n---\r\n© Example Lab"
    (copy_model(llama, tmp_path / "in") / "readme.md").write_bytes(content.encode(encoding))
    quantize_checkpoint(tmp_path / "in", tmp_path / "out", "int8")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.license == "mit"
    assert "    terms: [no resale\n\n© Example Lab" in card.text
    assert [path.name for path in (tmp_path / "out").glob("*.md")] == ["README.md"]


def test_names_stay_text(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "`<img src=x>\n# [a](b)")
    quantize_checkpoint(source, tmp_path / "out", "int8")
    assert "\n# `??img src=x??# [a](b)` in `int8`\n" in (tmp_path / "out/README.md").read_text()


def test_card_is_no_more_readable_than_the_source_card(source, tmp_path):
    for path in source.iterdir():
        path.chmod(0o600 if path.name == "README.md" else 0o644)
    quantize_checkpoint(source, tmp_path / "out", "int8")
    assert (tmp_path / "out/README.md").stat().st_mode & 0o077 == 0


def test_card_code_loads_a_model_with_remote_code(llama, tmp_path, monkeypatch):
    auto_map = {"AutoModel": "modeling_x.Body", "AutoModelForCausalLM": "modeling_x.Custom"}
    source = copy_model(llama, tmp_path / "in", architectures=["Custom"], auto_map=auto_map)
    write_files(
        source, {"modeling_x.py": "from transformers import LlamaForCausalLM\nclass Custom(LlamaForCausalLM): ..."}
    )
    quantize_checkpoint(source, tmp_path / "out", "int8")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = run_card_code(tmp_path / "out")
    assert type(model).__name__ == "Custom"
    assert compute_relative_error(compute_logits(model), compute_logits(load_strict(llama))) < 0.03
