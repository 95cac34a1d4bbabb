"""Access by other local users, file permissions, and deployment environments."""

import http.client
import json
import os
import re
import runpy
import socket
import stat
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import quantmill as qm
from quantmill.cli.remote.client import run_remote_job
from quantmill.service.environment import check_variable_names
from quantmill.service.http.socket_owner import SocketOwnerLookup
from quantmill.service.jobs.storage.data_directory import open_data_directory
from quantmill.service.jobs.storage.path_policy import PathPolicy
from quantmill.service.settings import Settings, get_variable_name, load_settings

from tests.support.processes import start_service
from tests.support.service_helpers import BODY, OTHER_UID, drop_privileges, send_partial_request, wait_until_state

REPOSITORY = Path(__file__).parents[2]


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run curl as another user")
def test_other_uid_is_rejected_without_api_key(service):
    def get_status(path, uid):
        command = ["curl", "-q", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]
        return int(subprocess.check_output([*command, f"{service.base_url}{path}"], user=uid))

    protected_paths = ["/v1/jobs", "/v1/uploads", "/v1/jobs/a/files/b", "/metrics"]
    assert [get_status(path, OTHER_UID) for path in protected_paths] == [403] * 4
    assert [get_status(path, 0) for path in protected_paths] == [200, 200, 404, 200]
    assert [get_status(path, OTHER_UID) for path in ("/healthz", "/readyz")] == [200, 200]


@pytest.mark.parametrize(
    ("server_host", "client_host"), [("127.0.0.1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1"), ("::1",) * 2]
)
def test_socket_owner_lookup_succeeds_until_client_closes(server_host, client_host):
    family, owner_lookup = socket.AF_INET6 if ":" in server_host else socket.AF_INET, SocketOwnerLookup()
    try:
        listener = socket.create_server((server_host, 0), family=family)
    except OSError:
        pytest.skip("needs IPv6")
    with listener:
        with drop_privileges():
            expected_uid = os.geteuid()
            client = socket.socket(socket.AF_INET6 if ":" in client_host else socket.AF_INET)
        with client:
            client.connect((client_host, listener.getsockname()[1]))
            connection, client_address = listener.accept()
            assert owner_lookup.get_uid(client_address, listener.getsockname()) == expected_uid
        with connection:
            assert owner_lookup.get_uid(client_address, listener.getsockname()) is None
        assert owner_lookup.get_uid(listener.getsockname(), client_address) is None


def test_existing_data_directory_becomes_private(tmp_path):
    for directory in (tmp_path, tmp_path / "uploads", tmp_path / "outputs"):
        directory.mkdir(exist_ok=True)
        directory.chmod(0o755)
    open_data_directory(PathPolicy(tmp_path, ())).close()
    assert {get_mode(path) for path in (tmp_path, *tmp_path.iterdir())} == {0o700}


@pytest.fixture
def unreadable_model():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name).resolve()
        root.chmod(0o755)
        (root / "models/llama").mkdir(parents=True)
        (root / "models").chmod(0)
        yield root / "models/llama"


def test_unreadable_path_is_reported_and_not_parsed_as_hub_id(unreadable_model, monkeypatch):
    root = unreadable_model.parents[1]
    monkeypatch.chdir(root)
    calls = [
        lambda: PathPolicy(root, ()).resolve_source("models/llama", allow_hub=True),
        lambda: PathPolicy(root / "data", (root,)).resolve_input_file("models/llama"),
        lambda: load_settings(model_roots=[unreadable_model], data_dir=root),
        lambda: run_remote_job("", "models/llama", "out", {}, overwrite=False),
    ]
    for call in calls:
        with drop_privileges(), pytest.raises(qm.QuantmillError, match="models/llama: Permission denied"):
            call()


def test_kubernetes_and_compose_variables_are_ignored(monkeypatch):
    links = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80", "PORT": "tcp://10.0.0.1:80"}
    links |= {"PORT_80_TCP": "tcp://10.0.0.1:80", "PORT_80_TCP_ADDR": "10.0.0.1"}
    for name, value in links.items():
        monkeypatch.setenv(f"QUANTMILL_{name}", value)
        monkeypatch.setenv(f"QUANTMILL_GPU_{name}", value)
    monkeypatch.setenv("QUANTMILL_PUBLISH", "0.0.0.0:8000")
    assert load_settings().port == 8000


@pytest.mark.parametrize(("value", "expected_port"), [("tcp://10.0.0.1:80", 8000), ("", 8000), ("9000\r", 9000)])
def test_health_check_uses_the_port_of_the_service(monkeypatch, value, expected_port):
    monkeypatch.setenv("QUANTMILL_PORT", value)
    with mock.patch("http.client.HTTPConnection") as connection_class, pytest.raises(SystemExit):
        runpy.run_path(str(REPOSITORY / "docker/healthcheck.py"))
    assert connection_class.call_args.args == ("127.0.0.1", expected_port)
    assert load_settings().port == expected_port


def test_every_variable_in_the_repository_passes_name_check():
    patterns = ["Makefile", "*.yml", ".ci/*", "docker/*", "tests/conftest.py"]
    patterns += [f"{name}/**/*.py" for name in ("backends", "registry", "ops", "checkpoint", "service", "cli")]
    paths = [path for pattern in (*patterns, "benchmarks/**/*.py") for path in REPOSITORY.glob(pattern)]
    names = {name for path in paths for name in re.findall(r"QUANTMILL_[A-Z_]*[A-Z]\b", path.read_text())}
    assert {"QUANTMILL_PUBLISH", "QUANTMILL_SANITIZE", "QUANTMILL_CACHE_DIR"} <= names
    with mock.patch.dict(os.environ, dict.fromkeys(names, "1")):
        check_variable_names(map(get_variable_name, Settings.model_fields))


def test_setting_values_are_normalized(monkeypatch):
    variables = {"MAX_BODY_BYTES": " 1.5 gib\r", "REQUIRE_GPU": "False\r", "LOG_LEVEL": "DEBUG ", "ROOT_PATH": "qm/"}
    for name, value in (variables | {"RAY": "\r"}).items():
        monkeypatch.setenv(f"QUANTMILL_{name}", value)
    settings = load_settings()
    assert (settings.max_body_bytes, settings.require_gpu) == (3 << 29, False)
    assert (settings.log_level, settings.root_path, settings.ray) == ("debug", "/qm", None)


def test_service_behind_a_proxy_on_a_shared_volume_until_shutdown(tmp_path):
    """One server tests all three settings, because startup takes several seconds."""
    tmp_path.chmod(0o1777)
    with start_service(data_dir=tmp_path, root_path="/qm/", shutdown_seconds=1, ready=False) as service:
        assert "/qm/openapi.json" in service.get("/docs").text
        assert service.get("/openapi.json").json()["servers"] == [{"url": "/qm"}]
        assert service.get("/healthz", headers={"Host": "proxy.example"}).is_success
        service.put("/v1/uploads/a/w.safetensors", content=BODY).raise_for_status()
        response = service.post("/v1/jobs", json={"source": "a", "output": "named/"})
        assert response.headers["location"] == f"/qm/v1/jobs/{response.json()['id']}"
        wait_until_state(service, response.json()["id"])
        assert get_mode(tmp_path) == 0o1777
        assert {path.name: get_mode(path) for path in tmp_path.iterdir()} == dict.fromkeys(
            (".quantmill", "uploads", "outputs", "named"), 0o700
        )
        with (
            send_partial_request(service, "POST /v1/quantize", len(BODY), BODY[:-1]) as batch,
            send_partial_request(service, "PUT /v1/uploads/b/w.safetensors", len(BODY), BODY[:-1]) as upload,
        ):
            service.get("/healthz")
            service.process.terminate()
            for connection in (batch, upload):
                response = http.client.HTTPResponse(connection)
                response.begin()
                assert (response.status, response.headers["retry-after"]) == (503, "2")
                assert "QUANTMILL_SHUTDOWN_SECONDS" in json.load(response)["detail"]
        assert service.process.wait(30) == 0
        assert "Traceback" not in service.read_log()
