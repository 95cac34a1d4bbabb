"""Latency of /healthz and peak memory of the service, with 64 concurrent clients while jobs run."""

import http.client
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.timing import print_table
from tests.support.processes import start_service

CLIENT_COUNT, DURATION_SECONDS = 64, 20


def measure_health_latency(port, load_running):
    """Runs in a separate process, so that GIL contention with the client threads does not add to the latencies."""
    latencies = []
    load_running.wait()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while load_running.is_set():
            start_time = time.perf_counter()
            connection.request("GET", "/healthz")
            connection.getresponse().read()
            latencies.append(1e3 * (time.perf_counter() - start_time))
            time.sleep(0.01)
    return latencies


def main():
    from tests.support.service_fixtures import save_large_llama
    from tests.support.service_load import MEMORY_BYTES, SETTINGS, run_load_test

    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as directory,
        start_service(model_roots=directory, **SETTINGS) as service,
        context.Manager() as manager,
        ProcessPoolExecutor(1, context) as executor,
    ):
        load_running = manager.Event()
        latencies = executor.submit(measure_health_latency, service.base_url.port, load_running)
        source = save_large_llama(Path(directory, "large"))
        try:
            statuses, memory_growth, _ = run_load_test(
                service, source, CLIENT_COUNT, DURATION_SECONDS, load_running.set
            )
        finally:
            load_running.clear()
        percentiles = statistics.quantiles(latencies.result(), n=100)
    rows = [
        *((f"responses with status {status}", str(count)) for status, count in sorted(statuses.items())),
        (f"peak memory above idle, with a limit of {MEMORY_BYTES >> 20} MiB", f"{memory_growth >> 20} MiB"),
        ("/healthz, median", f"{percentiles[49]:.1f} ms"),
        ("/healthz, 99th percentile", f"{percentiles[98]:.1f} ms"),
    ]
    print_table((f"{CLIENT_COUNT} clients for {DURATION_SECONDS} s", ""), rows)


if __name__ == "__main__":
    main()
