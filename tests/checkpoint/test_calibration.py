"""Tests of method="calibrated" and of `evaluate`."""

import hashlib
import json

import pytest
import torch
import transformers

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, evaluate, plan_checkpoint, quantize_checkpoint
from quantmill.checkpoint.evaluation import DEFAULT_TEXT
from quantmill.formats.presets import PRESETS

from tests.support.architectures import save_tiny_model
from tests.support.helpers import mark_full_except
from tests.support.models import (
    copy_tokenizer,
    load_strict,
    save_llama,
)
from tests.support.processes import run_command


@pytest.fixture(scope="module")
def model_with_tokenizer(tmp_path_factory):
    """The weights are large enough to affect the predictions."""
    directory = save_llama(
        tmp_path_factory.mktemp("with-tokenizer"),
        max_position_embeddings=32,
        initializer_range=0.1,
        vocab_size=49152,
        hidden_size=96,
        intermediate_size=128,
    )
    return copy_tokenizer(directory)


@pytest.mark.parametrize("preset", mark_full_except(["nvfp4"], PRESETS))
def test_calibration_file_gives_lower_divergence_than_search(model_with_tokenizer, tmp_path, preset):
    progress_updates = []
    options = {
        "method": "calibrated",
        "calibration": DEFAULT_TEXT,
        "calibration_tokens": 1536,
        "progress": lambda *state: progress_updates.append(state),
    }
    report = quantize_checkpoint(model_with_tokenizer, tmp_path / "calibrated", preset, **options)
    assert not any("fell_back" in entry for entry in report["tensors"].values())
    assert progress_updates == sorted(progress_updates)
    # At least one update for each of the four inputs of both blocks. 8-bit schemes have no backward pass.
    assert len({done for done, _ in progress_updates if done < progress_updates[-1][1] * 0.95}) >= 8
    assert DEFAULT_TEXT.name not in (tmp_path / "calibrated/quantmill.json").read_text()
    load_strict(tmp_path / "calibrated")
    assert quantize_checkpoint(model_with_tokenizer, tmp_path / "search", preset)["method"] == "search"
    calibrated, search = (
        evaluate(model_with_tokenizer, tmp_path / name, max_tokens=400)["kl_divergence"]["mean"]
        for name in ("calibrated", "search")
    )
    assert calibrated < search


def test_a_service_calibrates_on_an_uploaded_text(model_with_tokenizer, service, tmp_path):
    options = ["--method", "calibrated", "--calibration", DEFAULT_TEXT, "--json"]
    options += ["--calibration-tokens", "256", "--sequence-length", "16"]
    result = run_command("quantize", model_with_tokenizer, tmp_path / "out", "--url", service.base_url, *options)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    checksum = hashlib.sha256(DEFAULT_TEXT.read_bytes()).hexdigest()
    assert (report["method"], report["calibration"]) == ("calibrated", f"SHA-256 {checksum}")
    assert report["notes"][0].startswith("calibrating on 15 sequences of 16 tokens")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": "text"}, "require --method calibrated"),
        ({"calibration_tokens": 512}, "calibration_tokens requires --method calibrated"),
        ({"sequence_length": 16}, "sequence_length requires --method calibrated"),
        ({"method": "calibrated", "calibration_tokens": 8, "sequence_length": 16}, "exceeds calibration_tokens"),
        ({"method": "calibrated", "sequence_length": 33}, "context length is 32"),
        ({"method": "calibrated", "ray": "local"}, "runs on one machine"),
        ({"method": "calibrated", "calibration": "absent"}, "No such file"),
        ({"method": "calibrated", "calibration": "latin"}, "not UTF-8"),
        ({"method": "calibrated", "calibration": "empty"}, "fewer than two tokens"),
    ],
)
def test_invalid_options_leave_no_output(model_with_tokenizer, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin").write_bytes(b"caf\xe9")
    (tmp_path / "empty").write_text("", encoding="utf-8-sig")
    with pytest.raises(qm.QuantmillError, match=message):
        quantize_checkpoint(model_with_tokenizer, "out", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "latin"]


def test_non_causal_models_are_rejected(tmp_path):
    source = save_tiny_model("bert", tmp_path / "in")
    for call in (lambda: plan_checkpoint(source, method="calibrated"), lambda: evaluate(source, source)):
        with pytest.raises(qm.QuantmillError, match="causal language model"):
            call()


def test_evaluation_matches_torch_losses(model_with_tokenizer, tmp_path):
    quantize_checkpoint(model_with_tokenizer, tmp_path / "q", "int4,block=32")
    (tmp_path / "text").write_text("One short line of text, which fits a single window.")
    report = json.loads(
        run_command("evaluate", model_with_tokenizer, tmp_path / "q", "--text", tmp_path / "text", "--json").stdout
    )
    dequantize_checkpoint(tmp_path / "q", tmp_path / "dequantized", dtype="float32")
    tokens = transformers.AutoTokenizer.from_pretrained(model_with_tokenizer)(
        (tmp_path / "text").read_text(), return_tensors="pt"
    ).input_ids
    original_output, quantized_output = (
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)(tokens, labels=tokens)
        for path in (model_with_tokenizer, tmp_path / "dequantized")
    )
    log_probabilities = [output.logits[0, :-1].log_softmax(dim=-1) for output in (quantized_output, original_output)]
    divergence = torch.nn.functional.kl_div(*log_probabilities, log_target=True, reduction="batchmean").item()
    assert report["kl_divergence"] == {"mean": pytest.approx(divergence, rel=1e-3), "standard_error": None}
    assert report["quantized_perplexity"]["mean"] == pytest.approx(quantized_output.loss.exp().item(), rel=1e-3)
    assert report["top1_agreement"]["mean"] == pytest.approx(
        (log_probabilities[0].argmax(-1) == log_probabilities[1].argmax(-1)).float().mean().item()
    )


def test_evaluation_of_identical_models_gives_zero_divergence(model_with_tokenizer):
    report = evaluate(model_with_tokenizer, model_with_tokenizer, max_tokens=200)
    assert (report["tokens"], report["kl_divergence"], report["top1_agreement"]["mean"]) == (
        199,
        {"mean": 0, "standard_error": 0},
        1,
    )
    assert report["original_perplexity"]["standard_error"] > 0
