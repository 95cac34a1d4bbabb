"""A Hub id gives a complete model or a descriptive error, for each state of the Hub and the cache."""

import os
import subprocess
import sys
import threading
import time

import huggingface_hub
import pytest
from huggingface_hub import constants

import quantmill as qm
from quantmill.checkpoint import inspect_checkpoint, quantize_checkpoint
from quantmill.checkpoint.sources import hub as hub_module
from quantmill.checkpoint.sources.hub_cache import remove_incomplete_downloads
from quantmill.checkpoint.sources.source import open_source

from tests.support.fake_hub import REPOSITORY, FakeHub
from tests.support.models import assert_rejected, copy_model, save_llama, write_files
from tests.support.processes import wait_until

TOKEN = "hf_only_for_the_fake_hub"
FIRST_SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = save_llama(tmp_path_factory.mktemp("hub-model"), max_shard_size="700kB")
    for name, text in {"tokenizer.json": "{}", "LICENSE": "Apache-2.0", "optimizer.pt": "unused"}.items():
        (directory / name).write_text(text)
    return directory


@pytest.fixture
def hub(model_directory, tmp_path, monkeypatch):
    with FakeHub(model_directory) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield server
        server.released.set()
        server.shutdown()


def test_offline_mode_uses_a_complete_cache_and_reports_missing_files(hub, tmp_path, monkeypatch):
    snapshot = open_source(REPOSITORY).path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    quantize_checkpoint(REPOSITORY, tmp_path / "out")
    assert (tmp_path / "out/LICENSE").read_text() == "Apache-2.0"
    for name in ("LICENSE", "tokenizer.json", FIRST_SHARD):
        (snapshot / name).unlink()
    message = rf"cached copy lacks (LICENSE, tokenizer\.json|tokenizer\.json, LICENSE), {FIRST_SHARD};"
    assert_rejected(message, tmp_path, REPOSITORY, tmp_path / "incomplete")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert {"LICENSE", "tokenizer.json"} <= set(open_source(REPOSITORY).auxiliary_files)


def test_include_downloads_a_file_that_the_cached_copy_lacks(hub, tmp_path):
    assert not (open_source(REPOSITORY).path / "optimizer.pt").exists()
    quantize_checkpoint(REPOSITORY, tmp_path / "out", include="*.pt")
    assert (tmp_path / "out/optimizer.pt").read_text() == "unused"


def test_offline_mode_rejects_a_cache_without_a_file_listing(hub, tmp_path, monkeypatch):
    """transformers caches individual files without a listing."""
    for name in hub.files.keys() - {"LICENSE", "tokenizer.json"}:
        huggingface_hub.hf_hub_download(REPOSITORY, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_rejected("tokenizer or licence files may be missing", tmp_path, REPOSITORY, tmp_path / "out")


@pytest.mark.parametrize("failure", [(503, {}), (429, {}), (200, {}), "disconnect", "hang"])
def test_outage_uses_the_cached_model(hub, monkeypatch, failure):
    expected = open_source(REPOSITORY)
    monkeypatch.setattr(hub_module, "_REVALIDATION_TIMEOUT_SECONDS", 0.2)
    hub.failure, start_time = failure, time.monotonic()
    for hub_id in (REPOSITORY, f"{REPOSITORY}@{hub.commit}"):
        assert open_source(hub_id).tensors == expected.tensors
    assert time.monotonic() - start_time < 20


def test_new_commit_replaces_the_cached_one_only_when_complete(hub):
    old_commit = open_source(REPOSITORY).revision
    hub.files["LICENSE"] = b"MIT"
    hub.failure, hub.failing_path = (403, {}), FIRST_SHARD
    with pytest.raises(qm.QuantmillError, match="403 Forbidden"):
        open_source(REPOSITORY)
    hub.failure, hub.failing_path = (503, {}), ""
    assert open_source(REPOSITORY).revision == old_commit
    for hub.failure in (None, (503, {})):
        assert (open_source(REPOSITORY).path / "LICENSE").read_text() == "MIT"


@pytest.mark.parametrize(
    ("failure", "failing_path", "reason"),
    [
        ((401, {"X-Error-Code": "RepoNotFound"}), "", "Repository Not Found.*HF_TOKEN"),
        ((404, {"X-Error-Code": "RevisionNotFound"}), "", "Revision Not Found"),
        ((403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "awaiting review"}), "/resolve/", "awaiting review"),
        ((403, {"X-Error-Message": f"{TOKEN} lacks the read scope"}), "/resolve/", "lacks the read scope"),
        ((503, {"X-Error-Message": "in maintenance"}), "", "503 .*in maintenance.*is not cached"),
        ("disconnect", "", "Server disconnected"),
    ],
)
def test_error_has_the_reason_and_not_the_token(hub, failure, failing_path, reason):
    hub.failure, hub.failing_path = failure, failing_path
    with pytest.raises(qm.QuantmillError, match=reason) as error:
        open_source(REPOSITORY)
    assert TOKEN not in str(error.value)


def test_partial_file_is_removed_once_its_download_is_killed(hub, tmp_path):
    def list_partial_files():
        return list((tmp_path / "cache").rglob("*.incomplete"))

    hub.stalled_file = FIRST_SHARD
    code = f"import huggingface_hub; huggingface_hub.hf_hub_download({REPOSITORY!r}, {FIRST_SHARD!r})"
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as download:
        try:
            partial_files = wait_until(list_partial_files)
            remove_incomplete_downloads()
        finally:
            download.kill()
    assert list_partial_files() == partial_files
    hub.stalled_file = None
    assert (open_source(REPOSITORY).path / FIRST_SHARD).read_bytes() == hub.files[FIRST_SHARD]
    assert list_partial_files() == []


def upload_directory(hub, directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    hub.files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("include", [(), ("**/*.png", "docs/", ".env")])
def test_hub_id_selects_the_same_files_as_a_directory(hub, model_directory, tmp_path, include):
    source = copy_model(model_directory, tmp_path / "in", auto_map={"AutoModel": "modeling_x.Model"})
    referenced_files = {
        "modeling_x.py": "from .model_args import A\nM = 'mel_filters.npz'",
        "model_args.py": "from .training_utils import f",
        "training_utils.py": "V = 'assets/vocab.txt'",
        "mel_filters.npz": "filters",
        "assets/vocab.txt": "words",
    }
    write_files(source, referenced_files | dict.fromkeys(["assets/a.png", "docs/a.md", "onnx/a.py", ".env"], "other"))
    upload_directory(hub, source)
    expected, actual = open_source(source, include=include), open_source(REPOSITORY, include=include)
    assert (actual.auxiliary_files, actual.excluded_files) == (expected.auxiliary_files, expected.excluded_files)
    assert referenced_files.keys() <= set(actual.auxiliary_files)
    assert all((actual.path / name).read_bytes() == hub.files[name] for name in actual.auxiliary_files)
    assert {"onnx/", "optimizer.pt"} <= set(actual.excluded_files)
    assert not (actual.path / "onnx").exists()


def test_each_file_is_requested_once_and_a_cached_model_takes_one_request(hub):
    open_source(REPOSITORY)
    assert len(hub.requests) == len(set(hub.requests))
    assert not any("optimizer.pt" in path for _, path in hub.requests)
    hub.requests.clear()
    open_source(REPOSITORY)
    assert len(hub.requests) == 1


def test_offline_mode_requires_only_the_files_that_are_copied(hub, monkeypatch):
    hub.files |= {"onnx/convert.py": b"x = 1", "eval_results.json": b"[]"}
    huggingface_hub.snapshot_download(REPOSITORY, ignore_patterns=["onnx/*", "*_results.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_source(REPOSITORY).excluded_files == ("eval_results.json", "onnx/", "optimizer.pt")


def test_verify_downloads_the_files_of_the_manifest(hub, model_directory, tmp_path):
    names = ["NOTES.md", "training_config.json", "docs/a.md"]
    write_files(source := copy_model(model_directory, tmp_path / "in"), {name: name for name in names})
    quantize_checkpoint(source, tmp_path / "out", include=names)
    upload_directory(hub, tmp_path / "out")
    assert not (open_source(REPOSITORY).path / "NOTES.md").exists()
    assert set(names) <= set(inspect_checkpoint(REPOSITORY, verify=True)["verified"]["checked"])
    del hub.files["docs/a.md"]
    with pytest.raises(qm.QuantmillError, match=r"docs/a\.md is missing"):
        inspect_checkpoint(REPOSITORY, verify=True)


def test_transformer_in_a_subdirectory_is_downloaded_and_the_card_names_the_hub_id(
    hub, model_directory, tmp_path, monkeypatch
):
    copy_model(model_directory, tmp_path / "in/0_Transformer")
    write_files(tmp_path / "in", {"modules.json": [{"path": "0_Transformer"}]})
    upload_directory(hub, tmp_path / "in")
    expected = quantize_checkpoint(tmp_path / "in", tmp_path / "local")
    open_source(f"{REPOSITORY}@main")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    actual = quantize_checkpoint(f"{REPOSITORY}@main", tmp_path / "downloaded")
    assert actual["excluded_files"] == expected["excluded_files"] == ["0_Transformer/optimizer.pt"]
    assert actual["tensors"] == expected["tensors"]
    assert (tmp_path / "downloaded/LICENSE").read_text() == "Apache-2.0"
    metadata = huggingface_hub.ModelCard.load(tmp_path / "downloaded/README.md").data
    assert (metadata.base_model, metadata.base_model_relation) == (REPOSITORY, "quantized")
