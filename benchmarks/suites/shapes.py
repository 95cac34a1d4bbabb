"""Sizes from 4 KB to 2 GB, in shapes that were not used for tuning. ggml runs its nearest format, in blocks of 32."""

from functools import partial

import quantmill as qm

from benchmarks.baselines.ggml_baseline import build_ggml_pairs
from benchmarks.baselines.torch_baselines import build_torch_pairs
from benchmarks.conversions import (
    build_conversion_pair,
    check_conversion_pair,
    compare_pair_timings,
    compare_with_baselines,
)
from benchmarks.timing import allocate_like, create_random_weight

SHAPES = [(2, 1024), (576, 1536), (4304, 1152)]
LARGE_SHAPES = [(151936, 896), (1, 1 << 26), (131072, 8192)]
SMALL_TENSOR_COUNT = 4000


def run_suite(options):
    for shape in SHAPES + LARGE_SHAPES * (not options.quick):
        weight = create_random_weight(*shape)
        out, repeat_count = allocate_like(weight), max(1, min(200, (1 << 23) // weight.numel()))
        # Above 1 GiB, the baseline for `mxfp4` takes minutes.
        for scheme_text in ("int4", "int8", "mxfp4")[: 2 if weight.nbytes > 1 << 30 else 3]:
            baselines = build_ggml_pairs(qm.Scheme.parse(scheme_text), weight, out)
            yield from compare_with_baselines(
                f"`{scheme_text}`, {shape[0]}×{shape[1]}", weight, scheme_text, out, baselines, repeat_count
            )
    yield from _measure_small_tensors(SMALL_TENSOR_COUNT // (10 if options.quick else 1))


def _measure_small_tensors(tensor_count):
    """Times sequential calls on `tensor_count` tensors of 40 different shapes."""
    weights = [create_random_weight(1 + index % 40, 256, seed=index) for index in range(tensor_count)]
    outputs, scheme = list(map(allocate_like, weights)), qm.Scheme.parse("int4")
    quantmill_pairs = [build_conversion_pair(weight, "int4", out) for weight, out in zip(weights, outputs, strict=True)]
    torch_pairs = [
        build_torch_pairs(scheme, *buffers, include_compiled=False)["torch, eager"]
        for buffers in zip(weights, outputs, strict=True)
    ]
    check_conversion_pair("torch", torch_pairs[-1], weights[-1], scheme, outputs[-1])
    copies = [(partial(out.copy_, weight),) * 2 for weight, out in zip(weights, outputs, strict=True)]
    case = f"`int4`, {tensor_count} tensors of up to 20 KB"
    baselines, limits = {"torch, eager": _chain_pairs(torch_pairs)}, {"copy": _chain_pairs(copies)}
    return compare_pair_timings(case, _chain_pairs(quantmill_pairs), baselines, limits)


def _chain_pairs(pairs):
    return [lambda calls=calls: [call() for call in calls] for calls in zip(*pairs, strict=True)]
