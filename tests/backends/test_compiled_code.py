"""Checks the GPU kernels without a GPU, by inspecting their compiled code and running them under sanitizers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import quantmill as qm
from quantmill.backends.cupy.runner import HostRunner
from quantmill.backends.gpu.runner import CONVERSION_MIN_SM
from quantmill.backends.gpu.strided_planning import Strides, plan_strided
from quantmill.backends.gpu.tiled_planning import plan_tiled
from quantmill.backends.problem import get_problem
from quantmill.formats.presets import PRESETS
from quantmill.registry.built_in_kernels import create_gpu_kernels
from quantmill.registry.selection import REGISTRY

from benchmarks.gpu.compiled_code import compile_launch, record_feedback_launch, record_launches
from tests.support.helpers import assert_equals_reference, assert_same_quantized, make_weights, mark_full_except

# `make test` installs it.
OLDEST_TRITON = Path(sys.prefix, "triton-oldest")
NVIDIA_TARGETS = [pytest.param(sm, marks=[] if sm == 90 else pytest.mark.full) for sm in (80, 89, 90, 100, 120)]
# For the tiled kernels and the gemm. Before sm_90, two Triton kernel configs spill two registers.
MAX_SPILLED_BYTES = {("triton", 80): 8, ("triton", 89): 8}
parametrize_backends = pytest.mark.parametrize("backend", ["triton", "cupy"])
CONVERSION_INSTRUCTIONS = {
    "e4m3": "cvt.rn.satfinite.e4m3x2.f32",
    "e5m2": "cvt.rn.satfinite.e5m2x2.f32",
    "e2m1": "cvt.rn.satfinite.e2m1x2.f32",
    "bf16": ".bf16x2.f32",
}


def compile_last_launch(backend, target, *arguments, **options):
    return compile_launch(backend, record_launches(backend, *arguments, **options)[-1], target)


def assert_exact_and_in_registers(code, max_spilled_bytes=0):
    assert not re.findall(r"\b(?:div\.full|\w+\.approx|[\w.]+\.ftz)\b", code.text)
    # Without a rounding mode, the assembler may fuse these.
    assert not re.findall(r"\b(?:mul|add|sub)\.f32\b", code.text)
    assert code.spilled_bytes <= max_spilled_bytes


def assert_128_bit_accesses(code, operation):
    name = "STG" if operation == "dequantize" else "LDG"
    accesses = [instruction for instruction in code.instructions if instruction.startswith(name)]
    # Only the accesses to a scale and to the global scale may be smaller than 128 bits.
    assert (
        sum(".128" not in instruction for instruction in accesses)
        <= 2
        <= sum(".128" in instruction for instruction in accesses)
    )


@parametrize_backends
@pytest.mark.parametrize("sm", NVIDIA_TARGETS)
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("operation", ["quantize", "dequantize"])
def test_default_kernel_of_each_preset_is_exact_and_vectorized(backend, sm, preset, operation):
    conversion = qm.Scheme.parse(preset).value if operation == "quantize" else "bf16"
    in_hardware = sm >= CONVERSION_MIN_SM.get(conversion, 999)
    code = compile_last_launch(backend, sm, operation, preset, kind="hardware" if in_hardware else "vector")
    assert_exact_and_in_registers(code)
    assert_128_bit_accesses(code, operation)
    assert [name for name, text in CONVERSION_INSTRUCTIONS.items() if text in code.text] == [conversion] * in_hardware


@parametrize_backends
@pytest.mark.parametrize(
    ("sm", "value", "kind"),
    [(80, "e4m3", "vector"), (89, "e5m2", "hardware"), (100, "e2m1", "hardware"), (120, "e2m1", "hardware")],
)
def test_conversion_instructions_on_other_nvidia_targets(backend, sm, value, kind):
    code = compile_last_launch(backend, sm, "quantize", f"{value},block=32", kind=kind)
    assert_exact_and_in_registers(code)
    assert (CONVERSION_INSTRUCTIONS[value] in code.text) == (kind == "hardware")


@parametrize_backends
@pytest.mark.parametrize("sm", NVIDIA_TARGETS)
@pytest.mark.parametrize(
    ("operation", "scheme", "shape", "dtype"),
    [
        ("amax", "nvfp4", (4096, 4096), torch.bfloat16),
        ("quantize", "q8s", (4096, 4096), torch.float16),
        ("quantize", "q2f,block=row", (64, 28672), torch.float32),
        ("quantize", "e2m1,block=128x128", (300, 4096), torch.bfloat16),
        ("quantize", "int4", (1152, 4304), torch.float16),
        ("quantize", "mxfp4", (1 << 16, 1 << 16), torch.bfloat16),
        ("dequantize", "e5m2,block=row", (64, 28672), torch.float32),
        ("dequantize", "q2s,block=16", (1 << 16, 1 << 16), torch.float16),
    ],
    ids=str,
)
def test_large_tiles_other_dtypes_and_int64_indices(backend, sm, operation, scheme, shape, dtype):
    recorded = record_launches(backend, operation, scheme, shape, dtype)[-1]
    assert recorded.launch.config.use_int64_indices == (shape[0] * shape[1] >= 2**31)
    code = compile_launch(backend, recorded, sm)
    assert_exact_and_in_registers(code)
    assert any(".128" in instruction for instruction in code.instructions)


@parametrize_backends
@pytest.mark.parametrize("sm", NVIDIA_TARGETS)
@pytest.mark.parametrize("operation", ["amax", "quantize", "errors", "dequantize", "repack"])
def test_strided_kernels_are_exact_and_do_not_spill(backend, sm, operation):
    assert_exact_and_in_registers(
        compile_last_launch(backend, sm, operation, "e2m1,block=3x5,packed_dim=1", (20, 37), kind="strided")
    )


@parametrize_backends
@pytest.mark.parametrize("sm", NVIDIA_TARGETS)
def test_two_level_search_launches_three_exact_kernels(backend, sm):
    recorded = record_launches(backend, "search", "nvfp4")
    assert [record.launch.config.kernel_name for record in recorded] == [
        "vector_amax",
        "reduce_global_scale",
        "vector_search",
    ]
    for record in recorded:
        assert_exact_and_in_registers(compile_launch(backend, record, sm))


@parametrize_backends
@pytest.mark.parametrize("sm", NVIDIA_TARGETS)
@pytest.mark.parametrize(
    ("operation", "scheme", "transposed"),
    [
        ("amax", "q8s", ["tensor"]),
        ("quantize", "int4", ["tensor"]),
        ("dequantize", "q4f,block=128x1,packed_dim=1", ["data"]),
        ("repack", "q4f,block=128x1,packed_dim=1", ["data"]),
        pytest.param("quantize", "nvfp4,packed_dim=1", [], marks=pytest.mark.full),
        pytest.param("quantize", "q8s,block=-1x1", [], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_tiled_kernels_use_128_bit_accesses(backend, sm, operation, scheme, transposed):
    code = compile_last_launch(backend, sm, operation, scheme, kind="tiled", transposed=transposed)
    assert_exact_and_in_registers(code, MAX_SPILLED_BYTES.get((backend, sm), 0))
    if operation != "repack":
        # Each thread processes 64 elements of 16 bits.
        assert code.instructions.count("STG.E.128" if operation == "dequantize" else "LDG.E.128") == 8


@pytest.mark.parametrize(
    "preset", [name if name == "nvfp4" else pytest.param(name, marks=pytest.mark.full) for name in PRESETS]
)
@pytest.mark.parametrize("kind", ["vector", "strided"])
@pytest.mark.parametrize("operation", ["quantize", "dequantize"])
def test_triton_kernels_compile_for_amd(operation, kind, preset):
    code = compile_last_launch("triton", "gfx942", operation, preset, kind=kind)
    assert code.spilled_bytes == 0
    assert ".amdhsa_float_denorm_mode_32 3" in code.text
    if operation == "quantize":
        assert "v_div_fixup_f32" in code.instructions
    if kind == "vector":
        assert any(instruction.endswith("_dwordx4") for instruction in code.instructions)


@pytest.mark.parametrize(
    ("operation", "scheme", "options"),
    [
        ("quantize", "nvfp4", {"kind": "tiled", "transposed": ["tensor"]}),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("search", "nvfp4", {}),
                ("dequantize", "int4", {"kind": "tiled", "transposed": ["tensor"]}),
                ("repack", "int4,packed_dim=1", {"kind": "tiled"}),
            ]
        ),
    ],
    ids=str,
)
def test_every_launch_of_a_call_fits_an_amd_workgroup(operation, scheme, options):
    for recorded in record_launches("triton", operation, scheme, **options):
        # AMD's warps have 64 lanes.
        assert 2 * recorded.launch.config.thread_count <= 1024
        assert compile_launch("triton", recorded, "gfx942").spilled_bytes == 0


parametrize_matmul_targets = pytest.mark.parametrize(
    ("backend", "target"),
    [
        ("cupy", 90),
        ("triton", 90),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("cupy", 80), ("cupy", 120), ("triton", 80), ("triton", 100), ("triton", "gfx942")]
        ),
    ],
)


def assert_deterministic_and_in_registers(code, max_spilled_bytes=0):
    assert code.spilled_bytes <= max_spilled_bytes
    # ATOMS, a shared-memory atomic, is allowed: sm_100 uses it to allocate tensor memory.
    assert not any(
        instruction.startswith(("ATOM.", "ATOMG", "RED.", "REDG")) or "atomic" in instruction
        for instruction in code.instructions
    )


@parametrize_matmul_targets
@pytest.mark.parametrize(("preset", "token_count"), [("int4", 1), ("nvfp4", 16), ("fp8-block", 4)])
def test_gemv_keeps_accumulators_in_registers(backend, target, preset, token_count):
    recorded = record_launches(backend, "linear", preset, (256, 16384), token_count=token_count)
    gemv, reduction = (compile_launch(backend, record, target) for record in recorded)
    assert_deterministic_and_in_registers(gemv)
    assert_deterministic_and_in_registers(reduction)
    assert any(".128" in instruction or "dwordx4" in instruction for instruction in gemv.instructions)


@parametrize_matmul_targets
@pytest.mark.parametrize(
    ("scheme", "token_count", "dtype"),
    [("int4", 1, torch.bfloat16), ("q4s,block=32", 32, torch.bfloat16), ("fp8", 16, torch.float16)],
    ids=str,
)
def test_gemm_runs_on_tensor_cores(backend, target, scheme, token_count, dtype):
    recorded = record_launches(backend, "linear", scheme, dtype=dtype, kind="gemm", token_count=token_count)[0]
    code = compile_launch(backend, recorded, target)
    assert_deterministic_and_in_registers(code, MAX_SPILLED_BYTES.get((backend, target), 0))
    assert any("MMA" in instruction or "mfma" in instruction for instruction in code.instructions)


@parametrize_matmul_targets
@pytest.mark.parametrize("preset", mark_full_except(["int4"], PRESETS))
def test_feedback_kernel_is_exact_and_deterministic(backend, target, preset):
    code = compile_launch(backend, record_feedback_launch(backend, preset), target)
    assert_deterministic_and_in_registers(code)
    if isinstance(target, int):
        assert_exact_and_in_registers(code)
        assert "fma." not in code.text


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Triton 3.6 has no build for Python 3.15")
def test_every_triton_kernel_compiles_with_oldest_release():
    assert OLDEST_TRITON.is_dir(), f"{OLDEST_TRITON} is missing; `make test` installs it"
    command = [sys.executable, "-m", "tests.support.compile_triton_kernels"]
    environment, root = os.environ | {"PYTHONPATH": str(OLDEST_TRITON)}, Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Triton 3.6.")


def test_kernel_config_count_is_bounded_across_shapes():
    shapes = [(1 + size % 7, 128 + 16 * size) for size in range(300)]
    for scheme, max_config_count in (("int4", 2), ("int8", 7)):
        assert (
            len({record_launches("cupy", "quantize", scheme, shape)[-1].launch.config for shape in shapes})
            <= max_config_count
        )


@pytest.mark.parametrize(("row_stride", "use_int64_indices"), [(2**30, True), (2**20, False)])
def test_large_strides_select_int64_indices(row_stride, use_int64_indices):
    problem, strides = (
        get_problem(qm.Scheme.parse("int4"), (4, 128), torch.bfloat16),
        Strides((row_stride, 1), (16, 1), (1, 1)),
    )
    assert plan_strided("quantize", problem, strides, 256).config.use_int64_indices == use_int64_indices
    assert plan_tiled("quantize", problem, strides).config.use_int64_indices == use_int64_indices


@pytest.fixture(scope="module")
def sanitized():
    runner = HostRunner(sanitize=True)
    with REGISTRY.prefer_kernels(*create_gpu_kernels([runner])):
        yield runner
    runner.stop_worker()


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        ("nvfp4", (16, 48)),
        ("q2s,block=3x5,packed_dim=1", (2, 17, 7)),
        *(pytest.param(preset, (130, 144), marks=pytest.mark.full) for preset in PRESETS),
        pytest.param("q8s", (3, 20_000), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_cuda_codec_kernels_pass_asan_and_ubsan(sanitized, scheme, shape):
    assert_equals_reference(make_weights(*shape), scheme, "cupy")
    view = qm.quantize(make_weights(*shape), scheme).transpose(0, 1)
    assert_same_quantized(view.contiguous("cupy"), view.contiguous("reference"))


@pytest.mark.parametrize("scheme", ["q4s,block=16", *(pytest.param(name, marks=pytest.mark.full) for name in PRESETS)])
def test_cuda_gemm_passes_asan_and_ubsan(sanitized, scheme):
    q, x = qm.quantize(make_weights(19, 160), scheme), make_weights(3, 160, scale=1)
    torch.testing.assert_close(qm.linear(x, q, backend="cupy"), qm.linear(x, q))
    assert not REGISTRY.disabled_kernels


def test_asan_detects_out_of_bounds_read(sanitized, capfd):
    launch = record_launches("cupy", "quantize", "mxfp4", (3, 64))[-1].launch
    truncated_input, data, scales = (torch.zeros(size, dtype=torch.int16) for size in (3 * 64 - 1, 48, 3))
    sanitized.stop_worker()
    with pytest.raises(qm.QuantmillError, match="worker process exited"):
        sanitized.prepare_launcher(launch, truncated_input.device)(truncated_input, data, scales, None, None, None)
    assert "AddressSanitizer" in capfd.readouterr().err
