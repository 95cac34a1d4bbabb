"""Tests that the parity check reports mismatches, and fails when it compares nothing."""

import json
import shlex
from xml.etree import ElementTree

import pytest
import torch

import quantmill as qm
from quantmill.backends.matmul.dequantize_matmul import DequantizeMatmulKernel
from quantmill.backends.numba.kernel import VectorKernel
from quantmill.cli.display.parity_reports import write_junit
from quantmill.registry.selection import REGISTRY

from tests.support.helpers import TiesAwayKernel, make_weights
from tests.support.processes import run_command

SMALL_OPTIONS = {"schemes": ["int4"], "dtypes": ["bfloat16"], "shapes": [(3, 256)]}


class ShapeDependentBugKernel(VectorKernel):
    """Is incorrect only for tensors with 9 rows, which the self-check does not use."""

    backend = name = "faulty"

    def quantize(self, problem, x, precomputed_scales, out):
        amax = super().quantize(problem, x, precomputed_scales, out)
        if len(x) == 9:
            out.data[4:6, 2] ^= 0x10
        return amax


def test_all_backends_match_and_emulation_is_reported():
    report = qm.parity(**SMALL_OPTIONS, require="cpu")
    on_cpu = {entry["name"]: entry["emulated"] for entry in report["backends"] if entry["device"] == "cpu"}
    assert on_cpu == {"reference": False, "numba": False, "triton": True, "cupy": True}
    assert (report["ok"], report["cases"], report["mismatches"], report["skipped"]) == (True, 5, [], [])


def test_mismatch_reports_index_values_and_reproduction_command(tmp_path):
    x = make_weights(9, 128)
    faulty_kernel = ShapeDependentBugKernel()
    with REGISTRY.prefer_kernels(faulty_kernel, DequantizeMatmulKernel(faulty_kernel)):
        report = qm.parity("int4", "faulty", tensors={"w<\x00>": x})
        built_in_mismatch = qm.parity(["int4"], ["faulty"], ["bf16"], [(9, 128)], seed=7)["mismatches"][0]
    (mismatch,), code = report["mismatches"], qm.quantize(x, "int4").codes()[4, 17].item()
    assert not report["ok"]
    assert (mismatch["backend"], mismatch["part"], mismatch["count"], mismatch["index"]) == (
        "faulty",
        "codes",
        2,
        [4, 17],
    )
    assert (mismatch["input"], mismatch["got"], mismatch["expected"]) == (
        repr(x[4, 17].item()),
        str(code ^ 1),
        str(code),
    )
    assert shlex.split(built_in_mismatch["reproduce"])[-6:] == [
        "--dtype",
        "bfloat16",
        "--shape",
        "9x128",
        "--seed",
        "7",
    ]
    write_junit(report, tmp_path / "parity.xml")
    assert "at [4, 17]" in ElementTree.parse(tmp_path / "parity.xml").find("testcase/failure").get("message")


def test_disabled_kernel_fails_parity_despite_correct_fallback():
    faulty_kernel = TiesAwayKernel()
    faulty_kernel.backend = "numba"
    with REGISTRY.prefer_kernels(faulty_kernel):
        report = qm.parity(**SMALL_OPTIONS, backends=["numba"])
    assert (report["ok"], report["mismatches"]) == (False, [])
    assert "faulty was disabled" in report["problems"][0]


def test_built_in_inputs_detect_tie_rounding_bug(monkeypatch):
    monkeypatch.setattr(REGISTRY, "_check", lambda *_: None)
    with REGISTRY.prefer_kernels(TiesAwayKernel()):
        mismatches = qm.parity(["int4", "int8", "fp8", "mxfp4", "nvfp4"], "faulty", "float32", [(3, 256)])["mismatches"]
    assert sum(entry["part"] == "codes" and entry["case"].endswith("ties, row-major") for entry in mismatches) == 5


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"backends": ["reference"]}, "fewer than two backends"),
        ({"backends": []}, "fewer than two backends"),
        ({"backends": ["numba"], "require": ["cuda"]}, "cuda is required"),
        ({"backends": ["cupy"], "require": ["cpu"]}, "cpu is required"),
        ({"backends": ["numba"], "schemes": []}, "no case is valid"),
        ({"backends": ["numba"], "schemes": ["fp8-block"], "shapes": [(8,)]}, "no case is valid"),
    ],
)
def test_parity_fails_when_nothing_required_is_compared(options, problem):
    report = qm.parity(**SMALL_OPTIONS | options)
    assert not report["ok"]
    assert problem in report["problems"][0]


def test_unavailable_backend_fails_parity_only_if_requested(monkeypatch):
    monkeypatch.delenv("QUANTMILL_EMULATE")
    monkeypatch.setattr("quantmill.ops.parity.runner.get_available_devices", lambda: [torch.device("cpu")])
    assert "triton cannot run" in qm.parity(**SMALL_OPTIONS, backends=["numba", "triton"])["problems"][0]
    report = qm.parity(**SMALL_OPTIONS)
    assert report["ok"]
    assert [entry["case"] for entry in report["skipped"]] == ["every case on cupy", "every case on triton"]


def test_parity_over_http(service, tmp_path):
    options = SMALL_OPTIONS | {"backends": ["numba"]}
    assert service.post("/v1/parity", json=options).json()["ok"]
    assert service.post("/v1/parity", json=options | {"require": ["cuda:99"]}).status_code == 409
    assert service.post("/v1/parity", json=options | {"requires": ["cuda"]}).status_code == 422
    qm.save_file({"w": make_weights(4, 64), "ids": torch.arange(3)}, tmp_path / "tensors")
    report = json.loads(
        run_command(
            "parity", "--url", service.base_url, "--tensors", tmp_path / "tensors", "--scheme", "nvfp4", "--json"
        ).stdout
    )
    assert (report["ok"], report["cases"], report["skipped"]) == (
        True,
        1,
        [{"case": "ids", "reason": "int64 is not quantized"}],
    )


def test_command_exit_code_and_junit_report(tmp_path):
    options = ["parity", "--backend", "numba", "--scheme", "int4", "--dtype", "bf16", "--shape", "3x256"]
    assert run_command(*options).stdout.endswith("ok: 5 cases, 0 mismatches\n")
    assert run_command(*options, "--require", "cuda:99", "--junit", tmp_path / "parity.xml").returncode == 1
    suite = ElementTree.parse(tmp_path / "parity.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("6", "1")
