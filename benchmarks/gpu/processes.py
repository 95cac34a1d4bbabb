"""Measures a large job, service startup and HTTP batches on a GPU, end to end. Prints one JSON row per result."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import safetensors.torch

from benchmarks.generated_models import write_model
from benchmarks.suites.commands import check_model, measure_command
from benchmarks.timing import create_random_weight, measure_min_times
from tests.support.processes import start_service

COMMAND = (sys.executable, "-m", "quantmill")


def measure_job(directory, is_emulated):
    layer_count, shape = (4, (128, 256)) if is_emulated else (64, (4096, 14336))
    shapes = {f"model.layers.{index}.mlp.down_proj.weight": shape for index in range(layer_count)}
    source, output = write_model(directory / "source", shapes, shard_count=4), directory / "output"
    commands = {
        device: [*COMMAND, "quantize", source, output, "--scheme", "int4", "--device", device]
        for device in (["cpu"] if is_emulated else ["cuda", "cpu"])
    }
    commands["cp"] = ["cp", "-r", "--reflink=never", source, output]
    subprocess.run(["cat", *source.glob("*.safetensors")], stdout=subprocess.DEVNULL, check=True)
    seconds = {}
    for name, command in commands.items():
        # The first run fills the kernel caches.
        seconds[name] = min(measure_command(command, output)[0] for _ in range(1 if name == "cp" else 2))
        check_model(source, output, "int4")
    size = sum(file.stat().st_size for file in source.iterdir())
    yield (
        f"{size / 1e9:.1f} GB to int4, whole process, s",
        ", ".join(f"{name} {duration:.1f}" for name, duration in seconds.items()),
    )
    yield "importing torch, s", f"{measure_command([sys.executable, '-c', 'import torch'], output)[0]:.1f}"


def measure_service(directory, is_emulated):
    if not find_spec("fastapi"):
        yield "the service", "not measured: FastAPI is not installed"
        return
    names = ("QUANTMILL_CACHE_DIR", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    start_time = time.perf_counter()
    with (
        mock.patch.dict(os.environ, {name: str(directory / name) for name in names}),
        start_service(COMMAND) as client,
    ):
        yield "the service is ready, with empty caches, s", f"{time.perf_counter() - start_time:.1f}"

        def post_batch(body, **query):
            client.post("/v1/quantize", params={"scheme": "int4"} | query, content=body).raise_for_status()

        batches = (
            [(3, (16, 256), "absmax")] if is_emulated else [(1000, (16, 256), "absmax"), (8, (4096, 4096), "search")]
        )
        for count, shape, method in batches:
            body = safetensors.torch.save(
                {f"w{index}": create_random_weight(*shape, seed=index) for index in range(count)}
            )
            queries = {"default": {}, "numba": {"backend": "numba"}, "cupy": {"backend": "cupy"}}
            times = measure_min_times(
                *(partial(post_batch, body, method=method, **query) for query in queries.values())
            )
            yield (
                f"HTTP, {count} tensors of {shape[0]}x{shape[1]} by {method}, ms",
                ", ".join(f"{name} {duration * 1e3:.0f}" for name, duration in zip(queries, times, strict=True)),
            )


SECTIONS = {"job": measure_job, "service": measure_service}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--emulate", action="store_true", help="smoke test at tiny sizes; the timings are meaningless")
    options = parser.parse_args()
    for section in options.sections or SECTIONS:
        with tempfile.TemporaryDirectory() as directory:
            for row in SECTIONS[section](Path(directory), options.emulate):
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
