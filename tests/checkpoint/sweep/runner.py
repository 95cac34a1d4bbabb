"""Runs the cases in one process, with limits on each one's time and memory."""

import resource
import signal
import tempfile
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import transformers

from tests.checkpoint.sweep.checks import CheckResult, check_quantization
from tests.checkpoint.sweep.models import load_or_build_reference

TIMEOUT_SECONDS = 180
MAX_ALLOCATED_BYTES = 4 << 30


class CaseTimeout(BaseException):
    """Not an `Exception`, so that the code under test does not catch it."""


def run_case(case, cache_directory, scheme="int8", fused=False):
    """Returns the case's `CheckResult`. An exception in the build or in the check becomes a result too."""
    directory = cache_directory / transformers.__version__ / ("fused" if fused else "published") / case.name
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with limit_resources():
            reference = load_or_build_reference(case, directory, fused)
    except (Exception, CaseTimeout) as error:
        return CheckResult("unbuildable", _describe_exception(error))
    try:
        with limit_resources(), tempfile.TemporaryDirectory() as temporary:
            return check_quantization(case, reference, directory / "source", Path(temporary) / "output", scheme)
    except (Exception, CaseTimeout) as error:
        return CheckResult("wrong", _describe_exception(error))


@contextmanager
def limit_resources(timeout_seconds=TIMEOUT_SECONDS):
    """Runs the block in one thread. It raises on a timeout, and on allocations above `MAX_ALLOCATED_BYTES`."""

    def raise_timeout(*_):
        raise CaseTimeout(f"no result after {timeout_seconds} s")

    thread_count, limits = torch.get_num_threads(), resource.getrlimit(resource.RLIMIT_DATA)
    max_bytes = psutil.Process().memory_info().vms + MAX_ALLOCATED_BYTES
    if limits[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, limits[1]))
    torch.set_num_threads(1)
    handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        torch.set_num_threads(thread_count)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def _describe_exception(error):
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__ or error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "/torch/" not in frame.filename), frames[-1])
    message = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"
