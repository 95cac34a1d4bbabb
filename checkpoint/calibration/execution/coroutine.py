"""A stackful coroutine, with which a model's forward pass can be suspended inside any layer."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch

from quantmill.checkpoint.calibration.execution.allocator import trim_heaps


class Coroutine[Request]:
    """Runs `function` on its own thread, but only while the caller waits in `resume`, so no locks are needed."""

    def __init__(self, function: Callable[[], object]) -> None:
        # The argument of the pending `suspend` call. None before the start and after the end.
        self.request: Request | None = None
        self._may_continue: SimpleQueue[bool] = SimpleQueue()
        self._requests: SimpleQueue[Request | None] = SimpleQueue()
        self._executor = ThreadPoolExecutor(1, "quantmill-calibration")
        self._future = self._executor.submit(self._run_function, function)

    def resume(self) -> None:
        """Runs the function until it suspends or returns, and raises its exception."""
        self.request = None
        self._may_continue.put(True)
        self.request = self._requests.get()
        # Each thread has its own heap, which would retain its freed activations.
        trim_heaps()
        if self.request is None:
            self._future.result()

    def suspend(self, request: Request) -> None:
        """Must be called by the function. Returns at the next `resume`."""
        self._requests.put(request)
        self._wait_for_resume()

    def close(self) -> None:
        self._may_continue.put(False)
        self._executor.shutdown()

    def _wait_for_resume(self) -> None:
        if not self._may_continue.get():
            raise GeneratorExit

    def _run_function(self, function: Callable[[], object]) -> None:
        try:
            self._wait_for_resume()
            with torch.no_grad():
                function()
        finally:
            self._requests.put(None)
