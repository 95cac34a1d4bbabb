"""Interleaved timing, which keeps ratios stable on a noisy machine."""

import time
from typing import NamedTuple

import torch

from quantmill.backends.memory import allocate_tensor

# A function with at least three samples is not timed again once they total this duration.
TIME_BUDGET_SECONDS = 1.0
# Bits per code -> upper bound of the relative error on normally distributed weights.
ERROR_BOUNDS = {8: 0.06, 4: 0.3, 2: 0.99}


class BenchmarkResult(NamedTuple):
    """`baselines` (other libraries) and `limits` (reference operations, such as a copy) map names to seconds."""

    case: str
    seconds: float
    baselines: dict
    limits: dict
    note: str = ""


def measure_min_times(*functions, round_count=15):
    """Returns each function's minimum time in seconds. Calls are interleaved, so that noise affects all equally."""
    times = [[] for _ in functions]
    for _ in range(round_count):
        for samples, function in zip(times, functions, strict=True):
            if len(samples) < 3 or sum(samples) < TIME_BUDGET_SECONDS:
                start = time.perf_counter()
                function()
                samples.append(time.perf_counter() - start)
    return list(map(min, times))


def compare_timings(case, function, baselines, limits, repeat_count=1):
    """Each sample is `repeat_count` consecutive calls, for functions that are too fast to time individually."""

    def build_repeater(call):
        def repeat_call():
            for _ in range(repeat_count):
                call()

        return repeat_call

    repeaters = map(build_repeater, (function, *baselines.values(), *limits.values()))
    times = (seconds / repeat_count for seconds in measure_min_times(*repeaters))
    return BenchmarkResult(
        case, next(times), {name: next(times) for name in baselines}, {name: next(times) for name in limits}
    )


def check_relative_error(name, actual, expected, max_error):
    """Exits unless the relative L2 error is below `max_error`. Compares only the first and last 2**18 elements."""
    actual, expected = (
        torch.cat([tensor.flatten()[: 1 << 18], tensor.flatten()[-1 << 18 :]]).float() for tensor in (actual, expected)
    )
    if not (error := (actual - expected).norm() / expected.norm()) < max_error:
        raise SystemExit(f"{name}: the relative error must be below {max_error}, got {error}")


def allocate_like(tensor):
    """Allocates on huge pages, like every benchmark buffer, so that page size does not bias a comparison."""
    buffer = allocate_tensor((tensor.numel(),), tensor.dtype, tensor.device)
    return buffer.zero_().as_strided(tensor.shape, tensor.stride())


def create_random_weight(*shape, dtype=torch.bfloat16, seed=0):
    weight = allocate_tensor(shape, dtype, torch.device("cpu"))
    # Sampling gigabytes is slower than the benchmark, so the noise repeats. A prime period keeps blocks distinct.
    noise = torch.randn(min(weight.numel(), 4_194_301), generator=torch.Generator().manual_seed(seed)).mul_(0.02)
    for chunk in weight.view(-1).split(len(noise)):
        chunk.copy_(noise[: len(chunk)])
    return weight


def print_table(headings, rows):
    for cells in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(cells) + " |", flush=True)
