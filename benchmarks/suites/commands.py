"""Time from process start until the output is flushed to disk. Sources are in the page cache."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import quantmill as qm
from quantmill.checkpoint.sources.compressed_source import group_compressed_tensors
from quantmill.checkpoint.sources.source import open_source
from quantmill.checkpoint.storage.chunking import Region
from quantmill.checkpoint.streaming.task_context import TaskContext
from quantmill.registry.devices import CPU

from benchmarks.baselines import llm_compressor_baseline
from benchmarks.generated_models import write_model
from benchmarks.timing import ERROR_BOUNDS, BenchmarkResult, check_relative_error, measure_min_times

COMMAND = Path(sys.executable).with_name("quantmill")
CHECKED_TENSOR = "model.layers.0.mlp.down_proj.weight"


def download_model(options):
    return open_source(f"HuggingFaceTB/SmolLM2-{135 if options.quick else 360}M-Instruct").path


def measure_command(command, output, **environment):
    """Returns seconds and peak anonymous memory in bytes, which excludes libraries and memory-mapped sources."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    with tempfile.TemporaryFile("w+") as log:
        start_time, peak_memory = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        while process.poll() is None:
            with suppress(OSError, TypeError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_memory = max(peak_memory, 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
            time.sleep(0.02)
        os.sync()
        log.seek(0)
        if process.returncode:
            raise SystemExit(log.read()[-2000:])
    return time.perf_counter() - start_time, peak_memory


def check_model(source, output, scheme):
    def read_first_rows(directory):
        tensor = group_compressed_tensors(open_source(directory)).tensors[CHECKED_TENSOR]
        with TaskContext(CPU, None) as task_context:
            return task_context.read_values(tensor, Region((0, 0), (128, tensor.shape[1])))

    check_relative_error(
        output, read_first_rows(output), read_first_rows(source), ERROR_BOUNDS[qm.Scheme.parse(scheme).value_type.bits]
    )


def _measure_quantize(options, label, source, output, scheme, methods, round_count):
    commands = {
        method: [COMMAND, "quantize", source, output, "--scheme", scheme, "--method", method] for method in methods
    }
    commands["cp"] = ["cp", "-rL", "--reflink=never", source, output]
    if options.baseline_python:
        commands["llm-compressor"] = [options.baseline_python, llm_compressor_baseline.__file__, source, output, scheme]
    results = {name: [] for name in commands}
    for _ in range(round_count):
        for name, command in commands.items():
            # The kernel may have evicted the source from the page cache during the previous command.
            subprocess.run(["cat", *source.glob("*.safetensors")], stdout=subprocess.DEVNULL, check=True)
            results[name].append(measure_command(command, output))
            check_model(source, output, scheme)
    fastest = {name: min(samples) for name, samples in results.items()}
    baselines = {name: fastest[name][0] for name in fastest.keys() & {"llm-compressor"}}
    for method in methods:
        memory = " vs ".join(f"{fastest[name][1] / 1e6:.0f} MB" for name in (method, *baselines))
        yield BenchmarkResult(
            f"{label} to `{scheme}` by `{method}`", fastest[method][0], baselines, {"`cp`": fastest["cp"][0]}, memory
        )


def _measure_startup(source, output, directory):
    command, cache_directory = [COMMAND, "quantize", source, output], str(directory / "caches")
    cold_seconds, warm_seconds = (
        measure_command(command, output, NUMBA_CACHE_DIR=cache_directory, QUANTMILL_CACHE_DIR=cache_directory)[0]
        for _ in range(2)
    )
    note = f"{cold_seconds - warm_seconds:.1f} s more"
    yield BenchmarkResult("the first run, with empty caches", cold_seconds, {}, {"the second": warm_seconds}, note)
    seconds, python_seconds = measure_min_times(
        *(
            lambda arguments=arguments: subprocess.run(arguments, capture_output=True, check=True)
            for arguments in ([COMMAND, "--help"], [sys.executable, "-c", ""])
        )
    )
    yield BenchmarkResult("`quantmill --help`", seconds, {}, {"starting Python": python_seconds})


def _measure_dequantize(label, source, quantized_directory, output):
    seconds, memory = min(
        measure_command([COMMAND, "dequantize", quantized_directory, output], output) for _ in range(2)
    )
    check_model(source, output, "int4")
    import_seconds, _ = measure_command([sys.executable, "-c", "import torch, numba"], output)
    yield BenchmarkResult(
        f"`dequantize` of {label}", seconds, {}, {"importing torch and Numba": import_seconds}, f"{memory / 1e6:.0f} MB"
    )


def run_suite(options):
    source, gigabytes = download_model(options), 1 if options.quick else 8
    label = "SmolLM2-135M" if options.quick else "SmolLM2-360M"
    with tempfile.TemporaryDirectory(dir=options.work_directory) as name:
        directory, output = Path(name), Path(name, "out")
        yield from _measure_startup(source, directory / "quantized", directory)
        yield from _measure_dequantize(label, source, directory / "quantized", output)
        for scheme in ("int4",) if options.quick else ("int4", "fp8", "nvfp4"):
            yield from _measure_quantize(options, label, source, output, scheme, ["search"], 1 if options.quick else 2)
        layer_indices = range(round(gigabytes * 1e9 / 2 / 4096 / 14336))
        shapes = {f"model.layers.{index}.mlp.down_proj.weight": (4096, 14336) for index in layer_indices}
        large_model = write_model(directory / "large", shapes, shard_count=4)
        yield from _measure_quantize(
            options, f"{gigabytes} GB in four shards", large_model, output, "int4", ["search", "absmax"], 1
        )
