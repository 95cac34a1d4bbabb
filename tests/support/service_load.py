"""A load test with concurrent clients and jobs. The tests check responses and memory; a benchmark reports timings."""

import http.client
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import safetensors.torch

import quantmill as qm
from quantmill.ops.files.native_file import serialize_tensors

from tests.support.helpers import make_weights
from tests.support.service_helpers import SLOW_JOB_OPTIONS, get_memory_bytes, submit_job, wait_until_progress

MEMORY_BYTES = 256 << 20
# The documented overhead above the limit, for connection buffers and memory that malloc retains.
OVERHEAD_BYTES = 256 << 20
SETTINGS = {"max_memory_bytes": MEMORY_BYTES, "wait_seconds": 1}


def _iter_request_cases():
    """Yields (route, body, expected response) for inputs from 8 KiB to 32 MiB."""
    for row_count, scheme in ((4, "int4"), (32, "fp8"), (512, "nvfp4"), (4096, "int8"), (16384, "mxfp4")):
        x = make_weights(row_count, 1024)
        quantized = qm.quantize(x, scheme)
        native, dequantized = (
            b"".join(serialize_tensors({"w": tensor}, {})[1]) for tensor in (quantized, qm.dequantize(quantized))
        )
        yield f"/v1/quantize?scheme={scheme}", safetensors.torch.save({"w": x}), native
        yield "/v1/dequantize", native, dequantized


def run_load_test(service, source, client_count, seconds, on_start=lambda: None):
    """Returns the status counts, the growth of peak memory, and the job ids. Raises on an incorrect response."""
    request_cases, job_ids = list(_iter_request_cases()), [submit_job(service, source, **SLOW_JOB_OPTIONS)]
    wait_until_progress(service, job_ids[0], 0)
    Path(f"/proc/{service.process.pid}/clear_refs").write_text("5")
    idle_bytes, deadline = get_memory_bytes(service, "VmRSS"), time.monotonic() + seconds

    def run_client(seed):
        rng, statuses = random.Random(seed), Counter()
        with closing(http.client.HTTPConnection("127.0.0.1", service.base_url.port, timeout=120)) as connection:
            while time.monotonic() < deadline:
                route, body, expected = rng.choice(request_cases)
                connection.request("POST", route, body if seed % 4 else iter([body]))
                response = connection.getresponse()
                content = response.read()
                is_retryable_error = (
                    response.status in (429, 503) and response.headers["retry-after"] and b"detail" in content
                )
                is_correct = response.status == 200 and content == expected
                assert is_correct or is_retryable_error, (response.status, content[:200])
                statuses[response.status] += 1
        return statuses

    with ThreadPoolExecutor(client_count) as executor:
        on_start()
        results = executor.map(run_client, range(client_count))
        while time.monotonic() < deadline:
            if service.get(f"/v1/jobs/{job_ids[-1]}").json()["state"] == "succeeded":
                job_ids.append(submit_job(service, source, **SLOW_JOB_OPTIONS))
            time.sleep(0.2)
        statuses = sum(results, Counter())
    return statuses, get_memory_bytes(service, "VmHWM") - idle_bytes, job_ids
