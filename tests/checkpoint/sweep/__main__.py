"""Quantizes a tiny random model of each type, and prints whether the output is right, rejected or wrong."""

import argparse
import gc
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

# Libraries read these when they are imported.
os.environ.setdefault("TQDM_DISABLE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
os.environ["HF_HUB_OFFLINE"] = "1"

from tests.checkpoint.sweep.cases import CASES
from tests.checkpoint.sweep.report import DOCS_PATH, format_docs, format_summary
from tests.checkpoint.sweep.runner import run_case


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.checkpoint.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="model types; the default is all")
    parser.add_argument("--cache", type=Path, metavar="DIRECTORY", help="reuses built models; delete it to rebuild")
    parser.add_argument("--scheme", default="int8")
    parser.add_argument("--fused", action="store_true", help="saves sources with in-memory names and 3-D experts")
    parser.add_argument("--json", type=Path, metavar="FILE", help="writes the results to FILE")
    parser.add_argument("--write-docs", action="store_true", help="generates docs/architectures.md")
    arguments = parser.parse_args()
    if unknown_types := [name for name in arguments.types if name not in CASES]:
        parser.error(f"unknown model types: {', '.join(unknown_types)}")
    if arguments.write_docs and (arguments.types or arguments.fused or arguments.scheme != "int8"):
        parser.error("--write-docs cannot be combined with TYPE, --fused or --scheme")
    return arguments


def main():
    arguments, results = parse_arguments(), {}
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.types or CASES:
            # Full collections would otherwise traverse every imported module again.
            gc.collect()
            gc.freeze()
            result = run_case(CASES[name], arguments.cache or Path(temporary), arguments.scheme, arguments.fused)
            print(f"{name:28} {result.status:11} {result.reason}", flush=True)
            results[name] = result
    gc.unfreeze()
    print(format_summary(results))
    if arguments.json:
        arguments.json.write_text(json.dumps({name: asdict(result) for name, result in results.items()}, indent=1))
    if arguments.write_docs:
        DOCS_PATH.write_text(format_docs(results))
    return int(any(result.status == "wrong" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
