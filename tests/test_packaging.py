"""Tests that the package installs outside the checkout and can quantize a model."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.models import load_strict

ROOT = Path(__file__).parents[1]


def run_command(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree in a new git repository, so that builds do not write to the original."""
    copy = tmp_path / "checkout"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "demo-output", "__pycache__", "*.egg-info")
    )
    run_command("git", "init", "--quiet", cwd=copy)
    run_command("git", "add", ".", cwd=copy)
    run_command(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "--quiet", "-m", "copy", cwd=copy
    )
    return copy


def build_wheel(checkout):
    run_command(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", checkout.parent, checkout
    )
    return next(checkout.parent.glob("*.whl"))


def test_wheel_contains_one_package_and_quantizes_a_model(checkout, llama, tmp_path):
    run_command(
        sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", build_wheel(checkout)
    )
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"bin", "quantmill"}
    code = "import sys, quantmill.checkpoint as c; c.quantize_checkpoint(sys.argv[1], 'out'); print(c.__file__)"
    origin = run_command(
        sys.executable, "-c", code, llama, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    )
    assert Path(origin).is_relative_to(tmp_path / "site")
    load_strict(tmp_path / "out")


@pytest.mark.full
def test_git_url_and_wheel_install_into_new_virtualenv(checkout, llama, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    bin_directory = tmp_path / "venv/bin"
    for index, origin in enumerate([f"git+{checkout.as_uri()}", build_wheel(checkout)]):
        run_command(bin_directory / "pip", "install", "--constraint", ROOT / "constraints.txt", origin)
        run_command(bin_directory / "quantmill", "quantize", llama, f"out{index}", cwd=tmp_path)
        load_strict(tmp_path / f"out{index}")
        run_command(bin_directory / "pip", "uninstall", "--yes", "quantmill")
    shutil.rmtree(tmp_path / "venv")
