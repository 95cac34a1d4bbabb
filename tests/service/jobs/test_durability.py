"""After SIGKILL, SIGTERM or a full disk, every accepted job completes with the output of an uninterrupted run."""

import random
import resource
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from quantmill.checkpoint import quantize_checkpoint

from tests.support.models import copy_model, read_weight_files
from tests.support.processes import COMMAND, start_service, wait_until
from tests.support.service_helpers import (
    BODY,
    SLOW_JOB_OPTIONS,
    assert_problem,
    get_job_pid,
    get_log_entries,
    has_exited,
    send_partial_request,
    submit_job,
    wait_until_job_matches,
    wait_until_progress,
    wait_until_state,
)

pytest_plugins = ["tests.support.service_fixtures"]


@pytest.fixture
def service_factory(large_llama, tmp_path):
    return lambda **settings: start_service(data_dir=tmp_path, model_roots=large_llama.parent, **settings)


def _kill_service(service):
    service.process.kill()
    service.process.wait()


def _is_waiting_for_disk_space(job):
    return job["state"] == "queued" and "when the disk has free space" in (job["detail"] or "")


def test_jobs_survive_sigkill_and_sigterm_and_partial_upload_is_discarded(
    service_factory, expected_weight_files, tmp_path
):
    with service_factory() as service:
        service.put("/v1/uploads/a/w.safetensors", content=BODY).raise_for_status()
        large, queued = submit_job(service, "large", **SLOW_JOB_OPTIONS), submit_job(service, "uploads/a")
        with send_partial_request(service, "PUT /v1/uploads/b/w.safetensors", 1 << 30, bytes(3 << 20)):
            wait_until(lambda: any(file.stat().st_size for file in tmp_path.glob(".quantmill/incoming/*")))
            pid = get_job_pid(service, large)
            wait_until_progress(service, large, 0.2)
            _kill_service(service)
        wait_until(lambda: has_exited(pid), 10)
        assert not (tmp_path / "outputs" / large).exists()
    with service_factory() as service:
        assert [upload["id"] for upload in service.get("/v1/uploads").json()["uploads"]] == ["a"]
        assert not list(tmp_path.glob(".quantmill/incoming/*"))
        wait_until_progress(service, large, 0.4)
        with send_partial_request(service, "POST /v1/quantize", len(BODY), BODY[:-1]) as connection:
            service.get("/healthz")
            service.process.send_signal(signal.SIGTERM)
            wait_until(lambda: get_log_entries(service, message="job requeued"))
            connection.sendall(BODY[-1:])
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert service.process.wait(30) == 0
    with service_factory() as service:
        job = wait_until_state(service, large)
        assert (job["attempts"], job["report"]["resumed_shards"] > 2) == (3, True)
        assert read_weight_files(tmp_path / job["output"]) == expected_weight_files
        files = wait_until_state(service, queued)["files"]
    # Simulates a crash between publishing the outputs and recording success.
    with closing(sqlite3.connect(tmp_path / ".quantmill/jobs.sqlite")) as store, store:
        store.execute("UPDATE jobs SET state = 'running', ended_at = NULL, files = '{}', report = 'null'")
    with service_factory(ready=False) as service:
        assert (wait_until_state(service, large)["files"], wait_until_state(service, queued)["files"]) == (
            job["files"],
            files,
        )


@pytest.mark.full
def test_jobs_survive_sigkill_at_varied_progress(service_factory, expected_weight_files, tmp_path):
    random_generator, jobs = random.Random(0), []
    for fraction in (None, 0, 0.4, 0.8, 0.999):
        with service_factory(ready=False) as service:
            if len(jobs) == len(service.get("/v1/jobs?state=succeeded").json()["jobs"]) or fraction == 0.999:
                jobs.append(submit_job(service, "large", **SLOW_JOB_OPTIONS))
            if fraction is not None:
                wait_until_progress(service, jobs[-1], fraction)
                time.sleep(random_generator.random() / 20)
            _kill_service(service)
    with service_factory() as service:
        for job_id in jobs:
            assert read_weight_files(tmp_path / wait_until_state(service, job_id)["output"]) == expected_weight_files
    assert sorted(path.name for path in (tmp_path / "outputs").iterdir()) == sorted(jobs)


def test_job_is_requeued_at_file_size_limit(service_factory, expected_weight_files, tmp_path):
    with service_factory() as service:
        limits = resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (200_000, limits[1]))
        assert_problem(service.put("/v1/uploads/a/b", content=bytes(1 << 20)), 507, "disk")
        job_id = submit_job(service, "large", shard_bytes=SLOW_JOB_OPTIONS["shard_bytes"])
        wait_until_job_matches(service, job_id, _is_waiting_for_disk_space)
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, limits)
        assert read_weight_files(tmp_path / wait_until_state(service, job_id)["output"]) == expected_weight_files


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a 32 MB tmpfs on `tmp_path` in a private namespace. Yields the command to run there, and its path."""
    script = 'mount -t tmpfs -o size=32m small "$0" && echo mounted && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace_process:
        assert namespace_process.stdout.readline() == b"mounted\n"
        nsenter_command = (
            "nsenter",
            "--target",
            namespace_process.pid,
            "--user",
            "--mount",
            "--preserve-credentials",
            COMMAND,
        )
        yield nsenter_command, Path(f"/proc/{namespace_process.pid}/root{tmp_path}")


@pytest.mark.full
def test_job_resumes_after_full_disk_and_sigkill(service_factory, small_disk, expected_weight_files):
    command, disk = small_disk
    with service_factory(command=command) as service:
        job_id = submit_job(service, "large", **SLOW_JOB_OPTIONS)
        wait_until_progress(service, job_id, 0.3)
        with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(1 << 16)):
                pass
        wait_until_job_matches(service, job_id, _is_waiting_for_disk_space)
        assert_problem(service.put("/v1/uploads/a/b", content=bytes(8 << 20)), 507, "disk")
        assert service.post("/v1/quantize", content=BODY).is_success
        with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass
        _kill_service(service)
    with service_factory(command=command) as service:
        wait_until_job_matches(service, job_id, lambda job: job["attempts"] > 1 and _is_waiting_for_disk_space(job))
        (disk / "filler").unlink()
        job = wait_until_state(service, job_id)
        assert job["report"]["resumed_shards"] > 0
        assert read_weight_files(disk / job["output"]) == expected_weight_files


@pytest.mark.ray
def test_job_keeps_shards_and_is_requeued_while_ray_is_unreachable(
    service_factory, large_llama, expected_weight_files, tmp_path
):
    def raise_interrupt_at_half_progress(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(
            large_llama,
            tmp_path / "out",
            shard_bytes=SLOW_JOB_OPTIONS["shard_bytes"],
            progress=raise_interrupt_at_half_progress,
        )
    finished_shard_count = len(list(tmp_path.glob(".out.partial/new/*.safetensors")))
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with service_factory(ray=f"127.0.0.1:{reserved.getsockname()[1]}") as service:
            job_id = submit_job(service, "large", output="out", shard_bytes=SLOW_JOB_OPTIONS["shard_bytes"])
            detail = wait_until_job_matches(service, job_id, lambda job: job["state"] == "queued" and job["detail"])[
                "detail"
            ]
    assert "when the Ray cluster is reachable: cannot use Ray" in detail
    assert "same command" not in detail
    with service_factory() as service:
        assert wait_until_state(service, job_id)["report"]["resumed_shards"] == finished_shard_count > 0
    assert read_weight_files(tmp_path / "out") == expected_weight_files


def test_job_removal_in_copied_data_directory_keeps_modified_files(llama, tmp_path):
    data, copy = tmp_path / "data", tmp_path / "copy"
    with start_service(data_dir=data) as service:
        copy_model(llama, data / "in")
        (data / "w.safetensors").write_bytes(BODY)
        jobs = [submit_job(service, "in", output=name) for name in ("edited", "replaced")]
        jobs.append(submit_job(service, "w.safetensors", output="single/"))
        for job_id in jobs:
            wait_until_state(service, job_id)
    shutil.copytree(data, copy, copy_function=shutil.copy)
    # The edits preserve file sizes, so that only checksums detect them.
    for file, old, new in [("edited/config.json", "llama", "alpac"), ("replaced/quantmill.json", '"in"', '"on"')]:
        (copy / file).write_text((copy / file).read_text().replace(old, new))
    with start_service(data_dir=copy, ready=False) as service:
        assert [service.delete(f"/v1/jobs/{job}?delete_output=true").status_code for job in jobs] == [204] * 3
    assert [file.name for file in (copy / "edited").iterdir()] == ["config.json"]
    assert len(list((copy / "replaced").iterdir())) == len(list((data / "replaced").iterdir()))
    assert not list(copy.glob("single/*"))
