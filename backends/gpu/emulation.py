"""Runs GPU kernels on CPU tensors in a worker process, one launch at a time.

Triton's interpreter cannot share a process with compiled kernels or with other threads, and a segmentation fault in the
CUDA source must not terminate the caller.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from abc import abstractmethod
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.gpu.launch import BufferDescriptor, Launch
from quantmill.backends.gpu.runner import Launcher, Runner
from quantmill.formats.errors import BackendError


def is_enabled() -> bool:
    return os.environ.get("QUANTMILL_EMULATE", "").lower() in ("1", "true", "yes", "on")


class EmulatedRunner(Runner):
    emulated = True
    worker_module: str
    _worker: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._reset_worker()
        os.register_at_fork(after_in_child=self._reset_worker)
        atexit.register(self.stop_worker)

    @abstractmethod
    def get_missing_dependency(self) -> str | None:
        """Returns a message that names the missing dependency, or None if emulation is available."""

    @abstractmethod
    def get_worker_environment(self) -> dict[str, str]: ...

    def get_unsupported_reason(self, properties: DeviceProperties) -> str | None:
        if properties.vendor != "cpu":
            return f"emulation requires CPU tensors, but the device vendor is {properties.vendor!r}"
        return self.get_missing_dependency() if is_enabled() else "QUANTMILL_EMULATE=1 is not set"

    def prepare_launcher(self, launch: Launch, device: torch.device) -> Launcher:
        return partial(self._emulate_launch, launch)

    def _emulate_launch(self, launch: Launch, *buffers: Tensor | None) -> None:
        """Sends entire storages, so that an out-of-bounds write modifies the same bytes as on a device."""
        storages: dict[int, np.ndarray[Any, Any]] = {}

        def describe_buffer(tensor: Tensor) -> BufferDescriptor:
            storage = tensor.untyped_storage()
            key = storage.data_ptr()
            if storage.nbytes() > len(storages.get(key, ())):
                storages[key] = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).numpy()
            return BufferDescriptor(key, tensor.data_ptr() - key, tensor.element_size())

        descriptors = [None if tensor is None else describe_buffer(tensor) for tensor in buffers]
        for key, (changed_mask, values) in self._call_worker(launch, descriptors, storages).items():
            storages[key][changed_mask] = values

    def stop_worker(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.kill()
            with suppress(OSError):
                worker.communicate()

    def _call_worker(self, *request: Any) -> Any:
        with self._worker_lock:
            if self._worker is None:
                command = [sys.executable, "-P", "-m", self.worker_module]
                environment = os.environ | self.get_worker_environment()
                self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            assert self._worker.stdin
            assert self._worker.stdout
            try:
                pickle.dump(request, self._worker.stdin)
                self._worker.stdin.flush()
                response = pickle.load(self._worker.stdout)
            except BaseException as error:
                # Also on KeyboardInterrupt: otherwise the next call would read this call's response.
                self.stop_worker()
                if not isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                    raise
                response = "the worker process exited unexpectedly; see stderr for the cause"
        if isinstance(response, str):
            raise BackendError(f"emulating {self.backend} failed: {response}")
        return response

    def _reset_worker(self) -> None:
        self._worker = None
        self._worker_lock = threading.Lock()
