"""Tests of device probing, kernel self-checks and kernel selection."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import quantmill as qm
from quantmill.backends.cupy.runner import CupyRunner, HostRunner
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.disk_cache import get_cached_file
from quantmill.backends.gpu.kernels import VectorKernel
from quantmill.backends.gpu.runner import CONVERSION_MIN_SM
from quantmill.backends.layout import Layout
from quantmill.backends.numba import kernel as numba
from quantmill.backends.problem import get_problem
from quantmill.backends.triton.runner import TritonRunner
from quantmill.ops.reductions import get_kernel_name
from quantmill.registry.built_in_kernels import create_built_in_kernels
from quantmill.registry.conversion_probe import probe_conversion
from quantmill.registry.devices import require_gpu
from quantmill.registry.probing import probe_gpu_backends
from quantmill.registry.selection import REGISTRY, Registry

from tests.support.helpers import TiesAwayKernel, assert_same_quantized, make_weights

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def build_nvidia_properties(name, compute_capability, faulty_conversions=()):
    conversion_errors = {
        conversion: "wrong"
        if conversion in faulty_conversions
        else None
        if compute_capability >= min_capability
        else "absent"
        for conversion, min_capability in CONVERSION_MIN_SM.items()
    }
    return DeviceProperties(
        name, "nvidia", f"sm_{compute_capability}", conversions={"triton": conversion_errors, "cupy": conversion_errors}
    )


H100 = build_nvidia_properties("H100", 90)
X86 = DeviceProperties("no GPU", "cpu", "x86_64")


def select_kernel_name(
    properties, scheme, operation="quantize", layout=Layout.CONTIGUOUS, backend=None, check=lambda *_: None
):
    registry = Registry(create_built_in_kernels(), probe=lambda _: properties, check=check)
    return registry.select_kernel(operation, qm.Scheme.parse(scheme), GPU, torch.bfloat16, layout, backend).name


@pytest.mark.parametrize(
    ("properties", "int4", "fp8", "nvfp4"),
    [
        (build_nvidia_properties("A100", 80), "cupy/vector", "cupy/vector", "cupy/vector"),
        (build_nvidia_properties("L40S", 89), "cupy/vector", "cupy/vector-hardware", "cupy/vector"),
        (build_nvidia_properties("L40S that rounds twice", 89, ["e4m3"]), "cupy/vector", "cupy/vector", "cupy/vector"),
        (H100, "cupy/vector", "cupy/vector-hardware", "cupy/vector"),
        (build_nvidia_properties("B200", 100), "cupy/vector", "cupy/vector-hardware", "cupy/vector-hardware"),
        (
            replace(H100, name="broken CuPy", unusable={"cupy": "no NVRTC"}),
            "triton/vector",
            "triton/vector-hardware",
            "triton/vector",
        ),
        (DeviceProperties("MI300X", "amd", "gfx942"), "triton/vector", "triton/vector", "triton/vector"),
        (build_nvidia_properties("T4", 75), "reference", "reference", "reference"),
        (X86, "numba/vector", "numba/vector", "numba/vector"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_selection_by_device_properties(properties, int4, fp8, nvfp4):
    assert [select_kernel_name(properties, scheme) for scheme in ("int4", "fp8", "nvfp4")] == [int4, fp8, nvfp4]


@pytest.mark.parametrize(
    ("faulty_backends", "expected"), [((), "cupy"), (("cupy",), "triton"), (("cupy", "triton"), "reference")]
)
def test_feedback_falls_back_to_the_next_gpu_backend(faulty_backends, expected):
    def check_kernel(kernel, *_):
        return "differs" if kernel.backend in faulty_backends else None

    registry = Registry(create_built_in_kernels(), probe=lambda _: H100, check=check_kernel)
    assert registry.select_feedback_kernel(qm.Scheme.parse("int4"), GPU, None).backend == expected


def test_selection_depends_on_layout_operation_and_backend():
    assert select_kernel_name(H100, "int4", "dequantize") == "cupy/vector-hardware"
    assert (
        select_kernel_name(H100, "int4", layout=Layout.RAGGED)
        == select_kernel_name(H100, "int4", "repack")
        == "cupy/strided"
    )
    assert select_kernel_name(H100, "fp8", backend="triton") == "triton/vector-hardware"
    assert (
        select_kernel_name(H100, "fp8", check=lambda kernel, *_: "differs" if kernel.backend == "cupy" else None)
        == "triton/vector-hardware"
    )
    with pytest.raises(qm.QuantmillError, match=r"numba cannot quantize .* on cuda:0 \(it runs on the CPU only\)"):
        select_kernel_name(H100, "int4", backend="numba")


@pytest.mark.parametrize(
    ("scheme", "shape", "numba_kind", "gpu_kind"),
    [
        ("fp8-block", (4, 256, 4304), "vector", "vector"),
        ("int4", (64, 100), "vector", "strided"),
        ("q8s,block=-1x1", (64, 128), "vector", "tiled"),
        ("int4,packed_dim=1", (64, 128), "strided", "tiled"),
        ("int4,packed_dim=1", (60, 128), "strided", "strided"),
    ],
)
def test_no_scheme_falls_back_to_the_reference(scheme, shape, numba_kind, gpu_kind):
    names = [
        get_kernel_name("quantize", qm.Scheme.parse(scheme), shape, torch.bfloat16, CPU, backend)
        for backend in (None, "cupy")
    ]
    assert names == [f"numba/{numba_kind}", f"cupy/{gpu_kind} (emulated)"]


@pytest.mark.parametrize(
    ("properties", "scheme", "out_features", "dtype", "token_bucket", "expected"),
    [
        (H100, "int4", 4096, torch.bfloat16, 1, "GemmKernel cupy/gemm"),
        (H100, "int4", 4096, torch.bfloat16, 64, "GemmKernel triton/gemm"),
        (H100, "int4", 4096, torch.float32, 16, "GemvKernel cupy/vector"),
        (H100, "int4", 4096, torch.bfloat16, 512, "HalfMatmulKernel cupy/vector-hardware"),
        (H100, "int4,packed_dim=1", 4096, torch.float16, 32, "HalfMatmulKernel cupy/strided"),
        (H100, "int4", 255, torch.bfloat16, 512, "DequantizeMatmulKernel cupy/vector"),
        (H100, "int4", 4096, torch.float32, 32, "DequantizeMatmulKernel cupy/vector"),
        (X86, "int4", 4096, torch.bfloat16, 16, "GemvKernel numba/vector"),
        (X86, "int4", 4096, torch.bfloat16, 32, "DequantizeMatmulKernel numba/vector"),
        (X86, "q4s,block=48", 4096, torch.bfloat16, 1, "DequantizeMatmulKernel numba/vector"),
    ],
)
def test_matmul_selection_by_scheme_dtype_and_token_count(
    properties, scheme, out_features, dtype, token_bucket, expected
):
    registry = Registry(create_built_in_kernels(), probe=lambda _: properties, check=lambda *_: None)
    problem = get_problem(qm.Scheme.parse(scheme), (out_features, 4096), dtype)
    kernel = registry.select_matmul_kernel(problem, GPU, problem.layout | problem.matmul_flags, None, token_bucket)
    assert f"{type(kernel).__name__} {kernel.name}" == expected


@pytest.mark.parametrize("in_features", [8, 48])
def test_gemv_passes_self_check_for_irregular_block_that_spans_the_row(in_features):
    qm.linear(torch.ones(in_features), qm.quantize(torch.ones(4, in_features), f"q8s,block={in_features}"))
    assert not REGISTRY.disabled_kernels


def test_backend_without_matmul_kernel_rejects_linear():
    q = qm.quantize(torch.ones(4, 16), "int8")
    with REGISTRY.prefer_kernels(TiesAwayKernel()), pytest.raises(qm.QuantmillError, match="no kernel for this oper"):
        qm.linear(torch.ones(16), q, backend="faulty")


def test_emulation_requires_environment_variable(monkeypatch):
    qm.quantize(make_weights(2, 16), "int4", backend="cupy")
    monkeypatch.delenv("QUANTMILL_EMULATE")
    with pytest.raises(qm.QuantmillError, match="QUANTMILL_EMULATE=1 is not set"):
        qm.quantize(make_weights(2, 16), "int4", backend="cupy")


def test_capabilities_report_selection_and_rejection_reasons():
    choices = [choice for choice in qm.capabilities()["choices"] if choice["device"] == "cpu"]
    assert {(choice["kernel"], choice["for_strided"]) for choice in choices} == {("numba/vector", "numba/strided")}
    reasons = {other["kernel"]: other["reason"] for other in choices[0]["others"]}
    assert reasons["reference"] == "numba/vector ranks higher"
    assert reasons["triton/vector"] == "requires an NVIDIA or AMD GPU, got vendor 'cpu'"
    assert reasons["cupy/vector (emulated)"] == "emulation requires an explicit backend"


def test_incorrect_kernel_is_disabled_and_next_is_selected(caplog):
    x = make_weights(4, 128)
    with REGISTRY.prefer_kernels(TiesAwayKernel()):
        assert_same_quantized(qm.quantize(x, "int4"), qm.quantize(x, "int4", backend="reference"))
        assert "kernel disabled on cpu: faulty quantize" in caplog.text
        assert "data differ from the reference on ties" in qm.capabilities([])["dropped"][0]["reason"]
        with pytest.raises(qm.QuantmillError, match="disabled: data differ"):
            qm.quantize(x, "int4", backend="faulty")


def test_kernel_with_compile_error_is_disabled():
    class FailingKernel(numba.VectorKernel):
        def quantize(self, *_):
            raise SyntaxError("no compiler")

    with REGISTRY.prefer_kernels(FailingKernel()):
        assert qm.quantize(torch.ones(4), "q8s").codes().tolist() == [127] * 4
        assert [disabled.reason for disabled in REGISTRY.disabled_kernels] == ["SyntaxError: no compiler"]


@pytest.mark.parametrize("conversion", CONVERSION_MIN_SM)
def test_probe_accepts_correct_conversion_and_reports_missing_one(conversion):
    kernel = VectorKernel(HostRunner(), hardware=False)
    assert probe_conversion(kernel, conversion, CPU, build_nvidia_properties("B200", 100)) is None
    assert (
        probe_conversion(kernel, conversion, CPU, build_nvidia_properties("T4", 75))
        == f"sm_75 has no {conversion} conversion"
    )
    kernel.runner.stop_worker()


def test_probe_detects_double_rounding():
    class DoubleRoundingKernel(numba.VectorKernel):
        def quantize(self, problem, x, *rest):
            return super().quantize(problem, x.clamp(-448, 448).half().float(), *rest)

    assert "the e4m3 conversion is incorrect" in probe_conversion(DoubleRoundingKernel(), "e4m3", CPU, H100)


def test_library_load_error_does_not_stop_other_probes():
    def raise_import_error():
        raise ImportError("libnvrtc.so.13: cannot open")

    properties = probe_gpu_backends(
        DeviceProperties("A", "nvidia", "sm_80"), CPU, {CupyRunner(): raise_import_error, TritonRunner(): lambda: "3.6"}
    )
    assert properties.unusable == {"cupy": "cupy does not load: ImportError: libnvrtc.so.13: cannot open"}
    assert properties.conversions["triton"]["e4m3"] == "sm_80 has no e4m3 conversion"
    assert "the bf16 conversion does not run" in properties.conversions["triton"]["bf16"]


def test_self_check_cache_is_keyed_by_library_versions(tmp_path):
    code = """
import torch, quantmill as qm, quantmill.registry.self_check as check
original = check.generate_input
check.generate_input = lambda *arguments, **options: print("checking") or original(*arguments, **options)
qm.quantize(torch.ones(2, 128), "int4")"""

    def runs_self_check(prelude=""):
        environment = os.environ | {"QUANTMILL_CACHE_DIR": str(tmp_path)}
        return "checking" in subprocess.check_output([sys.executable, "-c", prelude + code], env=environment, text=True)

    (tmp_path / "ml_dtypes-99.dist-info").mkdir()
    (tmp_path / "ml_dtypes-99.dist-info/METADATA").write_text("Name: ml_dtypes\nVersion: 99\n")
    upgrades = [f"import sys; sys.path.insert(0, {str(tmp_path)!r})", "import numba; numba.__version__ = '99'"]
    assert [runs_self_check(), runs_self_check(), *map(runs_self_check, upgrades)] == [True, False, True, True]


def test_require_gpu_raises_without_gpu(monkeypatch):
    monkeypatch.setattr("quantmill.registry.devices.get_available_devices", lambda: [CPU])
    with pytest.raises(qm.QuantmillError, match="a GPU is required, but none is usable"):
        require_gpu()


def test_each_block_width_bucket_is_checked_before_use():
    class LongRowBugKernel(numba.VectorKernel):
        def quantize(self, problem, x, precomputed_scales, out):
            amax = super().quantize(problem, x, precomputed_scales, out)
            out.data[:] ^= x.shape[-1] > 8192
            return amax

    x = make_weights(2, 14336)
    with REGISTRY.prefer_kernels(LongRowBugKernel()):
        qm.quantize(x[:, :4096].contiguous(), "int8")
        assert not REGISTRY.disabled_kernels
        assert_same_quantized(qm.quantize(x, "int8"), qm.quantize(x, "int8", backend="reference"))


def test_capabilities_depend_on_row_length():
    class ShortRowKernel(numba.VectorKernel):
        name = "short rows"

        def get_unsupported_reason(self, request, properties):
            return "its rows are too long" if request.block_width_bucket > 256 else None

    with REGISTRY.prefer_kernels(ShortRowKernel()):
        short, long = (qm.capabilities("int8", (4, columns))["choices"][0] for columns in (256, 4096))
    assert (short["kernel"], long["kernel"]) == ("short rows", "numba/vector")
    assert long["others"][0] == {"kernel": "short rows", "reason": "its rows are too long"}


@pytest.mark.parametrize("corrupt_content", [b"", b"compi"])
def test_corrupt_cache_file_is_rewritten(tmp_path, corrupt_content):
    def get_cache_entry(content):
        return get_cached_file("cubin", str(tmp_path), lambda path: path.write_bytes(content))

    get_cache_entry(b"compiled").write_bytes(corrupt_content)
    assert get_cache_entry(b"compiled again").read_bytes() == b"compiled again"
    assert get_cache_entry(b"not needed").read_bytes() == b"compiled again"
