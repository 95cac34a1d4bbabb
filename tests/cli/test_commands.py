import json
import os
import re
import subprocess
import sys

import pytest
import typer
from typer.core import TyperArgument, TyperOption

import quantmill as qm
from quantmill.cli.main import app

from tests.support.models import copy_model, load_strict
from tests.support.processes import run_command


def test_quantize_inspect_and_dequantize(llama, tmp_path):
    result = run_command("quantize", llama, tmp_path / "q", "--scheme", "INT4", "--keep", "*.0.mlp.down_proj")
    assert result.returncode == 0, result.stderr
    assert "100%" in result.stderr
    for line in (
        r"size +1\.0 MB -> ",
        r"bits per weight +\d",
        r"error +\d+\.\d+%",
        r"time +\d",
        "kernel +numba/vector",
    ):
        assert re.search(f"^{line}", result.stdout, re.MULTILINE)
    inspected = run_command("inspect", tmp_path / "q", "--verify").stdout
    assert re.search(r"layers\.\*\.self_attn\.q_proj\.weight +2 +\[192, 192\] +q4f,block=64", inspected)
    assert "all 5 files have the checksums in the manifest" in inspected
    assert (
        json.loads(run_command("dequantize", tmp_path / "q", tmp_path / "plain", "--json").stdout)["format"] == "plain"
    )
    load_strict(tmp_path / "plain")


def test_dry_run_prints_plan_and_writes_nothing(llama, tmp_path):
    options = ("--override", "*.down_proj=int4,block=32", "--runtime", "transformers", "--tensor-parallel", "1")
    stdout = run_command("quantize", llama, tmp_path / "q", "--dry-run", *options).stdout
    assert "block 64, since 128 does not divide 192" in stdout
    assert re.search(r"down_proj\.weight +2 +\[192, 256\] +q4f,block=32.* matches \*\.down_proj", stdout)
    assert re.search(r"^vllm +loads it \(.* tested with the loader of vLLM", stdout, re.MULTILINE)
    assert not list(tmp_path.iterdir())


def test_backends_prints_selected_kernel_and_rejection_reasons():
    assert re.search(r"numba/vector on cpu.*nvfp4 .*reference[^\n]*: \w", run_command("backends").stdout, re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize", "in", "out", "--scheme", "nvfp5"], "Did you mean 'nvfp4'"),
        (["quantize", "in", "out", "--override", "*.mlp"], "as GLOB=SCHEME"),
        (["quantize", "in", "in", "--overwrite"], "is the source"),
        (["quantize", "in", "out"], r"found nan at index [7]"),
        (["quantize", "./absent", "out"], "does not exist"),
        (["quantize", "no-such-owner/no-such-model", "out"], "is not a local path"),
        pytest.param(["parity", "--junit", "s3://bucket/out.xml"], "is a URL", id="junit"),
        (["quantize", "in", "s3://bucket/out"], "is a URL"),
        (["quantize", "in", "out", "--scheme", "int8", "--scheme=int4"], "--scheme takes one value"),
        (["serve", "--host", "0.0.0.0"], "set QUANTMILL_API_KEY"),
    ],
)
def test_failure_prints_one_error_and_creates_no_files(llama, tmp_path, arguments, message):
    copy_model(llama, tmp_path / "in", lambda tensors: tensors["model.norm.weight"][7].fill_(float("nan")))
    result = run_command(*arguments, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("quantizing [")]
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("error: ")
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_every_single_valued_option_is_rejected_when_repeated():
    rejected_count = 0
    for command in typer.main.get_command(app).commands.values():
        arguments = ["x" for parameter in command.params if isinstance(parameter, TyperArgument)]
        for option in (parameter for parameter in command.params if isinstance(parameter, TyperOption)):
            repeated = [*arguments, *([option.opts[0]] if option.is_flag else [option.opts[0], "1"]) * 2]
            if option.multiple or option.is_flag:
                assert command.make_context(command.name, repeated).params[option.name]
            else:
                with pytest.raises(qm.QuantmillError, match=f"{option.opts[0]} takes one value and was given 2 times"):
                    command.make_context(command.name, repeated)
                rejected_count += 1
    assert rejected_count > 20


def test_cli_import_and_scheme_parsing_do_not_import_torch():
    code = "import sys, quantmill.cli.main, quantmill; quantmill.Scheme.parse('int4'); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "numba", "fastapi", "pydantic"} & set(imported)


def test_job_with_warm_cache_does_not_import_unused_libraries(llama, tmp_path):
    for name in ("first", "second"):
        result = run_command("quantize", llama, tmp_path / name, env=os.environ | {"PYTHONVERBOSE": "1"})
        assert result.returncode == 0, result.stderr[-2000:]
    imported = set(re.findall(r"^import '(\w+)", result.stderr, re.MULTILINE))
    assert {"torch", "numba"} <= imported
    assert not imported & {"ml_dtypes", "transformers", "fastapi", "ray", "triton", "cupy"}
