"""Unit tests for store migrations, device placement, progress rates, path validation and kernel metrics."""

import sqlite3
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

import quantmill as qm
from quantmill.backends.reference.kernel import ReferenceKernel
from quantmill.registry.selection import REGISTRY
from quantmill.service.http.metrics import METRICS_REGISTRY
from quantmill.service.jobs.placement import list_device_slots
from quantmill.service.jobs.progress import JobProgress
from quantmill.service.jobs.storage import store as store_module
from quantmill.service.jobs.storage import uploads
from quantmill.service.jobs.storage.path_policy import PathPolicy
from quantmill.service.jobs.storage.records import State
from quantmill.service.jobs.storage.store import MIGRATIONS, JobStore
from quantmill.service.settings import Settings
from quantmill.service.tensors.bodies import BinaryBody
from quantmill.service.tensors.compute import convert_batch
from quantmill.service.tensors.memory_estimate import estimate_memory
from quantmill.service.tensors.operations import QuantizeOperation

from tests.support.service_helpers import BODY


@pytest.fixture
def version_1_store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.executescript(Path(__file__).with_name("job_store_v1.sql").read_text())
    return tmp_path / "jobs.sqlite"


def test_version_1_store_is_readable(version_1_store):
    finished, queued = JobStore(version_1_store).list_jobs_in_states(*State)
    assert (finished.state, finished.files["w.safetensors"], finished.report["format"]) == ("succeeded", 464, "native")
    assert (queued.state, queued.from_hub, queued.options) == ("queued", True, {"scheme": "nvfp4", "keep": ["a.*"]})
    assert JobStore(version_1_store).find_job_by_key("retry-1") == queued


def test_migration_is_atomic_and_newer_store_is_rejected(version_1_store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "MIGRATIONS", (*MIGRATIONS, "DELETE FROM jobs; NOT SQL;"))
        with pytest.raises(qm.QuantmillError, match="cannot use the job store"):
            JobStore(version_1_store)
        patch.setattr(store_module, "MIGRATIONS", (*MIGRATIONS, "CREATE TABLE added (x);"))
        assert JobStore(version_1_store).count_jobs_by_state().total() == 2
    with pytest.raises(qm.QuantmillError, match="upgrade quantmill"):
        JobStore(version_1_store)


_TWO_GPU_SLOTS = {"cuda:0": "cuda:0", "cuda:1": "cuda:1"}


@pytest.mark.parametrize(
    ("options", "gpus", "expected_slots"),
    [
        ({}, list(_TWO_GPU_SLOTS), _TWO_GPU_SLOTS),
        ({"device": "CUDA"}, list(_TWO_GPU_SLOTS), _TWO_GPU_SLOTS),
        ({"device": "cuda:1"}, list(_TWO_GPU_SLOTS), {"cuda:1": "cuda:1"}),
        ({"device": "cpu"}, list(_TWO_GPU_SLOTS), {"cpu": "cpu"}),
        ({"backend": "numba"}, list(_TWO_GPU_SLOTS), {"cpu": "cpu"}),
        ({}, [], {"cpu": "cpu"}),
        ({"device": "cuda"}, [], {"cpu": "cuda"}),
    ],
)
def test_device_slots_match_options_without_implicit_cpu_fallback(options, gpus, expected_slots):
    assert list_device_slots(options, gpus, on_ray=False) == expected_slots


def test_progress_rate_uses_sliding_window_and_excludes_resumed_bytes():
    progress = JobProgress()
    progress.add_sample(10**9, now=0)
    assert progress.bytes_per_second is None
    for second in range(1, 60):
        progress.add_sample(progress.bytes_done + (100 if second < 30 else 5), now=second)
        assert second != 20 or progress.bytes_per_second == 100
    assert progress.bytes_per_second == 5


def test_model_root_inside_data_directory_is_read_only(tmp_path):
    with pytest.raises(qm.QuantmillError, match="read-only"):
        PathPolicy(tmp_path, (tmp_path / "models",)).resolve_output("models/new")


def test_upload_syncs_directories_up_to_uploads_root(tmp_path):
    path_policy = PathPolicy(tmp_path, ())
    path_policy.private_directory.mkdir()
    upload_store = uploads.UploadStore(path_policy)
    with (
        mock.patch.object(uploads, "sync_to_disk", wraps=uploads.sync_to_disk) as sync,
        upload_store.begin_file("a") as partial_upload,
    ):
        partial_upload.move_to(upload_store.resolve_file_path("a", "b/c.json"))
    assert [call.args[0] for call in sync.call_args_list] == [
        path_policy.uploads_directory / name for name in ("a/b", "a", "")
    ]


def test_search_metrics_are_labelled_with_the_search_backend(tmp_path):
    class SearchOnlyKernel(ReferenceKernel):
        backend = name = "searcher"

        def get_unsupported_reason(self, request, properties):
            return None if request.operation == "search" else "supports only the search operation"

    body = BinaryBody(Settings(data_dir=tmp_path), memoryview(bytearray(BODY)))
    operation = QuantizeOperation(None, qm.Scheme.parse("int8"), "search", ())
    with REGISTRY.prefer_kernels(SearchOnlyKernel()):
        convert_batch(estimate_memory(body, operation), operation, lambda: None)
    labels = {"operation": "quantize", "backend": "searcher", "scheme": "int8"}
    assert METRICS_REGISTRY.get_sample_value("quantmill_kernel_bytes_total", labels) == body.specs["w"].nbytes
