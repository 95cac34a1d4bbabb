"""After a kill, an interruption or a full disk, a job resumes to the same bytes and exposes no partial output."""

import os
import resource
import signal
import subprocess
import sys
from collections import namedtuple
from contextlib import contextmanager

import pytest
import torch

import quantmill as qm
from quantmill.checkpoint import inspect_checkpoint, quantize_checkpoint
from quantmill.checkpoint.streaming.fingerprints import compute_file_fingerprint

from tests.support.models import assert_rejected, copy_model, read_weight_files, save_llama, snapshot_directory
from tests.support.processes import COMMAND, wait_until

JOB_OPTIONS = {"scheme": "nvfp4", "shard_bytes": 60_000}


@pytest.fixture(scope="module")
def expected_weights(llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("expected_weights") / "out"
    quantize_checkpoint(llama, output, **JOB_OPTIONS)
    return read_weight_files(output)


def interrupt_job(source, output, fraction=0.85, **options):
    def raise_interrupt(done, total):
        if done > fraction * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(source, output, progress=raise_interrupt, **JOB_OPTIONS | options)


def list_finished_shards(output):
    return sorted(output.with_name(f".{output.name}.partial").glob("new/*.safetensors"))


@pytest.mark.parametrize("fraction", [0.25, 0.6, 0.9])
def test_rerun_resumes_from_finished_shards(llama, expected_weights, tmp_path, fraction):
    output, progress_calls = tmp_path / "out", []
    interrupt_job(llama, output, fraction)
    assert not output.exists()
    finished_shards = {file.name: file.stat().st_mtime_ns for file in list_finished_shards(output)}
    assert bool(finished_shards) == (fraction > 0.5)
    report = quantize_checkpoint(
        llama, output, backend="reference", progress=lambda *state: progress_calls.append(state), **JOB_OPTIONS
    )
    assert read_weight_files(output) == expected_weights
    assert report["resumed_shards"] == len(finished_shards)
    assert {name: (output / name).stat().st_mtime_ns for name in finished_shards} == finished_shards
    assert 0 < progress_calls[0][0] <= fraction * report["source_bytes"]
    assert sum("relative_error" in tensor for tensor in report["tensors"].values()) == 14
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.ray
def test_unreachable_cluster_preserves_finished_shards(llama, tmp_path):
    interrupt_job(llama, tmp_path / "out")
    finished_shards = list_finished_shards(tmp_path / "out")
    with pytest.raises(qm.QuantmillError, match="it has no host and port"):
        quantize_checkpoint(llama, tmp_path / "out", ray="misspelt", **JOB_OPTIONS)
    assert quantize_checkpoint(llama, tmp_path / "out", **JOB_OPTIONS)["resumed_shards"] == len(finished_shards) > 0


def test_corrupted_shard_or_record_is_recomputed(llama, expected_weights, tmp_path):
    interrupt_job(llama, tmp_path / "out")
    first, second, *others = list_finished_shards(tmp_path / "out")
    first.write_bytes(first.read_bytes()[:-4] + b"rot!")
    next(tmp_path.rglob(f"{second.name}.json")).write_text('{"sha')
    assert quantize_checkpoint(llama, tmp_path / "out", **JOB_OPTIONS)["resumed_shards"] == len(others)
    assert read_weight_files(tmp_path / "out") == expected_weights


@pytest.mark.parametrize("change", ["weights", {"scheme": "mxfp4"}, {"keep": ["*.1.mlp"]}, {"shard_bytes": 90_000}])
def test_changed_source_or_option_restarts_job(llama, tmp_path, change):
    source = copy_model(llama, tmp_path / "in")
    interrupt_job(source, tmp_path / "out")
    if change == "weights":
        file, change = source / "model.safetensors", {}
        before = file.stat()
        with file.open("r+b") as opened:
            opened.seek(100_000)
            opened.write(bytes(64))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    report = quantize_checkpoint(source, tmp_path / "out", **JOB_OPTIONS | change)
    assert (report["resumed_shards"], "started over" in report["notes"][-1]) == (0, True)
    quantize_checkpoint(source, tmp_path / "fresh", **JOB_OPTIONS | change)
    assert read_weight_files(tmp_path / "out") == read_weight_files(tmp_path / "fresh")


def test_job_resumes_after_source_inode_metadata_changes(llama, expected_weights, tmp_path):
    source = copy_model(llama, tmp_path / "in")
    interrupt_job(source, tmp_path / "out")
    shard_count = len(list_finished_shards(tmp_path / "out"))
    (source / "model.safetensors").chmod(0o400)
    (tmp_path / "backup").hardlink_to(source / "model.safetensors")
    assert quantize_checkpoint(source, tmp_path / "out", **JOB_OPTIONS)["resumed_shards"] == shard_count > 0
    assert read_weight_files(tmp_path / "out") == expected_weights


def test_large_file_fingerprint_detects_new_content_with_same_mtime(tmp_path):
    fingerprints = set()
    for content in (bytes(20 << 20), bytes(19 << 20) + b"\1" * (1 << 20)):
        (tmp_path / "file").write_bytes(content)
        os.utime(tmp_path / "file", (1, 1))
        fingerprints.add(compute_file_fingerprint(tmp_path / "file"))
    assert len(fingerprints) == 2


def test_source_modified_during_run_is_rejected(llama, tmp_path):
    source = copy_model(llama, tmp_path / "in")
    with pytest.raises(qm.QuantmillError, match="changed while it was being read"):
        quantize_checkpoint(
            source, tmp_path / "out", progress=lambda *_: os.utime(source / "model.safetensors", (1, 1))
        )
    assert list(tmp_path.iterdir()) == [source]


@contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield lambda new_size: resource.setrlimit(resource.RLIMIT_FSIZE, (new_size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_full_disk_preserves_previous_output_and_finished_shards(llama, expected_weights, tmp_path):
    output = tmp_path / "out"
    quantize_checkpoint(llama, output)
    previous_contents = snapshot_directory(output)
    with (
        limit_file_size(1 << 40) as limit,
        pytest.raises(qm.QuantmillError, match=r"cannot write .*out: .*Free some disk space"),
    ):
        quantize_checkpoint(
            llama,
            output,
            overwrite=True,
            progress=lambda done, total: done > 0.8 * total and limit(9000),
            **JOB_OPTIONS,
        )
    assert snapshot_directory(output) == previous_contents
    assert quantize_checkpoint(llama, output, overwrite=True, **JOB_OPTIONS)["resumed_shards"] > 0
    assert read_weight_files(output) == expected_weights


def test_preflight_reports_insufficient_disk_space_with_other_problems(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(100_000))
    message = r"(?s)'absent' matches no tensor.*does not divide 192.*the disk of .* has 100\.0 kB free"
    assert_rejected(message, tmp_path, llama, tmp_path / "out", "int4,block=128", keep=["absent"])


def test_kill_between_renames_preserves_previous_output(llama, tmp_path):
    output = tmp_path / "out"
    quantize_checkpoint(llama, output)
    previous_contents = snapshot_directory(output)
    interrupt_job(llama, output, overwrite=True)
    output.rename(tmp_path / ".out.partial/old")
    with pytest.raises(qm.QuantmillError, match="pass --overwrite"):
        quantize_checkpoint(llama, output, **JOB_OPTIONS)
    assert snapshot_directory(output) == previous_contents


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)])
def test_same_command_resumes_killed_job(tmp_path, signal_number):
    source, output = save_llama(tmp_path / "in", num_hidden_layers=24), tmp_path / "out"
    command = [COMMAND, "quantize", source, output, "--scheme", "nvfp4", "--shard-size", "20kB"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: len(list_finished_shards(output)) > 2)
        process.send_signal(signal_number)
    assert not output.exists()
    assert "shards were finished earlier" in subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    quantize_checkpoint(source, tmp_path / "fresh", "nvfp4", shard_bytes=20_000)
    assert read_weight_files(output) == read_weight_files(tmp_path / "fresh")


# Each forked run kills itself just before its nth change to the file system, so every kill point is covered.
KILLED_RUNS_SCRIPT = """
import os, signal, sys
from quantmill.checkpoint import quantize_checkpoint
source, directory = sys.argv[1:]
def run_killed_job(kill_point):
    if not os.fork():
        changes = iter(range(10**9))
        def kill_before_change(event, arguments):
            writes = event == "open" and arguments[2] & os.O_CREAT
            is_change = writes or event in ("os.rename", "os.mkdir", "os.rmdir")
            if is_change and directory in str(arguments[0]) and next(changes) == kill_point:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill_before_change)
        quantize_checkpoint(source, f"{directory}/{kill_point}", "nvfp4", shard_bytes=60_000, backend="reference")
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])
kill_point = 0
while run_killed_job(kill_point) == -signal.SIGKILL:
    kill_point += 1
"""


@pytest.mark.full
def test_job_resumes_after_kill_before_each_file_system_change(llama, expected_weights, tmp_path):
    before = snapshot_directory(llama)
    subprocess.run([sys.executable, "-c", KILLED_RUNS_SCRIPT, llama, tmp_path], check=True)
    kill_point_count = max(int(path.name) for path in tmp_path.glob("[0-9]*"))
    assert kill_point_count >= 20
    for output in (tmp_path / str(kill_point) for kill_point in range(kill_point_count + 1)):
        if not output.exists():
            quantize_checkpoint(llama, output, **JOB_OPTIONS)
        assert inspect_checkpoint(output, verify=True)["verified"]["added"] == []
        assert read_weight_files(output) == expected_weights
    assert snapshot_directory(llama) == before


def test_disk_estimate_includes_calibration_files(llama, tmp_path, monkeypatch):
    report = quantize_checkpoint(llama, tmp_path / "out", dry_run=True)
    quantized_bytes = sum(tensor["bytes"] for tensor in report["tensors"].values() if tensor["quantized"])

    def run_dry_run(free_bytes, method):
        monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(free_bytes))
        quantize_checkpoint(llama, tmp_path / "out", method=method, dry_run=True)

    run_dry_run(report["output_bytes"] + quantized_bytes, "search")
    # The gradient covariances take 2 MB, and the blocks' inputs in the backward pass 3.1 MB.
    run_dry_run(report["output_bytes"] + quantized_bytes + 6_000_000, "calibrated")
    with pytest.raises(qm.QuantmillError, match="the output needs"):
        run_dry_run(report["output_bytes"] + quantized_bytes + 5_000_000, "calibrated")


def raise_gpu_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("allocate", [lambda: bytes(1 << 60), lambda: torch.empty(1 << 58), raise_gpu_out_of_memory])
def test_out_of_memory_preserves_finished_shards(llama, expected_weights, tmp_path, allocate):
    with pytest.raises(qm.QuantmillError, match=r"out of (GPU )?memory.*resumes from .*\.out\.partial"):
        quantize_checkpoint(
            llama, tmp_path / "out", progress=lambda done, total: done > 0.85 * total and allocate(), **JOB_OPTIONS
        )
    finished_shards = list_finished_shards(tmp_path / "out")
    assert quantize_checkpoint(llama, tmp_path / "out", **JOB_OPTIONS)["resumed_shards"] == len(finished_shards) > 0
    assert read_weight_files(tmp_path / "out") == expected_weights


def test_read_error_preserves_finished_shards(llama, expected_weights, tmp_path):
    source = copy_model(llama, tmp_path / "in")

    def move_source(done, total):
        if done > 0.6 * total and source.exists():
            source.rename(tmp_path / "away")

    with pytest.raises(qm.QuantmillError, match=r"cannot read .*model\.safetensors.*resumes from"):
        quantize_checkpoint(source, tmp_path / "out", progress=move_source, **JOB_OPTIONS)
    (tmp_path / "away").rename(source)
    finished_shards = list_finished_shards(tmp_path / "out")
    assert quantize_checkpoint(source, tmp_path / "out", **JOB_OPTIONS)["resumed_shards"] == len(finished_shards) > 0
    assert read_weight_files(tmp_path / "out") == expected_weights


def test_truncated_source_error_has_no_resume_hint(llama, tmp_path):
    source = copy_model(llama, tmp_path / "in")

    def truncate_source(done, total):
        if done > 0.6 * total:
            os.truncate(source / "model.safetensors", 8)

    with pytest.raises(qm.QuantmillError, match=r"was truncated while it was being read$"):
        quantize_checkpoint(source, tmp_path / "out", progress=truncate_source, **JOB_OPTIONS)
    assert list(tmp_path.iterdir()) == [source]


def test_publish_rejection_preserves_all_shards(llama, expected_weights, tmp_path):
    output, notes = tmp_path / "out", tmp_path / "out/notes.txt"
    quantize_checkpoint(llama, output)
    with pytest.raises(qm.QuantmillError, match=r"notes\.txt was not written by quantmill.*resumes from"):
        quantize_checkpoint(llama, output, overwrite=True, progress=lambda *_: notes.touch(), **JOB_OPTIONS)
    notes.unlink()
    report = quantize_checkpoint(llama, output, overwrite=True, **JOB_OPTIONS)
    assert report["resumed_shards"] == len(report["shards"])
    assert read_weight_files(output) == expected_weights
