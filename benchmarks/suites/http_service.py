"""Median latency of HTTP batches, compared with a FastAPI route that only transfers the same number of bytes."""

import http.client
import socket
import statistics
import subprocess
import sys
import time
import timeit
from contextlib import closing, contextmanager
from functools import partial

import safetensors.torch

from benchmarks.suites.commands import COMMAND, check_model, download_model, measure_command
from benchmarks.timing import ERROR_BOUNDS, BenchmarkResult, check_relative_error, create_random_weight
from tests.support.processes import start_service

# (label, shapes, round count, requests per round). Consecutive requests amortize a server's wake-up latency.
CASES = (("256 MiB, 16 tensors", [(2048, 4096)] * 16, 7, 1), ("64 KiB, 1 tensor", [(32, 1024)], 20, 100))
QUANTIZE_PATH, DEQUANTIZE_PATH = "/v1/quantize?scheme=int4", "/v1/dequantize"


@contextmanager
def run_baseline_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", "benchmarks.baselines.baseline_server", str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.terminate()


def post_body(connection, path, body):
    """Uses http.client, because the higher overhead of httpx would hide the difference between the servers."""
    connection.request("POST", path, body, {"Content-Type": "application/octet-stream"})
    response = connection.getresponse()
    content = response.read()
    assert response.status == 200, content
    return content


def _measure_batches(options, service, baseline_port):
    with (
        closing(http.client.HTTPConnection("127.0.0.1", service.base_url.port)) as service_connection,
        closing(http.client.HTTPConnection("127.0.0.1", baseline_port)) as baseline_connection,
    ):
        for label, shapes, round_count, request_count in CASES:
            tensors = {f"w{index}": create_random_weight(*shape, seed=index) for index, shape in enumerate(shapes)}
            unquantized = safetensors.torch.save(tensors)
            quantized = post_body(service_connection, QUANTIZE_PATH, unquantized)
            dequantized = post_body(service_connection, DEQUANTIZE_PATH, quantized)
            check_relative_error(label, safetensors.torch.load(dequantized)["w0"], tensors["w0"], ERROR_BOUNDS[4])
            for path, body, response in (
                (QUANTIZE_PATH, unquantized, quantized),
                (DEQUANTIZE_PATH, quantized, dequantized),
            ):
                routes = [
                    (service_connection, path),
                    (baseline_connection, f"/buffer?{len(response)}"),
                    (baseline_connection, f"/discard?{len(response)}"),
                ]
                times = [[] for _ in routes]
                for _ in range(3 if options.quick else round_count):
                    for samples, route in zip(times, routes, strict=True):
                        samples += timeit.repeat(partial(post_body, *route, body), repeat=request_count, number=1)
                seconds, buffering_seconds, discarding_seconds = map(statistics.median, times)
                yield BenchmarkResult(
                    f"`{path}`, {label}",
                    seconds,
                    {"baseline route": buffering_seconds},
                    {"discarding the body": discarding_seconds},
                )


def _measure_job(service, source):
    """Returns the seconds from the job's submission to its last event."""
    start_time = time.perf_counter()
    job = service.post("/v1/jobs", json={"source": str(source), "output": "out", "overwrite": True}).json()
    service.get(f"/v1/jobs/{job['id']}/events")
    seconds = time.perf_counter() - start_time
    if (job := service.get(f"/v1/jobs/{job['id']}").json())["state"] != "succeeded":
        raise SystemExit(job["detail"])
    check_model(source, service.data_directory / "out", "int4")
    return seconds


def run_suite(options):
    source = download_model(options)
    # Snapshot files in the Hugging Face cache are symlinks to blobs, two directories up.
    with start_service(model_roots=source.parents[1]) as service, run_baseline_server() as baseline_port:
        yield from _measure_batches(options, service, baseline_port)
        output = service.data_directory / "by-command"
        samples = [
            (_measure_job(service, source), measure_command([COMMAND, "quantize", source, output], output)[0])
            for _ in range(2)
        ]
    job_seconds, command_seconds = map(min, zip(*samples, strict=True))
    yield BenchmarkResult("a job on SmolLM2", job_seconds, {}, {"the command": command_seconds})
