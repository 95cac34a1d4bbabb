"""Runs the benchmark suites. Prints a table for each: quantmill's time, the fastest baseline's, and a limit."""

import argparse
import json
import os
from importlib import import_module
from pathlib import Path

SUITES = ["presets", "shapes", "schemes", "layouts", "methods", "matmul", "generation", "commands", "http_service"]
HEADINGS = ["case", "quantmill", "fastest baseline", "its time", "speedup", "limit", "its time", "time over limit", ""]


def format_duration(seconds):
    unit, seconds_per_unit = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / seconds_per_unit:.3g} {unit}"


def format_cells(result):
    cells = [result.case, format_duration(result.seconds)]
    for times, exponent in ((result.baselines, 1), (result.limits, -1)):
        name = min(times, key=times.get, default=None)
        ratio = (times[name] / result.seconds) ** exponent if name else None
        cells += [name, format_duration(times[name]), f"{ratio:.2f}×"] if name else [""] * 3
    return [*cells, result.note]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, metavar="SUITE", help="any of %(choices)s; default: all")
    parser.add_argument("--quick", action="store_true", help="smaller inputs, fewer cases, and no compiled baselines")
    parser.add_argument("--baseline-python", help="Python executable with llmcompressor, which is otherwise skipped")
    parser.add_argument("--work-directory", type=Path, default=Path(".bench"), help="needs 25 GB of free space")
    options = parser.parse_args()
    options.shape = (4096, 4096) if options.quick else (14336, 4096)
    options.work_directory.mkdir(parents=True, exist_ok=True)
    # Enables huge pages for the baselines' temporary tensors. torch reads the variable once, so import it afterwards.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    import quantmill as qm

    from benchmarks.timing import print_table

    device_name = qm.capabilities([])["devices"][0]["name"]
    print(f"On {device_name}. The default weight is {options.shape[0]}×{options.shape[1]} bf16.")
    for suite in options.suites or SUITES:
        module = import_module(f"benchmarks.suites.{suite}")
        print(f"\n## {suite}\n\n{module.__doc__}\n", flush=True)
        results = list(module.run_suite(options))
        table = [HEADINGS, *map(format_cells, results)]
        headings, *body = zip(*(column for column in zip(*table, strict=True) if any(column[1:])), strict=True)
        print_table(headings, body)
        records = [result._asdict() for result in results]
        (options.work_directory / f"{suite}.json").write_text(json.dumps(records, indent=1))


if __name__ == "__main__":
    main()
