"""Digests that detect whether a job has the same inputs as an earlier, unfinished run."""

import hashlib
import os
from importlib.metadata import version
from pathlib import Path

from quantmill.checkpoint.architectures.model_config import get_model_types, iter_nested_configs
from quantmill.checkpoint.plan import Plan
from quantmill.ops.files.file_io import translate_file_errors

_SAMPLE_COUNT, _SAMPLE_BYTES = 256, 1 << 14


def compute_job_fingerprint(plan: Plan) -> str:
    """Covers the inputs of every stage. The device, the backend and the executor can change between runs."""
    source = plan.source
    files = sorted((str(path.resolve()), compute_file_fingerprint(path)) for path in source.file_stats)
    quantization = [config.get("quantization_config") for config in iter_nested_configs(source.config)]
    stage_inputs = [(stage.name, stage.get_fingerprint_inputs()) for stage in plan.stages]
    inputs = (version("quantmill"), files, quantization, get_model_types(source.config), plan.options, stage_inputs)
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()


def compute_file_fingerprint(path: Path, with_mtime: bool = True) -> str:
    """Covers the size, the mtime and 4 MiB of evenly spaced samples, which is all of a file up to that size.

    The samples detect a file that was replaced with its mtime preserved. The ctime would too, but chmod changes it.
    """
    with translate_file_errors("read", path), path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns if with_mtime else 0}".encode())
        for offset in range(0, status.st_size, max(_SAMPLE_BYTES, -(-status.st_size // _SAMPLE_COUNT))):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
