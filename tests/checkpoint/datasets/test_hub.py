"""Data set ids, in the library, the command and the jobs API, against a mock Hub on loopback."""

import re
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub
import pytest

import quantmill as qm
from quantmill.checkpoint import plan_checkpoint
from quantmill.checkpoint.datasets.dataset import open_dataset
from quantmill.checkpoint.modeling.pretrained import load_tokenizer
from quantmill.checkpoint.modeling.tokenization import read_first_tokens, read_sequences
from quantmill.checkpoint.sources.source import open_source
from quantmill.checkpoint.streaming.fingerprints import compute_job_fingerprint
from quantmill.cli.commands.options import parse_option_flags
from quantmill.service.jobs.request_validation import validate_options
from quantmill.service.jobs.schemas import JobRequest
from quantmill.service.jobs.storage.path_policy import PathPolicy
from quantmill.service.settings import Settings

from tests.checkpoint.datasets.test_records import encode_json_lines, encode_parquet
from tests.support.fake_hub import FakeHub, HubHandler
from tests.support.models import copy_model, save_ascii_tokenizer
from tests.support.processes import run_command, start_service

DATASET_ID = "owner/corpus"
CARD = """---
configs:
- config_name: en
  default: true
  data_files: [{split: train_sft, path: en/train-*}, {split: test_sft, path: en/test-*}]
- config_name: fr
  data_dir: fr
---
"""


class DatasetHandler(HubHandler):
    """Adds directories, path lookups and range requests."""

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((self.command, path := unquote(url.path)))
        directory = "/".join(path.partition("/tree/")[2].split("/")[1:])
        is_recursive = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
        entries = [
            entry
            for name, entry in self.list_entries().items()
            if name.startswith(directory and f"{directory}/") and (is_recursive or name.rpartition("/")[0] == directory)
        ]
        if f"/datasets/{DATASET_ID}" not in path:
            self.send_head(404, {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            self.send_range(path.partition("/resolve/")[2].partition("/")[2])
        elif "/tree/" not in path:
            self.send_json({"id": DATASET_ID, "sha": self.server.commit})
        elif entries:
            self.send_json(entries)
        else:
            self.send_head(404, {"X-Error-Code": "EntryNotFound"})

    def do_POST(self):
        names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.send_json([entry for name, entry in self.list_entries().items() if name in names])

    def list_entries(self):
        files = {name: {"type": "file", "size": len(content)} for name, content in self.server.files.items()}
        directories = {name.rpartition("/")[0]: {"type": "directory"} for name in files if "/" in name}
        return {name: entry | {"path": name, "oid": "0"} for name, entry in (directories | files).items()}

    def send_range(self, name):
        if name not in self.server.files:
            return self.send_head(404, {"X-Error-Code": "EntryNotFound"})
        content = self.server.files[name]
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content = content[int(match[1]) : int(match[2]) + 1]
        self.server.sent_bytes += len(content)
        self.send_head(206 if match else 200, {}, content)
        return self.wfile.write(content)


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return save_ascii_tokenizer(copy_model(llama, tmp_path_factory.mktemp("datasets") / "model"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub(tmp_path, DatasetHandler) as server:
        records = [{"text": f"training text {index}", "image": b"%9d" % index * 1000} for index in range(1000)]
        server.sent_bytes, server.files = (
            0,
            {
                "README.md": CARD.encode(),
                "corpus.py": b"raise SystemExit",
                "en/train-0.parquet": encode_parquet(records, compression=None, row_group_size=500),
                "en/test-0.parquet": encode_parquet([{"text": "test"}]),
                "fr/train.jsonl": encode_json_lines([{"text": "bonjour"}]),
            },
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        yield server
        server.shutdown()


def test_id_selects_subset_and_split_and_fetches_only_needed_ranges(hub, model):
    def decode_dataset(location=DATASET_ID, **options):
        return "".join(
            tokenizer.convert_ids_to_tokens(read_first_tokens(tokenizer, open_dataset(location, **options), 8))
        )

    tokenizer = load_tokenizer(open_source(model))
    assert read_sequences(tokenizer, open_dataset(DATASET_ID), 4, 32).shape == (4, 32)
    assert hub.sent_bytes < len(hub.files["en/train-0.parquet"]) / 2
    assert decode_dataset(f"https://huggingface.co/datasets/{DATASET_ID}@main") == "training"
    assert (decode_dataset(split="test_sft"), decode_dataset(subset="fr")) == ("test", "bonjour")
    with pytest.raises(qm.QuantmillError, match="no subset 'de'; its subsets for --calibration-subset are: en, fr"):
        open_dataset(DATASET_ID, subset="de")
    with pytest.raises(qm.QuantmillError, match=r"owner/absent is not a local path.*RepositoryNotFoundError"):
        open_dataset("owner/absent")
    assert not any(path.endswith(".py") for _, path in hub.requests)


def test_manifest_and_fingerprint_have_the_commit(hub, model):
    plan = plan_checkpoint(model, method="calibrated", calibration=DATASET_ID)
    assert plan.options["calibration"] == f"{DATASET_ID}@{hub.commit} (subset en, split train_sft)"
    hub.files["LICENSE"] = b"a new commit"
    new_plan = plan_checkpoint(model, method="calibrated", calibration=DATASET_ID)
    assert compute_job_fingerprint(new_plan) != compute_job_fingerprint(plan)


def test_disabled_hub_and_missing_files_send_no_request(hub, model):
    with pytest.raises(qm.QuantmillError, match="allow_hub=False"):
        plan_checkpoint(model, method="calibrated", calibration=DATASET_ID, allow_hub=False)
    with pytest.raises(qm.QuantmillError, match="No such file"):
        open_dataset("data/absent.jsonl")
    assert not hub.requests


def test_command_and_service_prefer_a_local_path(tmp_path, monkeypatch):
    def validate_location(location, allow_hub=True):
        request = JobRequest(source="in", method="calibrated", device="cpu", calibration=location)
        settings = Settings(data_dir=tmp_path, allow_hub=allow_hub)
        return validate_options(request, settings, PathPolicy(tmp_path, ()))["calibration"]

    monkeypatch.chdir(tmp_path)
    url = f"hf://datasets/{DATASET_ID}"
    assert (parse_option_flags({"calibration": DATASET_ID})["calibration"], validate_location(DATASET_ID)) == (
        DATASET_ID,
        url,
    )
    for location in (DATASET_ID, url):
        with pytest.raises(qm.QuantmillError, match="QUANTMILL_ALLOW_HUB is off"):
            validate_location(location, allow_hub=False)
    with pytest.raises(qm.QuantmillError, match="upload it first"):
        validate_location("uploads/absent")
    with pytest.raises(qm.QuantmillError, match="not a data set id"):
        validate_location("hf://datasets/../../file.txt")
    (tmp_path / "owner").mkdir()
    (tmp_path / DATASET_ID).touch()
    assert parse_option_flags({"calibration": DATASET_ID})["calibration"].is_file()
    assert (validate_location(DATASET_ID), validate_location(url)) == (DATASET_ID, url)


@pytest.mark.full
def test_remote_job_calibrates_on_a_data_set_id(hub, model, tmp_path):
    with start_service(allow_hub=True, ready=False) as service:
        options = ("--method", "calibrated", "--calibration", DATASET_ID, "--calibration-split", "train_sft")
        result = run_command("quantize", model, tmp_path / "out", *options, "--url", service.base_url)
    assert result.returncode == 0, result.stderr
    assert f'"calibration": "{DATASET_ID}@{hub.commit}' in (tmp_path / "out/quantmill.json").read_text()
