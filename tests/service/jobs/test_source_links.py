"""The service confines the files that a job reads or copies, and ignores other links."""

import pytest

import quantmill as qm
from quantmill.checkpoint.sources.source import open_source
from quantmill.service.jobs.storage.path_policy import PathPolicy

from tests.support.models import copy_model, write_files

BLOB = "cache/models--owner--name/blobs/0"


@pytest.fixture
def source(llama, tmp_path):
    write_files(tmp_path, {"outside.txt": "{}", BLOB: "{}", "data/other.txt": ""})
    return copy_model(llama, tmp_path / "data/model")


def create_link(path, target):
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


@pytest.mark.parametrize("name", ["NOTICE", "notes.txt", "1_run/log.txt", "pytorch_model.bin"])
def test_symlink_that_is_not_read_or_copied_is_accepted(source, tmp_path, name):
    create_link(source / name, tmp_path / "outside.txt")
    assert PathPolicy(source.parent, ()).resolve_source("model", allow_hub=False) == source
    assert name not in open_source(source).auxiliary_files


@pytest.mark.parametrize(
    ("name", "target", "include"),
    [
        *((name, "outside.txt", ()) for name in ("config.json", "model.safetensors", "tokenizer.json")),
        ("additional_chat_templates/tools.jinja", "outside.txt", ()),
        ("NOTICE", "outside.txt", ("NOTICE",)),
        ("NOTICE", BLOB, ()),
        ("1_Pooling/config.json", BLOB, ()),
    ],
)
def test_symlink_outside_allowed_roots_is_rejected_if_read_or_copied(source, tmp_path, name, target, include):
    create_link(source / name, tmp_path / target)
    with pytest.raises(qm.QuantmillError, match=f"{name}' resolves outside"):
        PathPolicy(source.parent, ()).resolve_source("model", allow_hub=False, include=include)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_symlink_in_the_subdirectory_of_a_transformer_is_rejected(source, tmp_path, name):
    copy_model(source, source.parent / "nested/0_Transformer")
    write_files(source.parent, {"nested/modules.json": [{"path": "0_Transformer"}]})
    create_link(source.parent / "nested/0_Transformer" / name, tmp_path / "outside.txt")
    with pytest.raises(qm.QuantmillError, match=f"{name}' resolves outside"):
        PathPolicy(source.parent, ()).resolve_source("nested", allow_hub=False)
