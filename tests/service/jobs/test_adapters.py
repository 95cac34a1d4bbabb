"""Adapters in the jobs API and with `--url`. Every path and Hub is one that the test sets up."""

import shutil

import pytest

from quantmill.checkpoint import quantize_checkpoint
from quantmill.cli.remote.client import run_remote_job

from tests.service.jobs.test_hub_downloads import hub  # noqa: F401
from tests.support.adapters import copy_adapter, save_adapter
from tests.support.models import read_weight_files
from tests.support.processes import start_service
from tests.support.service_helpers import assert_problem, get_metric, submit_job, wait_until_state


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapters") / "my-lora"
    save_adapter(llama, directory)
    return directory


@pytest.fixture(scope="module")
def expected_weights(adapter, tmp_path_factory):
    quantize_checkpoint(adapter, output := tmp_path_factory.mktemp("expected") / "output")
    return read_weight_files(output)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    "variant", ["local base", *(pytest.param(name, marks=pytest.mark.full) for name in ("option", "remote base"))]
)
def test_client_uploads_the_adapter(service, llama, adapter, expected_weights, tmp_path, variant):
    source, options = (llama, {"adapter": str(adapter)}) if variant == "option" else (adapter, {})
    if variant == "remote base":
        shutil.copytree(llama, service.data_directory / "base-on-the-service")
        source = copy_adapter(adapter, tmp_path / "my-lora", base_model_name_or_path="base-on-the-service")
    report = run_remote_job(str(service.base_url), str(source), str(tmp_path / "output"), options, overwrite=False)
    assert read_weight_files(tmp_path / "output") == expected_weights
    assert report["adapter"] == "my-lora"


def test_adapter_and_its_base_obey_the_path_policy(service, llama, adapter, tmp_path):
    def assert_request_rejected(message, **request):
        assert_problem(service.post("/v1/jobs", json=request), 400 if "pickles" in message else 422, message)

    root = service.data_directory / tmp_path.name
    base = shutil.copytree(llama, root / "base")
    shutil.copytree(llama, root / "pickled").joinpath("model.safetensors").rename(root / "pickled/pytorch_model.bin")
    messages = {
        str(llama): "outside the data directory",
        "../elsewhere": "outside the data directory",
        ".quantmill": "outside the data directory",
        "owner/model": "QUANTMILL_ALLOW_HUB is off",
        str(root / "pickled"): "pickles are not read",
        str(root / "0"): "is an adapter",
    }
    for index, (base_name, message) in enumerate(messages.items()):
        source = copy_adapter(adapter, root / str(index), base_model_name_or_path=base_name)
        assert_request_rejected(message, source=str(source))
    assert_request_rejected("outside the data directory", source=str(base), adapter=str(adapter))
    assert_request_rejected("QUANTMILL_ALLOW_HUB is off", source=str(base), adapter="owner/lora")
    assert_request_rejected("overlaps", source=str(base), adapter=str(root / "0"), output=str(root / "0/output"))
    for name in ("adapter_config.json", "adapter_model.safetensors", "config.json"):
        linked = shutil.copytree(adapter, root / name)
        (linked / name).unlink(missing_ok=True)
        (linked / name).symlink_to(adapter / "adapter_config.json")
        assert_request_rejected("outside the data directory", source=str(base), adapter=str(linked))
    (root / "0/adapter_model.safetensors").rename(root / "0/adapter_model.bin")
    assert_request_rejected("pickles are not read", source=str(base), adapter=str(root / "0"))


@pytest.mark.full
def test_hub_adapters_and_bases_count_against_the_quota(hub, llama, adapter, expected_weights, tmp_path):  # noqa: F811
    on_hub = copy_adapter(adapter, tmp_path / "lora", base_model_name_or_path="owner/model", revision="v2")
    hub.other_repositories = {"owner/lora": read_files(on_hub), "owner/local-base": read_files(adapter)}
    with start_service(allow_hub=True, ready=False) as service:
        shutil.copytree(llama, service.data_directory / "base")
        shutil.copytree(on_hub, service.data_directory / "lora")
        for request in ({"source": "owner/lora"}, {"source": "base", "adapter": "owner/lora"}, {"source": "lora"}):
            job = wait_until_state(service, submit_job(service, **request))
            assert read_weight_files(service.data_directory / job["output"]) == expected_weights
            assert job["report"]["source"] == ("base" if "adapter" in request else "owner/model@v2")
            output_bytes = sum(file["size"] for file in job["files"])
            assert get_metric(service, "quantmill_storage_bytes") > output_bytes + 10_000
            assert service.delete(f"/v1/jobs/{job['id']}").status_code == 204
            assert get_metric(service, "quantmill_storage_bytes") == 0
        failed = wait_until_state(service, submit_job(service, "owner/local-base"), "failed")
        assert "it is not a Hub id" in failed["detail"]
    assert ("GET", "/api/models/owner/model/revision/v2") in hub.requests
