"""Measures calls, bandwidth, views and matmuls on a GPU, against `copy_` and torch. Prints one JSON row per result."""

import argparse
import json
import statistics
import time
from functools import partial
from typing import NamedTuple

import torch

import quantmill as qm
from quantmill.formats.presets import PRESETS

from benchmarks.timing import ERROR_BOUNDS, check_relative_error

BACKENDS = ("cupy", "triton")


class BenchmarkSizes(NamedTuple):
    layer: tuple
    small: tuple
    huge: tuple
    other_layers: tuple
    token_counts: tuple
    # A matmul cycles through 4-bit weights of at least this total size, which exceeds the L2 cache.
    rotated_bytes: int
    repeat_count: int


GPU_SIZES = BenchmarkSizes(
    (14336, 4096), (256, 1024), (131072, 8192), ((4096, 14336), (5120, 3584)), (1, 16, 64, 512), 200 << 20, 50
)
EMULATED_SIZES = BenchmarkSizes((32, 256), (16, 128), (32, 256), (), (1, 20), 0, 1)


def synchronize_device(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def time_calls(device, call, repeat_count):
    """Returns the microseconds per call, as the median of several rounds of `repeat_count` calls."""
    samples = []
    for _ in range(6 if device.type == "cuda" else 2):
        synchronize_device(device)
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            call()
        synchronize_device(device)
        samples.append((time.perf_counter() - start_time) / repeat_count * 1e6)
    return statistics.median(samples[1:])


def time_in_graph(device, call, operands):
    """Returns the microseconds per operand. A CUDA graph excludes the host's launch overhead."""

    def call_on_operands():
        for operand in operands:
            call(operand)

    call(operands[0])
    if device.type != "cuda":
        return time_calls(device, call_on_operands, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call_on_operands()
    return time_calls(device, graph.replay, 10) / len(operands)


def create_weight(shape, device):
    return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(0.02)


def format_backends(measure, pattern="{:.0f}"):
    return ", ".join(f"{backend} {pattern.format(measure(backend))}" for backend in BACKENDS)


def format_shape(shape):
    return "x".join(map(str, shape))


def measure_calls(device, sizes):
    time_call = partial(time_calls, device, repeat_count=sizes.repeat_count)
    for shape in (sizes.layer, sizes.small):
        x = create_weight(shape, device)
        yield f"{format_shape(shape)}, copy_, us", f"{time_call(partial(torch.empty_like(x).copy_, x)):.0f}"
        for preset in PRESETS:
            yield (
                f"{format_shape(shape)}, {preset}, qm.quantize, us",
                format_backends(
                    lambda name, x=x, preset=preset: time_call(partial(qm.quantize, x, preset, backend=name))
                ),
            )
    # The kernel is faster than its launch here, so this measures host time.
    q, tokens = qm.quantize(x, "int4"), x[:1]
    times = format_backends(lambda backend: time_call(partial(qm.linear, tokens, q, backend=backend)))
    yield "qm.linear, host time, us", f"{times}, torch {time_call(partial(torch.nn.functional.linear, tokens, x)):.0f}"
    tensors = {str(index): create_weight((16, 256), device) for index in range(20 * sizes.repeat_count)}
    yield (
        f"qm.quantize_tensors, {len(tensors)} of 16x256, us each",
        format_backends(
            lambda name: (
                time_calls(device, partial(qm.quantize_tensors, tensors, "int4", backend=name), 1) / len(tensors)
            ),
            "{:.1f}",
        ),
    )


def measure_bandwidth(device, sizes):
    x = create_weight(sizes.huge, device)
    out, repeat_count = torch.empty_like(x), min(sizes.repeat_count, 5)
    copy_rate = 2 * x.nbytes / time_calls(device, partial(out.copy_, x), repeat_count)
    yield "device copy, GB/s", f"{copy_rate / 1e3:.0f}"

    def measure_fraction(call, byte_count, backend):
        return byte_count / time_calls(device, partial(call, backend=backend), repeat_count) / copy_rate

    for preset in PRESETS:
        q = qm.quantize(x, preset)
        # A two-level scheme reads the input twice.
        for operation, call, byte_count in (
            ("quantize", partial(qm.quantize, x, preset, out=q), x.nbytes * (1 + q.scheme.two_level) + q.nbytes),
            ("dequantize", partial(qm.dequantize, q, out=out), x.nbytes + q.nbytes),
        ):
            fractions = format_backends(partial(measure_fraction, call, byte_count), "{:.0%}")
            yield f"{x.nbytes / 2**30:.0f} GiB, {preset}, {operation}, of a copy's bandwidth", fractions
        check_relative_error(preset, out, x, ERROR_BOUNDS[q.scheme.value_type.bits])


def measure_views(device, sizes):
    (rows, cols), x = sizes.layer, create_weight(sizes.layer, device)
    q = qm.quantize(x, "int4")
    calls = {
        "contiguous": partial(qm.quantize, x, "int4"),
        "transposed": partial(qm.quantize, create_weight((cols, rows), device).T, "int4"),
        "sliced": partial(qm.quantize, create_weight((rows, 2 * cols), device)[:, :cols], "int4"),
        "per column": partial(qm.quantize, x, "int4,block=-1x1"),
        "packed_dim=1": partial(qm.quantize, x, "int4,packed_dim=1"),
        "contiguous()": q.transpose(0, 1).contiguous,
        "dequantize": partial(qm.dequantize, q),
        "dequantize a transposed view": partial(qm.dequantize, q.transpose(0, 1)),
        "search": partial(qm.quantize, x, "int4", "search"),
    }
    for name, call in calls.items():
        times = format_backends(
            lambda backend, call=call: time_calls(device, partial(call, backend=backend), sizes.repeat_count)
        )
        yield f"{format_shape(sizes.layer)}, int4, {name}, us", times


def measure_matmuls(device, sizes):
    cases = [(sizes.layer, scheme) for scheme in ("int4", "int4,block=32", "nvfp4", "fp8")]
    for shape, scheme in cases + [(shape, "int4") for shape in sizes.other_layers]:
        weights = [create_weight(shape, device) for _ in range(1 + 2 * sizes.rotated_bytes // (shape[0] * shape[1]))]
        packed, ratios = [qm.quantize(weight, scheme) for weight in weights], {}
        for token_count in sizes.token_counts:
            x = create_weight((token_count, shape[1]), device)
            baseline = time_in_graph(device, partial(torch.nn.functional.linear, x), weights)
            expected = x.float() @ qm.dequantize(packed[0], torch.float32).T
            for backend in (None, *BACKENDS):
                multiply = partial(qm.linear, x, backend=backend)
                check_relative_error(f"{scheme} on {backend}", multiply(packed[0]), expected, 4e-3)
                ratios.setdefault(backend or "default", []).append(baseline / time_in_graph(device, multiply, packed))
        yield (
            f"{format_shape(shape)}, {scheme}, matmul over bf16, {' / '.join(map(str, sizes.token_counts))} tokens",
            ", ".join(f"{name} {' / '.join(f'{ratio:.2f}' for ratio in values)}" for name, values in ratios.items()),
        )


SECTIONS = {"calls": measure_calls, "bandwidth": measure_bandwidth, "views": measure_views, "matmuls": measure_matmuls}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--emulate", action="store_true", help="smoke test at tiny sizes; the timings are meaningless")
    options = parser.parse_args()
    device, sizes = (torch.device("cpu"), EMULATED_SIZES) if options.emulate else (torch.device("cuda", 0), GPU_SIZES)
    for section in options.sections or SECTIONS:
        for row in SECTIONS[section](device, sizes):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
