"""Runs the installed command and the service as subprocesses."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

COMMAND = str(Path(sys.executable).with_name("quantmill"))


def run_command(*arguments, **options):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout} seconds"
        time.sleep(0.02)
    return result


@contextmanager
def start_service(command=(COMMAND,), ready=True, **settings):
    """Starts a service with the hub disabled. Yields an HTTP client with `process`, `data_directory` and `read_log`."""
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w") as log_file:
        settings = {"data_dir": Path(directory, "data"), "port": 0, "allow_hub": False} | settings
        environment = os.environ | {f"QUANTMILL_{name.upper()}": str(value) for name, value in settings.items()}
        process = subprocess.Popen([*map(str, command), "serve"], env=environment, stdout=log_file, stderr=log_file)
        try:

            def find_listen_url():
                log_text = Path(directory, "log").read_text()
                assert process.poll() is None, log_text
                return re.search(r"listens on (http://[\w.:]+)", log_text)

            with httpx.Client(base_url=wait_until(find_listen_url)[1], timeout=120, trust_env=False) as client:
                wait_until(lambda: not ready or client.get("/readyz").is_success)
                client.process, client.data_directory = process, Path(settings["data_dir"]).resolve()
                client.read_log = Path(directory, "log").read_text
                yield client
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
