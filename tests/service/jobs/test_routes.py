"""Jobs and uploads over HTTP."""

import hashlib
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import quantmill as qm
from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.publishing.manifest import verify_files

from tests.support.models import copy_model, read_weight_files
from tests.support.processes import start_service, wait_until
from tests.support.service_helpers import (
    BODY,
    SLOW_JOB_OPTIONS,
    assert_problem,
    get_job_pid,
    get_metric,
    has_exited,
    send_partial_request,
    submit_job,
    wait_until_progress,
    wait_until_state,
)

pytest_plugins = ["tests.support.service_fixtures"]


@pytest.fixture(scope="module")
def server(large_llama):
    with start_service(model_roots=large_llama.parent, max_queued_jobs=2) as service:
        (service.data_directory / "single.safetensors").write_bytes(BODY)
        yield service


@pytest.fixture(scope="module")
def job_events(server):
    """All events of one job, from submission to success."""
    job_id = submit_job(server, "large", output="models/int4", **SLOW_JOB_OPTIONS)
    with server.stream("GET", f"/v1/jobs/{job_id}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        return [json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line]


def test_job_reports_progress_and_output_matches_library(server, job_events, expected_weight_files):
    job, running_events = (
        job_events[-1],
        [entry for entry in job_events if entry["state"] == "running" and entry["bytes_per_second"]],
    )
    assert job == server.get(f"/v1/jobs/{job['id']}").json()
    assert (job["state"], job["bytes_done"]) == ("succeeded", job["bytes_total"])
    assert [entry["bytes_done"] for entry in job_events] == sorted(entry["bytes_done"] for entry in job_events)
    first = running_events[0]
    assert first["seconds_left"] == pytest.approx(
        (job["bytes_total"] - first["bytes_done"]) / first["bytes_per_second"]
    )
    assert read_weight_files(server.data_directory / "models/int4") == expected_weight_files
    assert job["id"] in [entry["id"] for entry in server.get("/v1/jobs?state=succeeded").json()["jobs"]]
    assert (
        get_metric(server, "quantmill_kernel_bytes_total", operation="job", backend="reference") == job["bytes_total"]
    )


def test_file_and_report_downloads_with_and_without_range(server, job_events, tmp_path):
    job = job_events[-1]
    for file in job["files"]:
        (tmp_path / file["name"]).write_bytes(server.get(f"/v1/jobs/{job['id']}/files/{file['name']}").content)
    assert verify_files(tmp_path)["added"] == []
    report = server.get(f"/v1/jobs/{job['id']}/report").json()
    assert report["tensors"][job["report"]["worst_tensor"]]["relative_error"] > 0
    route = f"/v1/jobs/{job['id']}/files/config.json"
    part = server.get(route, headers={"Range": "bytes=5-24"})
    assert (part.status_code, part.content) == (206, (tmp_path / "config.json").read_bytes()[5:25])
    assert int(server.head(route).headers["content-length"]) == (tmp_path / "config.json").stat().st_size
    assert_problem(server.get(route, headers={"Range": "bytes=999999-"}), 416, "Range")
    for name in ("absent", "..%2F..%2Flone.safetensors", "%2Fetc%2Fpasswd"):
        assert_problem(server.get(f"/v1/jobs/{job['id']}/files/{name}"), 404, "no file")


def test_upload_as_source_and_overwritten_output_belongs_to_newer_job(server):
    stored = server.put("/v1/uploads/mine/w.safetensors", content=iter([BODY[:9], BODY[9:]])).json()
    assert (stored["size"], stored["sha256"]) == (len(BODY), hashlib.sha256(BODY).hexdigest())
    first = submit_job(server, stored["source"], output="twice/")
    assert_problem(server.delete("/v1/uploads/mine"), 409, first)
    assert_problem(server.put("/v1/uploads/mine/w.safetensors", content=b""), 409, first)
    assert wait_until_state(server, first)["output"] == "twice/w.safetensors"
    assert_problem(server.post("/v1/jobs", json={"source": "mine", "output": "twice"}), 409, "overwrite")
    second = wait_until_state(server, submit_job(server, "mine", output="twice", scheme="nvfp4", overwrite=True))["id"]
    assert_problem(server.get(f"/v1/jobs/{first}/files/w.safetensors"), 404, f"job {second} replaced")
    assert server.delete(f"/v1/jobs/{first}?delete_output=true").status_code == 204
    assert qm.load_file(server.data_directory / "twice/w.safetensors")["w"].scheme == qm.Scheme.parse("nvfp4")
    (server.data_directory / "twice/notes.txt").touch()
    assert server.post(f"/v1/jobs/{second}/cancel").json()["state"] == "succeeded"
    assert server.delete(f"/v1/jobs/{second}?delete_output=true").status_code == 204
    assert [file.name for file in (server.data_directory / "twice").iterdir()] == ["notes.txt"]
    assert server.delete("/v1/uploads/mine").status_code == 204
    assert server.get("/v1/uploads").json() == {"uploads": []}


def test_idempotency_key_queue_limit_and_cancellation(server):
    running = submit_job(server, "large", output="cancelled", **SLOW_JOB_OPTIONS)
    pid = get_job_pid(server, running)
    wait_until_progress(server, running, 0.1)
    os.kill(pid, signal.SIGSTOP)
    keyed_request = {
        "json": {"source": "single.safetensors"},
        "headers": {"Idempotency-Key": "'); DROP TABLE jobs; --"},
    }
    with ThreadPoolExecutor(4) as threads:
        (queued,) = set(threads.map(lambda _: server.post("/v1/jobs", **keyed_request).json()["id"], range(4)))
    assert_problem(server.post("/v1/jobs", **keyed_request | {"json": {"source": "large"}}), 409, "Idempotency-Key")
    assert_problem(server.post("/v1/jobs", json={"source": "large", "output": "cancelled/in"}), 409, running)
    last = submit_job(server, "single.safetensors")
    rejected = server.post("/v1/jobs", json={"source": "single.safetensors"})
    assert_problem(rejected, 429, "QUANTMILL_MAX_QUEUED_JOBS")
    assert rejected.headers["retry-after"].isdecimal()
    assert server.post("/v1/jobs", **keyed_request).json()["id"] == queued
    assert get_metric(server, "quantmill_queue_depth") == 2
    assert_problem(server.get(f"/v1/jobs/{running}/report"), 409, "running")
    for job_id in (last, queued, running):
        assert server.delete(f"/v1/jobs/{job_id}").json()["state"] == "cancelled"
    assert has_exited(pid)
    assert not list(server.data_directory.glob("*cancelled*"))


def test_killed_worker_and_nan_weights_do_not_affect_other_jobs(server, llama):
    copy_model(llama, server.data_directory / "nan", lambda x: x["model.layers.1.mlp.up_proj.weight"].fill_(torch.nan))
    killed = submit_job(server, "large", **SLOW_JOB_OPTIONS)
    pid = get_job_pid(server, killed)
    nan_job_id, dry_run_id = submit_job(server, "nan"), submit_job(server, "large", dry_run=True, keep=["*.up_proj"])
    wait_until_progress(server, killed, 0.1)
    os.kill(pid, signal.SIGKILL)
    assert "out-of-memory killer" in wait_until_state(server, killed, "failed")["detail"]
    assert "up_proj.weight': found nan" in wait_until_state(server, nan_job_id, "failed")["detail"]
    assert wait_until_state(server, dry_run_id)["files"] == []
    plan = server.get(f"/v1/jobs/{dry_run_id}/report").json()["tensors"]
    assert not plan["model.layers.0.mlp.up_proj.weight"]["quantized"]
    assert server.delete(f"/v1/jobs/{killed}").status_code == 204
    assert not list(server.data_directory.glob("outputs/*")) + list(server.data_directory.glob("outputs/.*"))


@pytest.fixture(scope="module")
def invalid_sources(server, llama, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "secret.json").write_text("{}")
    (server.data_directory / "outside-link").symlink_to(outside)
    (server.data_directory / "loop").symlink_to("loop")
    (shutil.copytree(llama, server.data_directory / "linked-tokenizer") / "tokenizer.json").symlink_to(
        outside / "secret.json"
    )
    os.mkfifo(server.data_directory / "pipe.safetensors")
    for name in ("pickled", "indexed"):
        (server.data_directory / name).mkdir()
        shutil.copy(llama / "config.json", server.data_directory / name)
    (server.data_directory / "pickled/pytorch_model.bin").touch()
    (server.data_directory / "indexed/inner").symlink_to(outside)
    (server.data_directory / "indexed/model.safetensors.index.json").write_text(
        '{"weight_map": {"w": "inner/secret.json"}}'
    )


@pytest.mark.usefixtures("invalid_sources")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({"source": path}, "resolves outside")
            for path in ("/etc/passwd", "/absent", "../log", "outside-link", "outside-link/absent")
        ),
        ({"source": "linked-tokenizer"}, "tokenizer.json' resolves outside"),
        ({"source": "indexed"}, "secret.json' resolves outside"),
        ({"source": ".quantmill/jobs.sqlite"}, "resolves outside"),
        ({"source": "pipe.safetensors"}, "not a regular file"),
        ({"source": "loop/a/b"}, "does not exist"),
        ({"source": "uploads/absent"}, "upload it first"),
        ({"source": "owner/model"}, "QUANTMILL_ALLOW_HUB"),
        ({"source": "a\0b"}, "control character"),
        *(({"output": path}, "outside the data directory") for path in ("/tmp/out", "../out", "outside-link/out")),
        *(({"output": path}, "reserved by the service") for path in (".", "outputs", "uploads/x", ".quantmill/x")),
        ({"source": "linked-tokenizer/model.safetensors", "output": "linked-tokenizer"}, "overlaps the source"),
        *(
            ({"output": path}, "is a URL or starts with '~'")
            for path in ("s3://b/out", "s3:/b/out", "file:///a", "~/a")
        ),
        ({"delete_upload": "../outputs"}, "body.delete_upload"),
        ({"scheme": "nvfp5"}, "Did you mean 'nvfp4'"),
        ({"device": "cuda:99"}, "absent device"),
        *(({name: "local"}, "Extra inputs") for name in ("ray", "allow_pickle", "schem")),
    ],
    ids=str,
)
def test_invalid_or_forbidden_request_is_rejected_on_submission(server, changes, message):
    assert_problem(server.post("/v1/jobs", json={"source": "large"} | changes), 422, message)


@pytest.mark.usefixtures("invalid_sources")
def test_pickles_and_invalid_upload_names_are_rejected(server):
    assert_problem(server.post("/v1/jobs", json={"source": "pickled"}), 400, "pickles are not read")
    for name in ("config.json", "pytorch_model.bin"):
        server.put(f"/v1/uploads/pickle/{name}", content=b"{}").raise_for_status()
    assert_problem(server.post("/v1/jobs", json={"source": "uploads/pickle"}), 400, "pickles are not read")
    server.delete("/v1/uploads/pickle").raise_for_status()
    for name in ("%2E%2E/%2E%2E/x", "%2Fetc%2Fx", "a%00b", "x" * 300):
        assert server.put(f"/v1/uploads/invalid/{name}", content=b"x").status_code == 422
    assert server.put("/v1/uploads/%2E%2E/x", content=b"x").status_code == 422
    assert not (server.data_directory / "uploads/invalid").exists()


def test_disconnected_upload_leaves_no_files(server):
    before = get_metric(server, "quantmill_storage_bytes")
    with send_partial_request(server, "PUT /v1/uploads/cut/w.safetensors", 1 << 30, bytes(3 << 20)):
        wait_until(lambda: get_metric(server, "quantmill_storage_bytes") > before + (1 << 20))
    wait_until(lambda: get_metric(server, "quantmill_storage_bytes") == before)
    assert not list(server.data_directory.glob(".quantmill/incoming/*")) + list(
        server.data_directory.glob("uploads/cut")
    )


def test_storage_quota_and_retention_period(large_llama, tmp_path):
    with start_service(data_dir=tmp_path, model_roots=large_llama.parent, max_storage_bytes="1MB") as service:
        for content in (bytes(1_000_001), iter([bytes(600_000)] * 2)):
            assert_problem(service.put("/v1/uploads/a/b", content=content), 507, "QUANTMILL_MAX_STORAGE_BYTES")
        service.put("/v1/uploads/a/w.safetensors", content=BODY).raise_for_status()
        too_large, small = submit_job(service, "large"), submit_job(service, "uploads/a")
        assert "QUANTMILL_MAX_STORAGE_BYTES" in wait_until_state(service, too_large, "failed")["detail"]
        size = sum(file["size"] for file in wait_until_state(service, small)["files"])
        wait_until(lambda: get_metric(service, "quantmill_storage_bytes") == 4096 + size, 10)
    with start_service(data_dir=tmp_path, retention_hours=1e-4) as service:
        wait_until(lambda: get_metric(service, "quantmill_storage_bytes") == 0)
        assert service.get("/v1/jobs").json() == {"jobs": []}
        assert not list(tmp_path.glob("outputs/*")) + list(tmp_path.glob("uploads/*"))


class _TokenEchoHandler(BaseHTTPRequestHandler):
    """Rejects every request, and includes the token in the error as a misconfigured proxy might."""

    def do_GET(self):
        self.server.authorization_headers.append(self.headers["Authorization"])
        self.send_error(400, f"bad {self.headers['Authorization']}")

    def log_message(self, *_):
        pass


def test_hub_token_is_sent_and_redacted(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _TokenEchoHandler) as hub, ThreadPoolExecutor(1) as thread:
        hub.authorization_headers = []
        thread.submit(hub.serve_forever)
        for name, value in {"ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "TOKEN": "hf_secret"}.items():
            monkeypatch.setenv(f"HF_{name}", value)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        try:
            with start_service(allow_hub=True) as service:
                job = wait_until_state(service, submit_job(service, "owner/model"), "failed")
                job_and_log = json.dumps(job) + service.read_log()
        finally:
            hub.shutdown()
    assert "Bearer hf_secret" in hub.authorization_headers
    assert "Hugging Face Hub failed" in job["detail"]
    assert "hf_secret" not in job_and_log


def test_job_removal_keeps_output_overwritten_by_another_run(server, llama):
    shutil.copytree(llama, server.data_directory / "small")
    job_id = submit_job(server, "small", output="shared-name")
    wait_until_state(server, job_id)
    quantize_checkpoint(llama, server.data_directory / "shared-name", "int8", overwrite=True)
    assert server.get(f"/v1/jobs/{job_id}/files/config.json").is_client_error
    assert server.delete(f"/v1/jobs/{job_id}?delete_output=true").status_code == 204
    assert verify_files(server.data_directory / "shared-name")["checked"]
