"""Runs `loader_check` in vLLM's environment, which `make test-full` installs."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

GPUS = ("a100", "h100", "b200")
VLLM_PYTHON = Path(sys.prefix, "vllm", "bin", "python")


class LoaderProcess:
    """vLLM's loader on one simulated GPU. The process is reused, because importing vLLM is slow."""

    def __init__(self, process):
        self._process = process
        self._installation = None

    def get_installation(self):
        """Returns vLLM's `version` and registered `architectures`, after waiting for its import."""
        self._installation = self._installation or self._read_response()
        return self._installation

    def check_directory(self, directory, **options):
        self.get_installation()
        print(json.dumps({"directory": directory, **options}, default=str), file=self._process.stdin, flush=True)
        return self._read_response()

    def _read_response(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"loader_check exited with status {self._process.wait()}")


@contextmanager
def start_loaders(gpus=GPUS):
    """Yields a `LoaderProcess` for each GPU name."""
    if not VLLM_PYTHON.exists():
        raise FileNotFoundError(f"{VLLM_PYTHON} does not exist; `make test-full` installs it")
    with ExitStack() as stack:
        loaders = {}
        for gpu in gpus:
            process = subprocess.Popen(
                [VLLM_PYTHON, "-m", "loader_check", gpu],
                cwd=Path(__file__).parent,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            loaders[gpu] = LoaderProcess(process)
        yield loaders
