"""Time and memory of whole-model jobs on generated checkpoints, and the time to plan 100,000 tensors.

    python -m benchmarks.suites.large_checkpoint DIRECTORY [GIGABYTES...]

DIRECTORY needs free space of 4/3 of the largest checkpoint. The source is evicted from the page cache before each job.
"""

import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from quantmill.checkpoint import quantize_checkpoint

from benchmarks.generated_models import write_model
from benchmarks.timing import print_table

COLUMN_COUNT = 8192
# The largest tensor of a 16 GB checkpoint is then 4.5 GB.
LARGEST_TENSOR_FRACTION = 0.28
PLANNED_TENSOR_COUNT = 100_000


def build_layer_shapes(gigabytes):
    row_count = int(gigabytes * 1e9 / 2 / COLUMN_COUNT)
    largest_row_count = int(row_count * LARGEST_TENSOR_FRACTION)
    other_shapes = {
        f"model.layers.{index}.self_attn.o_proj.weight": ((row_count - largest_row_count) // 32, COLUMN_COUNT)
        for index in range(32)
    }
    return {"model.layers.0.mlp.up_proj.weight": (largest_row_count, COLUMN_COUNT)} | other_shapes


def get_peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run_job(directory, dry_run):
    idle_bytes, start_time = get_peak_memory(), time.perf_counter()
    quantize_checkpoint(directory / "in", directory / "out", "int4", method="absmax", dry_run=dry_run)
    return time.perf_counter() - start_time, get_peak_memory() - idle_bytes


def measure_job(work_directory, shapes, dry_run=False):
    """Runs the job in a new process, so that VmHWM covers only this job."""
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        write_model(Path(directory, "in"), shapes)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            return executor.submit(run_job, Path(directory), dry_run).result()


def main(work_directory, *sizes):
    rows = []
    for gigabytes in map(float, sizes or (0.25, 4, 16)):
        seconds, memory_growth = measure_job(work_directory, build_layer_shapes(gigabytes))
        cells = (f"{gigabytes:g} GB", f"{gigabytes * LARGEST_TENSOR_FRACTION:.2f} GB", f"{seconds:.1f} s")
        rows.append((*cells, f"{gigabytes / seconds:.2f} GB/s", f"{memory_growth / 1e6:.0f} MB"))
    print_table(("source", "largest tensor", "time", "rate", "memory above idle"), rows)
    expert_names = (
        f"model.layers.{index // 1000}.mlp.experts.{index % 1000}.down_proj.weight"
        for index in range(PLANNED_TENSOR_COUNT)
    )
    seconds, memory_growth = measure_job(work_directory, dict.fromkeys(expert_names, (2, 128)), dry_run=True)
    print(f"\nplanning {PLANNED_TENSOR_COUNT:,} tensors: {seconds:.1f} s, {memory_growth / 1e6:.0f} MB above idle")


if __name__ == "__main__":
    main(*sys.argv[1:])
