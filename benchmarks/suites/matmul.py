"""Single-token matmul with a packed weight. Calls rotate among copies of the weight to avoid CPU cache hits."""

from functools import partial

import torch

import quantmill as qm
from quantmill.formats.presets import PRESETS

from benchmarks.baselines.ggml_baseline import build_ggml_matmul_factory
from benchmarks.baselines.onnx_baseline import build_onnx_int4_factory
from benchmarks.baselines.torch_baselines import build_torch_int4_factory
from benchmarks.timing import (
    ERROR_BOUNDS,
    BenchmarkResult,
    allocate_like,
    check_relative_error,
    compare_timings,
    create_random_weight,
    measure_min_times,
)

# (in_features, out_features)
SHAPES = [(4096, 4096), (4096, 6144), (4096, 24576), (12288, 4096), (4096, 151936)]
ROTATED_BYTES = 192 << 20
MEMORY_READ = "read"


def build_rotation(create_call, nbytes):
    """Returns (function, copy count). The function runs on enough weight copies to exceed the CPU cache."""
    calls = [create_call() for _ in range(-(-ROTATED_BYTES // nbytes))]
    return (lambda: [call() for call in calls]), len(calls)


def measure_matmuls(factories, expected):
    """Returns the seconds per matmul, by name. Checks each result against `expected` first."""
    rotations = {name: build_rotation(create_call, nbytes) for name, (create_call, nbytes) in factories.items()}
    for name, (call_all, _) in rotations.items():
        if name != MEMORY_READ:
            check_relative_error(name, call_all()[0], expected, ERROR_BOUNDS[4])
    times = measure_min_times(*(call_all for call_all, _ in rotations.values()), round_count=7)
    return {
        name: seconds / copy_count for (name, (_, copy_count)), seconds in zip(rotations.items(), times, strict=True)
    }


def measure_shape(in_features, out_features):
    weight, x = create_random_weight(out_features, in_features), create_random_weight(1, in_features, seed=1)
    int4 = qm.quantize(weight, "int4")
    factories = {
        "bf16": (
            lambda: partial(torch.nn.functional.linear, x, allocate_like(weight).copy_(weight)),
            weight.nbytes,
        ),
        "torch int4": (build_torch_int4_factory(int4, x), int4.nbytes),
        "onnxruntime": (build_onnx_int4_factory(int4, x), int4.nbytes),
        "ggml Q4_0": (build_ggml_matmul_factory(weight, x), int4.nbytes),
    }
    for preset in PRESETS:
        factories[preset] = (
            lambda preset=preset: partial(qm.linear, x, qm.quantize(weight, preset)),
            qm.quantize(weight, preset).nbytes,
        )
    # Memory bandwidth bound: a sum reads the same number of bytes with negligible arithmetic.
    word_count = int4.nbytes // 4
    factories[MEMORY_READ] = (lambda: create_random_weight(word_count, dtype=torch.float32).sum, int4.nbytes)
    return measure_matmuls(factories, torch.nn.functional.linear(x, weight).float().flatten())


def run_suite(options):
    for in_features, out_features in SHAPES[: 1 if options.quick else None]:
        times = measure_shape(in_features, out_features)
        baselines = {name: times[name] for name in ("bf16", "torch int4", "onnxruntime", "ggml Q4_0")}
        speedups = ", ".join(f"{seconds / times['int4']:.1f}× {name}" for name, seconds in baselines.items())
        shape, limits = f"{in_features}×{out_features}", {MEMORY_READ: times[MEMORY_READ]}
        yield BenchmarkResult(f"`int4`, {shape}", times["int4"], baselines, limits, speedups)
        for preset in PRESETS:
            if preset != "int4":
                yield BenchmarkResult(f"`{preset}`, {shape}", times[preset], {"bf16": times["bf16"]}, {})
    weight, x = create_random_weight(16, 128), create_random_weight(1, 128)
    q, bf16_baseline = qm.quantize(weight, "int4"), {"bf16": partial(torch.nn.functional.linear, x, weight)}
    for actual in (qm.linear(x, q), qm.QuantizedLinear(q)(x)):
        check_relative_error("int4", actual, bf16_baseline["bf16"](), ERROR_BOUNDS[4])
    yield compare_timings("`int4`, 128×16", partial(qm.linear, x, q), bf16_baseline, {}, repeat_count=1000)
    yield compare_timings(
        "`int4`, 128×16, as a module", partial(qm.QuantizedLinear(q), x), bf16_baseline, {}, repeat_count=1000
    )
