"""Runs the parity checks, tests and benchmarks that require a real GPU, and prints one table."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.timing import print_table

ROOT = Path(__file__).parents[2]
LOG_DIRECTORY = ROOT / "build/gpu-check-logs"
# In seconds. The checks are dominated by compilation and run in parallel; the benchmarks then run one at a time.
CHECK_TIMEOUT, BENCHMARK_TIMEOUT, TOTAL_TIMEOUT = 280, 100, 560
KERNEL_SECTIONS = ("matmuls", "calls", "views", "bandwidth")
BENCHMARKS = [*(("kernels", section) for section in KERNEL_SECTIONS), ("processes", "job"), ("processes", "service")]
PYTEST_ARGUMENTS = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu and not full"]
PARITY_SCRIPT = """
import sys, quantmill
report = quantmill.parity(backends=sys.argv[1], dtypes=sys.argv[2], {options})
print(*report["problems"], *report["mismatches"], sep="\\n")
print(report["cases"], "cases,", len(report["mismatches"]), "mismatches")
sys.exit(not report["ok"])"""


def run_process(name, arguments, deadline, environment):
    log = LOG_DIRECTORY / f"{name.replace(' ', '-').replace(',', '')}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=file, stderr=file, env=environment, cwd=ROOT, start_new_session=True
        )
        try:
            exit_code = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            exit_code = "timeout"
    lines = log.read_text().strip().splitlines() or [""]
    summary = lines[-1] if exit_code == 0 else f"FAILED ({exit_code}); see {log.relative_to(ROOT)}"
    return exit_code, lines, [name, summary]


def find_gpu_test_files():
    """Collecting all of tests/ would import FastAPI, which this script does not require."""
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    return [path for path in paths if re.search(r"mark\.gpu|\b(GPU_)?TARGETS\b", path.read_text())]


def iter_checks(is_emulated):
    options = "schemes='int4', shapes=[(3, 256)]" if is_emulated else "require='cuda'"
    # These runs compile the benchmarks' kernels, and check their results. Their timings are discarded.
    for section in () if is_emulated else KERNEL_SECTIONS:
        yield f"first run of {section}", ["-m", "benchmarks.gpu.kernels", section]
    for backend in ("cupy", "triton"):
        for dtype in ("bfloat16", "float16", "float32"):
            yield f"parity, {backend}, {dtype}", ["-c", PARITY_SCRIPT.format(options=options), backend, dtype]
        for path in find_gpu_test_files():
            yield f"{path.stem}, {backend}", [*PYTEST_ARGUMENTS, "-k", backend, path]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true", help="smoke-test this script on the CPU, under emulation")
    is_emulated, start_time = parser.parse_args().emulate, time.monotonic()
    if not is_emulated and not torch.cuda.is_available():
        raise SystemExit("torch.cuda.is_available() is False, so no checks were run")
    LOG_DIRECTORY.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"QUANTMILL_EMULATE": str(int(is_emulated))}
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        results = list(
            executor.map(
                lambda check: run_process(*check, start_time + CHECK_TIMEOUT, environment | {"OMP_NUM_THREADS": "2"}),
                iter_checks(is_emulated),
            )
        )
    rows = [row for exit_code, _, row in results if exit_code != 0 or not row[0].startswith("first run")]
    for module, section in BENCHMARKS:
        deadline = time.monotonic() + BENCHMARK_TIMEOUT
        deadline = deadline if is_emulated else min(deadline, start_time + TOTAL_TIMEOUT)
        arguments = ["-m", f"benchmarks.gpu.{module}", section, *sys.argv[1:]]
        results.append(run_process(section, arguments, deadline, environment))
        exit_code, lines, row = results[-1]
        rows += [json.loads(line) for line in lines if line.startswith('["')] + [row] * (exit_code != 0)
    device = "emulation" if is_emulated else torch.cuda.get_device_name()
    print_table([f"on {device}, in {time.monotonic() - start_time:.0f} s", "result"], rows)
    sys.exit(any(status != 0 for status, *_ in results))


if __name__ == "__main__":
    main()
