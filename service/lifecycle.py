"""The process lifecycle: kernel warm-up, GPU monitoring and the shutdown flag."""

import gc
import logging
import threading

import torch

from quantmill.ops.quantization import dequantize, quantize
from quantmill.registry.devices import CPU, find_device, find_usable_gpus

_LOG = logging.getLogger("quantmill.service")
_GPU_POLL_INTERVAL_SECONDS = 1


class Lifecycle:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        self.is_ready = False
        # The message of an error that requires a process restart.
        self.fatal_error: str | None = None

    def run_loop(self) -> None:
        """Warms up the kernels, then polls the GPUs until `stopping` is set."""
        error_message = "the kernels failed to warm up"
        try:
            gpus = find_usable_gpus()
            self._warm_up_kernels()
            error_message = "an unrecoverable CUDA error requires a process restart"
            # A sticky error, such as an illegal access, fails every later CUDA call. Other errors are transient.
            while not self.stopping.wait(_GPU_POLL_INTERVAL_SECONDS):
                for gpu in gpus:
                    torch.cuda.synchronize(gpu)
        except Exception as error:
            _LOG.critical(error_message, exc_info=error)
            self.fatal_error = f"{error_message}: {error}"
            self.stopping.set()

    def _warm_up_kernels(self) -> None:
        devices = dict.fromkeys([find_device("auto"), CPU])
        # Other kernels compile on first use, because compiling all presets would take about 30 seconds.
        for device in devices:
            dequantize(quantize(torch.ones(2, 256, dtype=torch.bfloat16, device=device), "int4"))
        # A full collection over torch's and Numba's objects would block the event loop for about 100 ms.
        gc.collect()
        gc.freeze()
        self.is_ready = True
        _LOG.info("ready", extra={"fields": {"devices": list(map(str, devices))}})
