"""An output's modes, and what `overwrite` may replace."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, inspect_checkpoint, quantize_checkpoint

from tests.support.helpers import make_weights
from tests.support.models import assert_rejected, copy_model, write_files


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def source(llama, tmp_path):
    """A model that every user can read."""
    directory = copy_model(llama, tmp_path / "in")
    write_files(directory, {"LICENSE": "MIT", "1_Pooling/config.json": {}})
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return directory


@pytest.fixture
def single_file(tmp_path):
    tmp_path.chmod(0o755)
    qm.save_file({"w": make_weights(8, 128)}, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def get_modes(directory):
    """Returns the modes of the directories and of the files."""
    paths = [directory, *directory.rglob("*")]
    return {get_mode(path) for path in paths if path.is_dir()}, {get_mode(path) for path in paths if path.is_file()}


@pytest.mark.parametrize("restricted", ["in", "out"])
@pytest.mark.parametrize(
    ("name", "mode", "directory_mode", "file_mode"),
    [
        (".", 0o755, 0o755, 0o644),
        (".", 0o700, 0o700, 0o600),
        (".", 0o750, 0o750, 0o640),
        ("model.safetensors", 0o600, 0o700, 0o600),
        ("model.safetensors", 0o444, 0o755, 0o644),
    ],
)
def test_output_modes_are_limited_by_source_and_previous_output(
    source, tmp_path, restricted, name, mode, directory_mode, file_mode
):
    quantize_checkpoint(source, tmp_path / "out")
    (tmp_path / restricted / name).chmod(mode)
    quantize_checkpoint(source, tmp_path / "out", overwrite=True)
    assert get_modes(tmp_path / "out") == ({directory_mode}, {file_mode})


def test_a_private_auxiliary_file_restricts_only_its_copy(source, tmp_path):
    (source / "LICENSE").chmod(0o600)
    (source / "1_Pooling").chmod(0o700)
    quantize_checkpoint(source, tmp_path / "out")
    modes = [get_mode(tmp_path / "out" / name) for name in ("LICENSE", "1_Pooling", "model.safetensors", ".")]
    assert modes == [0o600, 0o700, 0o644, 0o755]


def test_group_permissions_are_not_granted_to_another_group(source, tmp_path):
    other_groups = [os.getegid() + 1] if os.geteuid() == 0 else sorted(set(os.getgroups()) - {os.getegid()})
    if not other_groups:
        pytest.skip("needs a second group")
    os.chown(source, -1, other_groups[0])
    source.chmod(0o750)
    quantize_checkpoint(source, tmp_path / "out")
    assert get_modes(tmp_path / "out") == ({0o700}, {0o600})


@pytest.mark.parametrize("has_staging_directory", [False, True])
def test_staging_directory_is_private(source, tmp_path, has_staging_directory):
    if has_staging_directory:
        (tmp_path / ".out.partial").mkdir(mode=0o755)
    modes = set()
    quantize_checkpoint(source, tmp_path / "out", progress=lambda *_: modes.add(get_mode(tmp_path / ".out.partial")))
    assert modes == {0o700}


@pytest.mark.parametrize("restricted", ["in.safetensors", "out"])
def test_a_single_file_and_its_reports_stay_private(single_file, tmp_path, restricted):
    quantize_checkpoint(single_file, tmp_path / "out")
    assert {get_mode(path) for path in tmp_path.glob("out*")} == {0o644}
    (tmp_path / restricted).chmod(0o600)
    quantize_checkpoint(single_file, tmp_path / "out", overwrite=True)
    assert [get_mode(path) for path in tmp_path.glob("out*")] == [0o600] * 3


@pytest.mark.parametrize("name", ["in/model.safetensors", "link.safetensors"])
def test_a_single_file_in_a_private_directory_gives_a_private_output(source, tmp_path, name):
    tmp_path.chmod(0o755)
    source.chmod(0o700)
    (tmp_path / "link.safetensors").symlink_to(source / "model.safetensors")
    quantize_checkpoint(tmp_path / name, tmp_path / "out")
    assert [get_mode(path) for path in tmp_path.glob("out*")] == [0o600] * 3


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_save_file_keeps_the_mode_of_the_file_that_it_replaces(single_file, mode):
    assert get_mode(single_file) == 0o644
    single_file.chmod(mode)
    qm.save_file({"new": make_weights(2)}, single_file)
    assert (get_mode(single_file), list(qm.load_file(single_file))) == (mode, ["new"])


def edit_last_byte(path):
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_overwrite_rejects_edited_weights(source, tmp_path):
    quantize_checkpoint(source, output := tmp_path / "out")
    quantize_checkpoint(source, output, overwrite=True, dry_run=True)
    edit_last_byte(output / "model.safetensors")
    assert_rejected(r"model\.safetensors was edited", tmp_path, source, output, overwrite=True)


def test_overwrite_rejects_weights_that_were_edited_during_the_job(source, tmp_path):
    quantize_checkpoint(source, output := tmp_path / "out")
    file = output / "model.safetensors"
    with pytest.raises(qm.QuantmillError, match=r"model\.safetensors was edited"):
        quantize_checkpoint(source, output, overwrite=True, progress=lambda *_: file.write_bytes(b"edited"))
    assert file.read_bytes() == b"edited"


def test_overwrite_rejects_a_single_file_that_was_edited_or_has_no_manifest(single_file, tmp_path):
    quantize_checkpoint(single_file, output := tmp_path / "out")
    qm.save_file(qm.load_file(output) | {"added": make_weights(2)}, output)
    assert_rejected("out was edited", tmp_path, single_file, output, overwrite=True)
    (tmp_path / "out.quantmill.json").unlink()
    assert_rejected("not an output of quantmill with its quantmill.json", tmp_path, single_file, output, overwrite=True)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_edited_page_of_a_single_file_is_not_replaced(single_file, tmp_path, is_deleted):
    quantize_checkpoint(single_file, output := tmp_path / "out")
    if is_deleted:
        output.unlink()
    edit_last_byte(page := tmp_path / "out.quantmill.html")
    assert_rejected(r"out\.quantmill\.html was edited", tmp_path, single_file, output, overwrite=True)
    page.unlink()
    quantize_checkpoint(single_file, output, overwrite=True)


def test_overwrite_accepts_a_manifest_without_a_page_checksum(single_file, tmp_path):
    quantize_checkpoint(single_file, output := tmp_path / "out")
    manifest = json.loads((tmp_path / "out.quantmill.json").read_text())
    del manifest["page_sha256"]
    write_files(tmp_path, {"out.quantmill.json": manifest})
    quantize_checkpoint(single_file, output, overwrite=True)


def test_overwrite_rejects_an_output_that_the_source_links_to(source, tmp_path):
    quantize_checkpoint(source, output := tmp_path / "out")
    (source / "2_Dense").symlink_to(output)
    assert_rejected("links into the output", tmp_path, source, output, overwrite=True)


@pytest.mark.parametrize("is_killed", [False, True])
def test_single_file_is_replaceable_after_interruption_between_renames(single_file, tmp_path, monkeypatch, is_killed):
    def rename_reports_only(path, target):
        if target == output:
            raise KeyboardInterrupt
        os.replace(path, target)  # noqa: PTH105

    quantize_checkpoint(single_file, output := tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_reports_only)
        if is_killed:
            patch.setattr("quantmill.checkpoint.storage.staging._recover_replacement", lambda _: None)
        with pytest.raises(KeyboardInterrupt):
            quantize_checkpoint(single_file, output, "int8", overwrite=True)
    assert is_killed or inspect_checkpoint(output, verify=True)["verified"]["checked"]
    quantize_checkpoint(single_file, output, "fp8", overwrite=True)
    assert inspect_checkpoint(output, verify=True)["tensors"]["w"]["scheme"].startswith("e4m3")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "LICENSE", "1_Pooling"])
def test_overwrite_rejects_an_output_that_the_source_links_into(source, tmp_path, name):
    quantize_checkpoint(source, output := tmp_path / "out")
    linked = shutil.copytree(output, tmp_path / "linked", ignore=lambda *_: [name])
    (linked / name).symlink_to(output / name)
    assert_rejected("links into the output", tmp_path, linked, output, job=dequantize_checkpoint, overwrite=True)


@pytest.mark.parametrize("output", ["s3://bucket/model", "hf://owner/name", "file:///tmp/out", Path("gs://bucket/a")])
def test_url_output_is_rejected(llama, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    for job in (quantize_checkpoint, dequantize_checkpoint):
        assert_rejected("is a URL; write to a local path", tmp_path, llama, output, job=job)
    assert_rejected("is a URL; write to a local path", tmp_path, {"w": make_weights(2)}, output, job=qm.save_file)


PRINT_ERRORS = """
import sys, quantmill as qm
from quantmill.checkpoint import inspect_checkpoint, quantize_checkpoint
for call in (
    lambda: quantize_checkpoint("in", "locked/out", dry_run=True),
    lambda: quantize_checkpoint("in", "out", overwrite=True),
    lambda: inspect_checkpoint("locked/out", verify=True),
    lambda: inspect_checkpoint("out", verify=True),
):
    try:
        print(call())
    except qm.QuantmillError as error:
        print(repr(error))
"""


def test_unreadable_path_raises_permission_error(source, tmp_path):
    # Without these capabilities, root is subject to mode bits too.
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"], check=False).returncode):
        pytest.skip("root cannot drop its capabilities here")
    for name in ("out", "locked/out"):
        quantize_checkpoint(source, tmp_path / name)
    write_files(tmp_path, {"out/private/notes.txt": ""})
    locked_directories = [tmp_path / "locked", tmp_path / "out/private"]
    for directory in locked_directories:
        directory.chmod(0)
    errors = subprocess.check_output([*prefix, sys.executable, "-c", PRINT_ERRORS], cwd=tmp_path, text=True)
    for directory in locked_directories:
        directory.chmod(0o700)
    assert ["Permission denied" in line for line in errors.splitlines()] == [True] * 4, errors
