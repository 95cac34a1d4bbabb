"""Jobs' Hub downloads and the disk quota, against a mock Hub on loopback."""

import re
import threading
from unittest import mock

import pytest

from tests.support.fake_hub import FakeHub
from tests.support.models import snapshot_directory
from tests.support.processes import start_service
from tests.support.service_helpers import get_metric, submit_job, wait_until_state


def count_downloads(hub):
    return sum(method == "GET" and "/resolve/" in path for method, path in hub.requests)


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    with FakeHub(llama) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def test_download_counts_against_the_quota_until_its_job_is_removed(hub, tmp_path):
    with start_service(allow_hub=True, max_storage_bytes="5MB", ready=False) as service:
        hub.stalled_file = "model.safetensors"
        with mock.patch.dict(hub.files, {hub.stalled_file: bytes(64 << 20)}):
            failed = wait_until_state(service, submit_job(service, "owner/oversized"), "failed")
        hub.stalled_file = None
        assert "download of owner/oversized exceeds the disk quota" in failed["detail"]
        assert get_metric(service, "quantmill_storage_bytes") == 0
        job = wait_until_state(service, submit_job(service, "owner/model"))
        expected_bytes = sum(map(len, hub.files.values())) + sum(file["size"] for file in job["files"])
        assert get_metric(service, "quantmill_storage_bytes") == pytest.approx(expected_bytes, abs=4096)
        assert service.delete(f"/v1/jobs/{job['id']}").status_code == 204
        assert get_metric(service, "quantmill_storage_bytes") == 0
        assert not [*service.data_directory.glob(".quantmill/hub/*"), *tmp_path.glob("home/hub/*")]


def test_offline_job_advises_a_source_that_the_service_accepts(hub, tmp_path, monkeypatch):
    import huggingface_hub

    cache = tmp_path / "home/hub"
    # Unlike `snapshot_download`, this caches no file listing.
    for name in hub.files:
        huggingface_hub.hf_hub_download("owner/model", name, cache_dir=cache, endpoint=hub.url)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with start_service(allow_hub=True, model_roots=cache, ready=False) as service:
        detail = wait_until_state(service, submit_job(service, "owner/model"), "failed")["detail"]
        assert ".quantmill" not in detail
        root, snapshot = re.search(r"add (\S+) to QUANTMILL_MODEL_ROOTS and specify (\S+)", detail).groups()
        assert root == str(cache)
        wait_until_state(service, submit_job(service, snapshot))


@pytest.mark.full
def test_jobs_share_a_download(hub):
    with start_service(allow_hub=True, ready=False) as service:
        first_id, second_id = (wait_until_state(service, submit_job(service, "owner/model"))["id"] for _ in range(2))
        assert count_downloads(hub) == len(hub.files)
        service.delete(f"/v1/jobs/{first_id}")
        assert list(service.data_directory.glob(".quantmill/hub/*"))
        service.delete(f"/v1/jobs/{second_id}")
        assert not list(service.data_directory.glob(".quantmill/hub/*"))


@pytest.mark.full
@pytest.mark.parametrize("offline", ["0", "1"])
def test_user_cache_is_read_and_never_modified(hub, tmp_path, monkeypatch, offline):
    import huggingface_hub

    cache = tmp_path / "home/hub"
    huggingface_hub.snapshot_download("owner/model", cache_dir=cache, endpoint=hub.url)
    cached_before = snapshot_directory(cache)
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", offline)
    with start_service(allow_hub=True, ready=False) as service:
        job = wait_until_state(service, submit_job(service, "owner/model"))
        assert "generation_config.json" in [file["name"] for file in job["files"]]
        assert get_metric(service, "quantmill_storage_bytes") < sum(file["size"] for file in job["files"]) + 10_000
        assert service.delete(f"/v1/jobs/{job['id']}").status_code == 204
    assert (count_downloads(hub), snapshot_directory(cache)) == (0, cached_before)
