"""The effort, the memory and the resumption of a calibration."""

import json
import subprocess
import sys
import threading
from unittest import mock

import pytest

import quantmill as qm
from quantmill.checkpoint import plan_checkpoint, quantize_checkpoint
from quantmill.checkpoint.calibration import fisher, layer_quantizer, self_calibration, stage
from quantmill.checkpoint.evaluation import DEFAULT_TEXT

from tests.support.helpers import mark_full_except
from tests.support.models import copy_model, copy_tokenizer, read_config, read_weight_files, save_llama, write_files

OPTIONS = {"method": "calibrated", "calibration_tokens": 256, "sequence_length": 8}


def interrupt_job(source, output, fraction, **options):
    def report_progress(done_bytes, total_bytes):
        if done_bytes > fraction * total_bytes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(source, output, progress=report_progress, **options)
    assert not any(thread.name.startswith("quantmill-calibration") for thread in threading.enumerate())


@pytest.fixture
def small_batches(monkeypatch):
    """Gives sampling four batches, and the backward pass three."""
    monkeypatch.setattr(self_calibration, "SAMPLING_BATCH_TOKENS", 64)
    monkeypatch.setattr("quantmill.checkpoint.calibration.requirements._GRADIENT_BATCH_TOKENS", 24)


@pytest.mark.usefixtures("small_batches")
def test_each_pass_resumes_with_identical_output(llama, tmp_path):
    options = OPTIONS | {"shard_bytes": 100_000}
    with (
        mock.patch.object(self_calibration, "_generate_batch", wraps=self_calibration._generate_batch) as sample,
        mock.patch.object(fisher, "sample_logit_gradients", wraps=fisher.sample_logit_gradients) as backward,
        mock.patch.object(
            layer_quantizer, "quantize_with_feedback", wraps=layer_quantizer.quantize_with_feedback
        ) as spy,
    ):
        # In sampling, in the backward pass, in the quantization pass, and while the shards are written.
        for fraction in (0.2, 0.4, 0.7, 0.99):
            interrupt_job(llama, tmp_path / "resumed", fraction, **options)
        assert quantize_checkpoint(llama, tmp_path / "resumed", **options)["resumed_shards"] > 0
    # Only the interrupted batches are repeated.
    assert (sample.call_count, backward.call_count, spy.call_count) == (4 + 1, 3 + 1, 14)
    for name, seed in (("fresh", 0), ("other", 1)):
        quantize_checkpoint(llama, tmp_path / name, seed=seed, **options)
    resumed, fresh, other = (read_weight_files(tmp_path / name) for name in ("resumed", "fresh", "other"))
    assert resumed == fresh != other


def modify_config(source, _stored_files):
    write_files(source, {"config.json": read_config(source) | {"rms_norm_eps": 0.01}})


def modify_tokenizer(source, _stored_files):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    write_files(source, {"tokenizer.json": tokenizer | {"model": tokenizer["model"] | {"merges": []}}})


def corrupt_stored_files(_source, stored_files):
    for index, file in enumerate(stored_files):
        if index % 3:
            file.write_bytes(file.read_bytes()[:-512] + bytes(512 * (index % 2)))


@pytest.mark.parametrize(
    "change", mark_full_except([corrupt_stored_files], [modify_config, modify_tokenizer, corrupt_stored_files])
)
def test_resumed_calibration_matches_a_fresh_run(llama, tmp_path, change):
    if change is modify_tokenizer:
        source = copy_tokenizer(save_llama(tmp_path / "in", vocab_size=49152))
        options = OPTIONS | {"calibration": DEFAULT_TEXT}
    else:
        source, options = copy_model(llama, tmp_path / "in"), OPTIONS
    interrupt_job(source, tmp_path / "resumed", 0.8, **options)
    stored_files = sorted(tmp_path.glob(".resumed.partial/**/*.safetensors"))
    assert len(stored_files) > 20
    change(source, stored_files)
    for name in ("resumed", "fresh"):
        quantize_checkpoint(source, tmp_path / name, **options)
    assert read_weight_files(tmp_path / "resumed") == read_weight_files(tmp_path / "fresh")


@pytest.mark.parametrize(("token_count", "sequence_length"), [(2, None), (3, 2), (100, 100)])
def test_smallest_efforts_work(llama, tmp_path, token_count, sequence_length):
    options = {"calibration_tokens": token_count, "sequence_length": sequence_length}
    report = quantize_checkpoint(llama, tmp_path / "out", method="calibrated", **options)
    assert report["notes"][0].startswith(f"calibrating on 1 sequences of {sequence_length or token_count} tokens")
    assert report["relative_error"] < 0.3


def test_plan_notes_memory_estimate_and_two_bit_warning(llama):
    assert "holds the whole model, which needs about" in plan_checkpoint(llama, method="calibrated").notes[0]
    assert "2-bit weights without calibration ruin a model" in plan_checkpoint(llama, "q2f,block=32").notes[0]


def test_plan_rejects_what_exceeds_the_memory(llama, tmp_path, monkeypatch):
    with pytest.raises(qm.QuantmillError, match=r"needs about .* but cpu has .*; lower --calibration-tokens"):
        plan_checkpoint(llama, method="calibrated", calibration_tokens=1 << 40, device="cpu")
    source, options = copy_tokenizer(copy_model(llama, tmp_path / "in")), OPTIONS
    monkeypatch.setattr(stage, "estimate_sampling_memory", lambda *_: 1 << 60)
    with pytest.raises(qm.QuantmillError, match="pass --calibration DATA"):
        plan_checkpoint(source, **options)
    assert "whole model" not in plan_checkpoint(source, calibration=DEFAULT_TEXT, **options).notes[0]


PEAK_MEMORY_SCRIPT = """
import re, sys
from quantmill.checkpoint import quantize_checkpoint
for source in sys.argv[2:]:
    quantize_checkpoint(source, source + "-q", method="calibrated", calibration=sys.argv[1], calibration_tokens=512)
    print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024)
"""


@pytest.mark.full
def test_peak_memory_is_independent_of_layer_count(tmp_path):
    sizes = {"vocab_size": 49152, "hidden_size": 768, "intermediate_size": 2048}
    sources = [copy_tokenizer(save_llama(tmp_path / str(n), num_hidden_layers=n, **sizes)) for n in (3, 30)]
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, DEFAULT_TEXT, *sources])
    shallow_peak_bytes, deep_peak_bytes = map(int, output.split())
    shallow_bytes, deep_bytes = ((source / "model.safetensors").stat().st_size for source in sources)
    assert deep_peak_bytes - shallow_peak_bytes < 0.3 * (deep_bytes - shallow_bytes)
