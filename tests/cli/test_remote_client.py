"""`quantmill quantize --url`."""

import json
import os
import signal
import subprocess
import time
from functools import partial

import httpx
import pytest

import quantmill as qm
from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.publishing.manifest import verify_files
from quantmill.cli.display.reports import print_job
from quantmill.cli.remote import client, connection
from quantmill.cli.remote.client import run_remote_job
from quantmill.cli.remote.file_transfer import download_files

from tests.support.models import copy_model, read_weight_files, write_files
from tests.support.processes import COMMAND, run_command, start_service, wait_until
from tests.support.service_helpers import BODY, get_job_pid, get_log_entries, wait_until_progress

pytest_plugins = ["tests.support.service_fixtures"]


def test_remote_job_survives_client_interrupt_and_service_restart(large_llama, expected_weight_files, tmp_path):
    settings, output = {"data_dir": tmp_path / "data", "api_key": "test-key"}, tmp_path / "output"
    with start_service(**settings) as service:
        service.headers["Authorization"] = "Bearer test-key"
        port = service.base_url.port
        arguments = ["quantize", large_llama, output, "--backend=reference", "--shard-size=1MiB", "--json"]
        arguments += ["--url", f"127.0.0.1:{port}"]
        assert "set QUANTMILL_API_KEY" in run_command(*arguments).stderr
        options = {"env": os.environ | {"QUANTMILL_API_KEY": "test-key"}, "text": True}
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([COMMAND, *arguments], **options) as first:
            (job,) = wait_until(lambda: service.get("/v1/jobs").json()["jobs"])
            wait_until_progress(service, job["id"], 0)
            os.kill(get_log_entries(service, message="job started")[0]["pid"], signal.SIGSTOP)
            assert any("uploading [##########] 100%" in line for line in first.stderr)
            assert any(f"job {job['id']} is" in line for line in first.stderr)
            first.terminate()
        upload_count = len(get_log_entries(service, method="PUT"))
        second = subprocess.Popen([COMMAND, *arguments], **options)
        assert f"job {job['id']} is running" in second.stderr.readline()
        assert len(get_log_entries(service, method="PUT")) == upload_count
        assert not output.exists()
    with start_service(**settings, port=port), second:
        report, progress = second.communicate(timeout=120)
    assert second.returncode == 0, progress
    assert all(f"{step} [##########] 100%" in progress for step in ("quantizing", "downloading"))
    assert (json.loads(report)["job"], json.loads(report)["source"]) == (job["id"], "large")
    assert read_weight_files(output) == expected_weight_files
    assert verify_files(output)["added"] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "output"]
    assert not list(tmp_path.glob("data/uploads/*"))


def test_single_file_with_special_characters_and_failures_leave_output_unchanged(service, tmp_path):
    url, source, output = str(service.base_url), tmp_path / "a b?#%é.safetensors", tmp_path / "q.safetensors"
    source.write_bytes(BODY)
    report = run_remote_job(url, str(source), str(output), {"scheme": "nvfp4"}, overwrite=False)
    assert report["tensors"]["w"]["quantized"]
    assert qm.load_file(output)["w"].scheme == qm.Scheme.parse("nvfp4")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert verify_files(output)["checked"]
    with pytest.raises(qm.QuantmillError, match="pass --overwrite"):
        run_remote_job(url, str(source), str(output), {}, overwrite=False)
    with pytest.raises(qm.QuantmillError, match="'absent' matches no tensor"):
        run_remote_job(url, str(source), str(output), {"keep": ["absent"]}, overwrite=True)
    with pytest.raises(qm.QuantmillError, match=r"422.*QUANTMILL_ALLOW_HUB"):
        run_remote_job(url, "owner/model", str(tmp_path / "model"), {}, overwrite=False)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert service.get("/v1/uploads").json() == {"uploads": []}


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_resumes_from_partial_file(tmp_path, supports_ranges):
    def handle_request(request):
        assert request.headers["range"] == "bytes=4-"
        return httpx.Response(206, content=b"456789") if supports_ranges else httpx.Response(200, content=b"0123456789")

    (tmp_path / "file").write_bytes(b"0123")
    with httpx.Client(base_url="http://localhost", transport=httpx.MockTransport(handle_request)) as service:
        download_files(service, "job", {"file": 10}, tmp_path)
        with pytest.raises(qm.QuantmillError, match="outside the output"):
            download_files(service, "job", {"../file": 10}, tmp_path / "inner")
    assert (tmp_path / "file").read_bytes() == b"0123456789"


def test_remote_job_excludes_files_and_keeps_output_private(service, llama, tmp_path):
    source = copy_model(llama, tmp_path / "in")
    (source / "args.json").write_text("{}")
    source.chmod(0o700)
    report = run_remote_job(str(service.base_url), str(source), str(tmp_path / "out"), {}, overwrite=False)
    assert report["excluded_files"] == ["args.json"]
    assert [path for path in (tmp_path / "out", *(tmp_path / "out").iterdir()) if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize(
    ("restricted_name", "mode", "source_name"),
    [
        (".", 0o700, "."),
        ("model.safetensors", 0o640, "model.safetensors"),
        pytest.param("generation_config.json", 0o600, ".", marks=pytest.mark.full),
        (".", 0o755, "."),
    ],
)
def test_output_is_no_more_readable_than_a_source_on_the_service(
    service, llama, tmp_path, restricted_name, mode, source_name
):
    source = copy_model(llama, service.data_directory / tmp_path.name)
    for path in (source, *source.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)
    (source / restricted_name).chmod(mode)
    run_remote_job(str(service.base_url), f"{source.name}/{source_name}", str(tmp_path / "out"), {}, overwrite=False)
    assert {bool(path.stat().st_mode & 0o077) for path in tmp_path.rglob("*")} == {mode == 0o755}


def test_auxiliary_pickles_are_uploaded_and_copied(service, llama, tmp_path):
    source = copy_model(llama, tmp_path / "in")
    files = {"modules.json": '[{"path": "2_Dense"}]', "2_Dense/pytorch_model.bin": "dense", "extra.pt": "extra"}
    write_files(source, files)
    run_remote_job(str(service.base_url), str(source), str(tmp_path / "out"), {"include": ["*.pt"]}, overwrite=False)
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files


def test_include_reaches_the_service_and_cannot_leave_its_directories(service, llama, tmp_path):
    source = copy_model(llama, tmp_path / "in")
    write_files(source, {"docs/guide.txt": "guide"})
    run_remote_job(str(service.base_url), str(source), str(tmp_path / "out"), {"include": ["docs"]}, overwrite=False)
    assert (tmp_path / "out/docs/guide.txt").read_text() == "guide"
    linked = copy_model(source, service.data_directory / "with-link")
    (linked / "docs/outside.txt").symlink_to(source / "docs/guide.txt")
    response = service.post("/v1/jobs", json={"source": "with-link", "include": ["docs"]})
    assert (response.status_code, "resolves outside" in response.text) == (422, True)


def test_single_file_upload_keeps_its_name_in_output_directory(service, tmp_path):
    assert service.put("/v1/uploads/one/w.safetensors", content=BODY).is_success
    run_remote_job(str(service.base_url), "uploads/one", str(tmp_path), {}, overwrite=False)
    service.delete("/v1/uploads/one")
    assert isinstance(qm.load_file(tmp_path / "w.safetensors")["w"], qm.QuantizedTensor)


def test_rerun_reattaches_to_job_unless_calibration_file_changed(llama, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    def run_and_list_job_ids():
        with pytest.raises(KeyboardInterrupt):
            run_remote_job(str(service.base_url), str(llama), str(tmp_path / "out"), options, overwrite=False)
        return [job["id"] for job in service.get("/v1/jobs").json()["jobs"]]

    options = {"method": "calibrated", "calibration": tmp_path / "text.txt"}
    options["calibration"].write_text("one text")
    monkeypatch.setattr(client, "_wait_for_job", raise_interrupt)
    with start_service() as service:
        (job_id,) = run_and_list_job_ids()
        os.kill(get_job_pid(service, job_id), signal.SIGSTOP)
        assert run_and_list_job_ids() == [job_id]
        options["calibration"].write_text("two text")
        assert run_and_list_job_ids()[1:] == [job_id]
        assert {file.read_text() for file in service.data_directory.rglob("text.txt")} == {"one text", "two text"}


def test_rerun_reattaches_to_job_after_retry_timeout(service, tmp_path, monkeypatch):
    def raise_service_unavailable(*_):
        connection.call_with_retries(lambda: connection.check_response(httpx.Response(503)))

    source, output = tmp_path / "busy.safetensors", tmp_path / "q.safetensors"
    source.write_bytes(BODY)
    with monkeypatch.context() as outage:
        outage.setattr(connection, "RETRY_TIMEOUT_SECONDS", -1)
        outage.setattr(client, "download_files", raise_service_unavailable)
        with pytest.raises(qm.QuantmillError, match=r"HTTP 503.*The same command"):
            run_remote_job(str(service.base_url), str(source), str(output), {}, overwrite=False)
    job = service.get("/v1/jobs").json()["jobs"][0]
    assert run_remote_job(str(service.base_url), str(source), str(output), {}, overwrite=False)["job"] == job["id"]
    assert not (service.data_directory / job["source"]).exists()


@pytest.mark.parametrize(
    ("status_code", "retry_after", "attempt_seconds", "expected_delays"),
    [
        (503, "", [0, 0], [1, 1]),
        (429, "7", [0], [7]),
        pytest.param(503, "3600", [0] * 20, [30] * 11, id="timeout"),
        pytest.param(503, "30", [0] * 9 + [151] + [0] * 9, [30] * 19, id="long-attempt-restarts-timeout"),
        pytest.param(422, "7", [0], [], id="permanent-error"),
    ],
)
def test_retry_delays_and_timeout(monkeypatch, status_code, retry_after, attempt_seconds, expected_delays):
    def send_request():
        if len(durations) == len(attempt_seconds):
            return "result"
        durations.append(attempt_seconds[len(durations)])
        return connection.check_response(httpx.Response(status_code, headers={"Retry-After": retry_after}))

    durations, delays = [], []
    monkeypatch.setattr(time, "sleep", delays.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(durations + delays))
    if len(expected_delays) == len(attempt_seconds):
        assert connection.call_with_retries(send_request) == "result"
    else:
        with pytest.raises(connection.ServiceResponseError, match=f"HTTP {status_code}"):
            connection.call_with_retries(send_request)
    assert delays == expected_delays


def test_replaced_job_output_is_reported_and_rerun_submits_new_job(service, tmp_path, monkeypatch):
    source, output = tmp_path / "replaced.safetensors", tmp_path / "q.safetensors"
    source.write_bytes(BODY)
    run_command = partial(run_remote_job, str(service.base_url), str(source), str(output), {}, overwrite=False)
    with monkeypatch.context() as interrupted:
        interrupted.setattr(client, "download_files", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            run_command()
    job = service.get("/v1/jobs").json()["jobs"][0]
    (service.data_directory / "replacement.safetensors").write_bytes(BODY)
    replacing_job = service.post(
        "/v1/jobs", json={"source": "replacement.safetensors", "output": job["output"], "overwrite": True}
    ).json()
    wait_until(lambda: service.get(f"/v1/jobs/{replacing_job['id']}").json()["state"] == "succeeded")
    with pytest.raises(qm.QuantmillError, match=f"job {replacing_job['id']} replaced its files"):
        run_command()
    assert run_command()["job"] != job["id"]


def test_report_from_manifest_is_printed_without_duration(llama, tmp_path, capsys):
    quantize_checkpoint(llama, tmp_path / "out")
    print_job(json.loads((tmp_path / "out/quantmill.json").read_text()) | {"output": "out"})
    labels = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()]
    assert ("error" in labels, "time" in labels) == (True, False)


@pytest.mark.full
def test_remote_job_applies_dtype_and_uploads_a_transformer_in_a_subdirectory(service, llama, tmp_path):
    source, options = tmp_path / "in", {"dtype": "float32"}
    copy_model(llama, source / "0_Transformer")
    modules = [{"path": "0_Transformer"}, {"path": "1_Dense"}]
    write_files(source, {"modules.json": modules, "1_Dense/model.safetensors": "weights", "readme.md": "Terms"})
    assert (
        run_remote_job(str(service.base_url), str(source), str(tmp_path / "remote"), options, False)["dtype"]
        == "float32"
    )
    quantize_checkpoint(source, tmp_path / "local", **options)
    remote, local = (
        json.loads((tmp_path / name / "quantmill.json").read_text())["sha256"] for name in ("remote", "local")
    )
    assert remote | {"quantmill.html": None} == local | {"quantmill.html": None}
    assert {"README.md", "1_Dense/model.safetensors", "generation_config.json"} <= remote.keys()
