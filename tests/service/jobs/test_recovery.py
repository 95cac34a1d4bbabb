"""Tests file retention and removal after SIGKILL, a DELETE request or Ctrl-C."""

import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import quantmill as qm
from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.publishing.manifest import verify_files
from quantmill.checkpoint.storage.staging import StagingDirectory
from quantmill.cli.remote import client, file_transfer
from quantmill.service.jobs.execution import scheduler
from quantmill.service.jobs.execution.retention import remove_expired_data
from quantmill.service.jobs.manager import JobManager
from quantmill.service.jobs.schemas import JobRequest
from quantmill.service.jobs.storage.records import State
from quantmill.service.settings import Settings

from tests.support.models import copy_model, read_weight_files
from tests.support.processes import start_service, wait_until
from tests.support.service_helpers import (
    BODY,
    SLOW_JOB_OPTIONS,
    get_job_pid,
    get_log_entries,
    get_metric,
    submit_job,
    wait_until_progress,
    wait_until_state,
)

pytest_plugins = ["tests.support.service_fixtures"]


@pytest.fixture(scope="module")
def server(large_llama):
    with start_service(model_roots=large_llama.parent, ready=False) as service:
        yield service


def kill_job(service, job_id):
    wait_until_progress(service, job_id, 0.3)
    os.kill(get_job_pid(service, job_id), signal.SIGKILL)
    return wait_until_state(service, job_id, "failed")


def add_succeeded_job(job_manager, **fields):
    """Runs the job in this process."""
    record = job_manager.submit_job(JobRequest(source="w.safetensors", **fields), None)
    job_manager.record_success(
        record,
        quantize_checkpoint(
            job_manager.path_policy.data_directory / record.source,
            job_manager.path_policy.data_directory / record.output,
        ),
    )
    return record.id, job_manager.path_policy.data_directory / record.output


def test_named_output_is_removed_only_with_delete_output(tmp_path):
    (tmp_path / "w.safetensors").write_bytes(BODY)
    job_manager = JobManager(Settings(data_dir=tmp_path))
    outputs = [None, "deleted/", "outputs/named/", "expired/", None]
    job_ids, paths = zip(*(add_succeeded_job(job_manager, output=output) for output in outputs), strict=True)
    job_manager.remove_job(job_ids[0])
    job_manager.remove_job(job_ids[1], delete_output=True)
    job_manager.remove_job(job_ids[2])
    remove_expired_data(job_manager, time.time() + 1)
    assert [path.exists() for path in paths] == [False, False, True, True, False]
    assert (job_manager.store.count_jobs_by_state().total(), job_manager.quota.used_bytes) == (0, 0)


@pytest.mark.full
def test_retry_with_a_named_output_resumes_and_survives_delete(server, expected_weight_files):
    killed = kill_job(server, submit_job(server, "large", output="named", **SLOW_JOB_OPTIONS))
    wait_until_state(server, submit_job(server, "large", output="named", dry_run=True))
    retry_id = submit_job(server, "large", output="named", shard_bytes=SLOW_JOB_OPTIONS["shard_bytes"])
    assert server.delete(f"/v1/jobs/{killed['id']}").status_code == 204
    assert wait_until_state(server, retry_id)["report"]["resumed_shards"] > 0
    assert server.delete(f"/v1/jobs/{retry_id}").status_code == 204
    assert read_weight_files(server.data_directory / "named") == expected_weight_files


def test_same_command_resumes_a_killed_job_without_uploading_again(
    server, large_llama, expected_weight_files, tmp_path
):
    run_command = partial(
        client.run_remote_job, str(server.base_url), str(large_llama), str(tmp_path / "out"), SLOW_JOB_OPTIONS, False
    )
    stored_before = get_metric(server, "quantmill_storage_bytes")
    with ThreadPoolExecutor(1) as thread:
        first_run = thread.submit(run_command)
        (job,) = wait_until(lambda: server.get("/v1/jobs?state=running").json()["jobs"])
        assert kill_job(server, job["id"])["resumable"]
        with pytest.raises(qm.QuantmillError, match=r"signal 9.*The same command"):
            first_run.result()
    kept_files = [*server.data_directory.glob("uploads/**/*"), *server.data_directory.glob("outputs/.*.partial/**/*")]
    kept_bytes = sum(path.stat().st_size for path in kept_files if path.is_file())
    assert get_metric(server, "quantmill_storage_bytes") - stored_before == pytest.approx(kept_bytes, abs=20_000)
    upload_count = len(get_log_entries(server, method="PUT"))
    assert run_command()["resumed_shards"] > 0
    assert read_weight_files(tmp_path / "out") == expected_weight_files
    assert len(get_log_entries(server, method="PUT")) == upload_count
    assert not server.get(f"/v1/jobs/{job['id']}").json()["resumable"]
    assert not [*server.data_directory.glob("uploads/*"), *server.data_directory.glob("outputs/.*")]


@pytest.mark.parametrize(("progress_at_starts", "expected_start_count"), [((), 3), ((2, 3), 7)])
def test_job_fails_after_three_crashes_of_the_service_without_progress(
    tmp_path, progress_at_starts, expected_start_count
):
    (tmp_path / "w.safetensors").write_bytes(BODY)
    job_ids, states = [], []
    for start_index in range(expected_start_count + 1):
        job_manager = JobManager(Settings(data_dir=tmp_path))
        job_ids = job_ids or [job_manager.submit_job(JobRequest(source="w.safetensors"), None).id for _ in range(2)]
        with mock.patch.object(scheduler.JobAttempt, "start"):
            scheduler.Scheduler(job_manager, threading.Event())._schedule_jobs([])
        states.append([job_manager.get_job(job_id).state for job_id in job_ids])
        if start_index in progress_at_starts:
            records = (
                StagingDirectory(tmp_path / job_manager.get_job(job_ids[0]).output, False).records_directory
                / "fingerprint"
            )
            records.mkdir(parents=True, exist_ok=True)
            (records / f"{start_index}.json").write_text("{}")
        job_manager._lock_file.close()
    assert states == [[State.RUNNING, State.QUEUED]] * expected_start_count + [[State.FAILED, State.RUNNING]]
    failed = job_manager.get_job(job_ids[0])
    assert ("the service crashed 3 consecutive times" in failed.detail, failed.is_resumable) == (
        True,
        bool(progress_at_starts),
    )


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_interrupt_during_the_upload_removes_it(server, llama, tmp_path, interrupt):
    def upload_then_interrupt(*arguments):
        upload_file(*arguments)
        assert server.get("/v1/uploads").json()["uploads"]
        raise interrupt

    upload_file = file_transfer._upload_file
    with mock.patch.object(file_transfer, "_upload_file", upload_then_interrupt), pytest.raises(interrupt):
        client.run_remote_job(str(server.base_url), str(llama), str(tmp_path / "out"), {}, overwrite=False)
    assert server.get("/v1/uploads").json() == {"uploads": []}


def test_upload_of_an_interrupted_command_is_removed_when_its_job_ends(server, tmp_path):
    source, output = tmp_path / "w.safetensors", tmp_path / "q.safetensors"
    source.write_bytes(BODY)
    run_command = partial(client.run_remote_job, str(server.base_url), str(source), str(output), {}, overwrite=False)
    with mock.patch.object(client, "_wait_for_job", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run_command()
    job = wait_until_state(server, server.get("/v1/jobs").json()["jobs"][0]["id"])
    wait_until(lambda: server.get("/v1/uploads").json() == {"uploads": []}, 10)
    with mock.patch.object(file_transfer, "_upload_file", side_effect=AssertionError):
        assert run_command()["job"] == job["id"]


@pytest.mark.parametrize("run_count", [1, pytest.param(2, marks=pytest.mark.full)])
def test_curl_recipe_as_written(server, llama, tmp_path, run_count):
    manual = (Path(__file__).parents[3] / "docs/jobs.md").read_text()
    recipe = re.search(r"## With curl\n\n```sh\n(.*?)```", manual, re.DOTALL)[1]
    recipe = recipe.replace("http://127.0.0.1:8000", str(server.base_url))
    model, output = copy_model(llama, tmp_path / "my-model"), tmp_path / "my-model-int4"
    template = "additional_chat_templates/tool use [#1].jinja"
    for name in (template, "training_args.bin", "2_Dense/pytorch_model.bin", ".git/a/b/c/d/e/f"):
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).touch()
    (model / "modules.json").write_text('[{"path": "2_Dense"}]')
    for run_index in range(run_count):
        (model / template).write_text(f"run {run_index}")
        subprocess.run(["sh", "-c", recipe], cwd=tmp_path, env=os.environ | {"no_proxy": "*"}, check=True)
        assert (output / template).read_text() == f"run {run_index}"
        assert (output / "2_Dense/pytorch_model.bin").is_file()
        assert not output.stat().st_mode & 0o077
        assert verify_files(output)["added"] == []
    if run_count > 1:
        (model / "config.json").unlink()
        (model / "model.safetensors").unlink()
        result = subprocess.run(["sh", "-c", recipe], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (result.returncode != 0, "has no config.json" in result.stderr) == (True, True)
