"""Which files of a source reach an output, and which names and paths do not."""

import json
import shutil
import sys

import pytest
import safetensors
import transformers
from typer.testing import CliRunner

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, inspect_checkpoint, quantize_checkpoint
from quantmill.checkpoint.publishing.redaction import redact_metadata
from quantmill.checkpoint.sources.auxiliary_names import is_standard_file
from quantmill.cli.main import app

from tests.support.helpers import make_weights
from tests.support.models import assert_rejected, copy_model, load_strict, read_config, write_files

GENERATED_FILES = {
    "README.md",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "quantmill.html",
    "quantmill.json",
}


@pytest.fixture
def source(llama, tmp_path):
    return copy_model(llama, tmp_path / "in")


def list_copied_files(output):
    return {path.relative_to(output).as_posix() for path in output.rglob("*") if path.is_file()} - GENERATED_FILES


def read_all_bytes(output):
    return b"".join(path.read_bytes() for path in output.rglob("*") if path.is_file())


def test_only_required_files_are_copied_and_excluded_names_are_not_published(source, tmp_path):
    required_names = {
        *("README_zh.md", "LICENSE", "LICENSE-MODEL", "Model License.pdf", "NOTICE.txt", "USE_POLICY.md"),
        *("tokenizer.json", "merges.txt", "spiece.model", "preprocessor_config.json", "chat_template.jinja"),
        *("additional_chat_templates/tools.jinja", "decoder_tokenizer/vocab.txt"),
    }
    other_names = {
        *("args.json", "train.py", "train.json", "calibration.txt", "notes.md", "license_key.txt", "xgb.model"),
        *("notice_to_staff.txt", "model_mtp.safetensors", "optimizer.pt", "decoder_tokenizer/corpus.txt"),
        "model-00002-of-00002.safetensors",
    }
    write_files(source, dict.fromkeys([*required_names, *other_names, ".env", "1_run/config.json"], "content"))
    report = quantize_checkpoint(source, tmp_path / "out")
    assert list_copied_files(tmp_path / "out") == required_names
    assert set(report["excluded_files"]) == other_names | {"1_run/"}
    published_bytes = read_all_bytes(tmp_path / "out")
    assert [name for name in report["excluded_files"] if name.encode() in published_bytes] == []


def test_remote_code_is_copied_with_its_imports_and_data_and_still_loads(llama, tmp_path, monkeypatch):
    source = copy_model(
        llama, tmp_path / "in", model_type="custom_llama", auto_map={"AutoConfig": "configuration_custom.CustomConfig"}
    )
    required_files = {
        "configuration_custom.py": (
            "from transformers import LlamaConfig\nfrom .constants import (\n    ANSWER,  # see 'args.json'\n)\n"
            "class CustomConfig(LlamaConfig):\n    model_type = 'custom_llama'\n    answer = ANSWER\n"
            "if __name__ == '__main__':\n    open('prompts.txt')\n"
        ),
        "constants.py": "ANSWER = 42\nTOKEN_FILE = 'hf_token.txt'",
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["owner/repo--tokenization_custom.Tokenizer", None]}},
        "tokenization_custom.py": "from . import pieces\nfrom .kernels.fused import run\nVOCABULARY = 'ice_text.model'",
        "pieces.py": "from .tokenization_custom import VOCABULARY",
        "kernels/__init__.py": "",
        "kernels/fused.py": "from ..shared import run",
        "shared.py": "",
        "ice_text.model": "",
    }
    other_names = ["train.py", "args.json", "prompts.txt", "hf_token.txt", "kernels/benchmark.py"]
    write_files(source, required_files | dict.fromkeys(other_names, ""))
    quantize_checkpoint(source, tmp_path / "out")
    assert list_copied_files(tmp_path / "out") == required_files.keys()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    # Another test can have imported this package from the default cache.
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    monkeypatch.syspath_prepend(tmp_path / "modules")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out", trust_remote_code=True).answer == 42


def test_sentence_transformers_modules_are_copied(source, tmp_path):
    module_paths = ["", "1_Pooling", "projection", "3_Router", "4_Asym", "../outside"]
    required_files = {
        "modules.json": [{"path": path, "type": "custom_module.Module"} for path in module_paths],
        "custom_module.py": "",
        "sentence_bert_config.json": {},
        "config_sentence_transformers.json": {},
        "1_Pooling/config.json": {},
        "projection/config.json": {},
        "projection/pytorch_model.bin": "",
        "3_Router/router_config.json": {"types": {"query_0_Dense": "sentence_transformers.models.Dense"}},
        "3_Router/query_0_Dense/model.safetensors": "",
        "4_Asym/config.json": {"types": {"140_Transformer": "sentence_transformers.models.Transformer"}},
        "4_Asym/140_Transformer/model.safetensors.index.json": {},
        "4_Asym/140_Transformer/model-00001-of-00002.safetensors": "",
    }
    other_names = ["1_Pooling/args.json", "3_Router/query_0_Dense/pytorch_model.bin", "../outside/config.json"]
    write_files(source, required_files | dict.fromkeys(other_names, ""))
    quantize_checkpoint(source, tmp_path / "out")
    assert list_copied_files(tmp_path / "out") == required_files.keys()
    assert inspect_checkpoint(tmp_path / "out", verify=True)["verified"]["added"] == []


def test_only_adapters_that_the_config_declares_are_copied(llama, tmp_path):
    source = copy_model(llama, tmp_path / "in", speech_lora={"r": 4})
    adapter_names = ("adapter_config.json", "adapter_model.safetensors")
    for directory in ("speech-lora", "customer-lora"):
        write_files(source / directory, dict.fromkeys([*adapter_names, "training_args.bin"], "{}"))
    report = quantize_checkpoint(source, tmp_path / "out")
    assert list_copied_files(tmp_path / "out") == {f"speech-lora/{name}" for name in adapter_names}
    assert report["excluded_files"] == ["customer-lora/", "speech-lora/training_args.bin"]
    assert "these weights are copied as they are: speech-lora/adapter_model.safetensors" in report["notes"]


def test_links_to_other_files_are_followed_only_on_request(source, tmp_path):
    write_files(
        tmp_path, {"private/NOTICE": "private", "private/config.json": "{}", "in/.env": "", "in/LICENSE": "MIT"}
    )
    links = {"NOTICE": "../private/NOTICE", "1_Pooling": "../private", "COPYING": ".env", "README.md": "absent"}
    for name, target in (links | {"LICENSE.md": "LICENSE"}).items():
        (source / name).symlink_to(target)
    report = quantize_checkpoint(source, tmp_path / "out")
    assert list_copied_files(tmp_path / "out") == {"LICENSE", "LICENSE.md"}
    assert report["excluded_files"] == ["1_Pooling/", "COPYING", "NOTICE", "README.md"]
    quantize_checkpoint(source, tmp_path / "out", include="NOTICE", overwrite=True)
    assert (tmp_path / "out/NOTICE").read_text() == "private"


@pytest.mark.parametrize("layout", ["hub cache", "shared blob store", "links to a directory"])
def test_a_source_that_consists_of_links_is_copied(source, tmp_path, layout):
    required_names = {"tokenizer.json", "LICENSE", "1_Pooling/config.json"}
    write_files(source, dict.fromkeys(required_names, "{}"))
    snapshot = tmp_path / "cache/models--owner--name/snapshots/commit"
    for index, file in enumerate([path for path in source.rglob("*") if path.is_file()]):
        target = {
            "hub cache": snapshot.parents[1] / f"blobs/{index:040}",
            "shared blob store": tmp_path / f"cache/blobs/{index:02}/{index:064}",
            "links to a directory": file,
        }[layout]
        link = snapshot / file.relative_to(source)
        for path in (target, link):
            path.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.move(file, target))
    assert quantize_checkpoint(snapshot, tmp_path / "out")["excluded_files"] == []
    assert list_copied_files(tmp_path / "out") == required_names


def test_include_adds_files_and_directories_but_never_replaces_generated_files(source, tmp_path):
    names = ["a.txt", "docs/deep/b.txt", "assets/c.png", "assets/d.psd", "assets/.hidden", "pytorch_model.bin"]
    write_files(source, dict.fromkeys(names, "content"))
    include = ["*.txt", "docs/", "./assets/*.png"]
    assert quantize_checkpoint(source, tmp_path / "some", include=include)["excluded_files"] == ["assets/d.psd"]
    assert list_copied_files(tmp_path / "some") == set(names[:3])
    quantize_checkpoint(source, tmp_path / "all", include="*")
    assert list_copied_files(tmp_path / "all") == set(names[:4])
    load_strict(tmp_path / "all")
    dequantize_checkpoint(tmp_path / "all", tmp_path / "dequantized", include="**/b.txt")
    assert list_copied_files(tmp_path / "dequantized") == {"docs/deep/b.txt"}


@pytest.mark.parametrize(
    ("include", "message"),
    [
        ("absent*", "'absent\\*' matches no file"),
        ("config.json", "except its config.json and weights"),
        *((pattern, "include takes string patterns") for pattern in ("../*", "/etc/*", "", 3)),
    ],
)
def test_invalid_include_patterns_are_rejected(llama, tmp_path, include, message):
    assert_rejected(message, tmp_path, llama, tmp_path / "out", include=include)


def test_include_is_rejected_for_a_single_file(llama, tmp_path):
    assert_rejected("is a single file", tmp_path, llama / "model.safetensors", tmp_path / "out", include="*")


def test_cli_lists_excluded_files_and_accepts_include(llama, tmp_path):
    source = copy_model(llama, tmp_path / "in", _name_or_path="/home/alice/run")
    write_files(source, {"args.json": {}, "guide.pdf": "", "model-00002-of-00002.safetensors": ""})
    stdout = CliRunner().invoke(app, ["quantize", str(source), f"{tmp_path}/q", "--include", "*.pdf"]).stdout
    assert " args.json; --include GLOB copies" in stdout
    assert " model-00002-of-00002.safetensors; loaders ignore a shard" in stdout
    assert " config.json: _name_or_path\n" in stdout
    assert CliRunner().invoke(app, ["dequantize", f"{tmp_path}/q", f"{tmp_path}/out", "--include", "*"]).exit_code == 0
    assert list_copied_files(tmp_path / "out") == {"guide.pdf"}


def test_local_paths_are_removed_from_configs(llama, tmp_path):
    retained = {
        "id2label": {"0": "/m/09x0r"},
        "label2id": {"/m/09x0r": 0},
        "tower": "openai/clip-vit-base",
        "url": "https://example.org/home/page/",
    }
    removed = {
        "_name_or_path": "alice/run",
        "cache_dir": "/mnt/alice/cache",
        "command": "python run.py --output_dir=/data/alice/out",
        "train_file": "alice.json",
        "checkpoint": "C:\\Users\\alice\\model",
        "use_auth_token": "hf_" + "alice" * 7,
    }
    nested = {"vision": {"_name_or_path": "runs/alice/vit", "size": 3}, "auto_map": {"X": "/home/alice/m--code.X"}}
    source = copy_model(llama, tmp_path / "in", **retained | removed | nested)
    tokenizer_config = {"chat_template": "cd /home/user/{{ x }}", "additional_special_tokens": ["/n/", "../"]}
    unchanged_json = '{"name_or_path":   "owner/name"}'
    write_files(source, {"alice.json": "", "preprocessor_config.json": unchanged_json})
    write_files(source, {"tokenizer_config.json": tokenizer_config | {"vocab_file": "~/alice/vocab.txt"}})
    quantize_checkpoint(source, output := tmp_path / "out")
    assert b"alice" not in read_all_bytes(output)
    expected = read_config(llama) | retained | {"vision": {"size": 3}, "auto_map": {"X": "code.X"}}
    assert read_config(output) == expected | {"quantization_config": read_config(output)["quantization_config"]}
    assert json.loads((output / "tokenizer_config.json").read_text()) == tokenizer_config
    assert (output / "preprocessor_config.json").read_text() == unchanged_json


def test_local_paths_are_removed_from_header_metadata(tmp_path):
    retained = {"format": "pt", "step": "5", "thumbnail": "data:image/jpeg;base64,/9j/4AAQ/", "sizes": "[1,  2]"}
    removed = {"base": "/home/alice/base", "data": "alice.jsonl", "bucket": "s3://alice/data", "/alice/key": "1"}
    config = {"config": json.dumps({"layer_count": 2, "output_dir": "/scratch/alice"})}
    qm.save_file({"w": make_weights(8, 128)}, tmp_path / "in", retained | removed | config)
    quantize_checkpoint(tmp_path / "in", tmp_path / "out/q")
    assert b"alice" not in read_all_bytes(tmp_path / "out")
    with safetensors.safe_open(tmp_path / "out/q", "pt") as file:
        assert file.metadata().items() > (retained | {"config": '{"layer_count": 2}'}).items()


def test_licences_are_recognized_by_an_allow_list():
    licence_names = [
        *("LICENSE", "LICENSE.txt", "LICENSE-MODEL", "LICENSE-APACHE-2.0", "MODEL_LICENSE", "NOTICE", "USE_POLICY.md"),
        *("COPYING.LESSER", "THIRD_PARTY_NOTICES.md", "LICENSE-LLAMA3.1", "LICENSES/CC-BY-4.0.txt"),
    ]
    other_names = [
        *("license_secret.txt", "license_credentials.txt", "train_license_data.parquet", "license_plates.jsonl"),
        *("drivers_license_numbers.csv.gz", "LICENSE_hf_token.txt", "license.py", "license_48213.txt", "model.txt"),
        "licenses/customers.txt",
    ]
    assert list(filter(is_standard_file, [*licence_names, *other_names])) == licence_names


def test_private_values_are_removed_whether_or_not_their_files_exist(llama, tmp_path):
    removed = {
        "train_file": "customers_acme.jsonl",
        "validation_file": "data/acme.jsonl",
        "corpus": "acme.parquet",
        "output_dir": "/acme",
        "logging_dir": "acme",
        "adapter_path": "acme/run",
        "note": "token=hf_" + "acme" * 9,
        "command": "python /srv/acme/run --fast",
    }
    source = copy_model(llama, tmp_path / "in", **removed, vision={"_name_or_path": "acme/vit"})
    tokenizer_config = {
        "_name_or_path": "checkpoints/acme",
        "name_or_path": "acme/run",
        "tokenizer_file": "runs/acme/tokenizer.json",
        "train_file": "acme.txt",
    }
    write_files(source, {"tokenizer_config.json": tokenizer_config, "tokenizer.json": {}})
    expected_keys = quantize_checkpoint(source, tmp_path / "absent")["redacted_keys"]
    write_files(source, dict.fromkeys(["customers_acme.jsonl", "acme.txt", "runs/acme/tokenizer.json"], "acme"))
    assert quantize_checkpoint(source, tmp_path / "present")["redacted_keys"] == expected_keys
    assert b"acme" not in read_all_bytes(tmp_path / "absent") + read_all_bytes(tmp_path / "present")


def test_paths_and_tokens_inside_metadata_values_are_removed():
    metadata = {
        "settings": "train_file=data/acme.jsonl lr=1",
        "ss_output_dir": "runs/acme/ft",
        "ss_dataset": "data/acme",
        "root": "/acme",
        "note": "Bearer hf_" + "a" * 34,
    }
    retained = {"base": "owner/name", "architecture": "stable-diffusion-xl/lora"}
    assert redact_metadata(metadata | retained, []) == retained


def test_values_that_determine_behaviour_are_retained(llama, tmp_path):
    retained = {
        "auto_map": {"AutoModel": "modeling_x.Model"},
        "system_message": "Save files under /tmp/out/ only",
        "greeting": "Write to /tmp/out/ or to out.txt",
        "vision": {"_name_or_path": "openai/clip-vit-base"},
        "vae_path": "owner/vae",
        "weights_url": "https://example.org/vit.pt",
        "mel_file": "mel.npz",
    }
    source = copy_model(llama, tmp_path / "in", **retained)
    files = {
        "modeling_x.py": "load(config.vision._name_or_path, config.vae_path, config.mel_file)",
        "generation_config.json": {"stop_strings": ["./run", "END", "/home/user", "main.py"]},
        "tokenizer_config.json": {"vocab_file": "my.vocab"},
        "preprocessor_config.json": {"statistics_file": "assets/statistics.npy"},
        **dict.fromkeys(["my.vocab", "mel.npz", "assets/statistics.npy"], "content"),
    }
    write_files(source, files)
    assert quantize_checkpoint(source, output := tmp_path / "out")["redacted_keys"] == []
    assert read_config(output).items() >= retained.items()
    assert all((output / name).read_bytes() == (source / name).read_bytes() for name in files)
