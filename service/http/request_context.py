"""Per-request state: the body stream, the reservations of shared resources, and disconnect detection."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextvars import copy_context

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from quantmill.service.http.digests import BodyDigests
from quantmill.service.http.problem_details import build_unavailable_error
from quantmill.service.http.semaphore import Reservation, WeightedSemaphore
from quantmill.service.http.shared_resources import SharedResources

# The interval between checks for a client disconnect.
_POLL_INTERVAL_SECONDS = 0.1
# The stall timeout restarts only after this many bytes, so a slow sender cannot hold memory indefinitely.
_MIN_PROGRESS_BYTES = 64 << 10


class RequestContext:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.resources: SharedResources = request.app.state.resources
        self.settings = self.resources.settings
        self._is_body_complete = self._is_disconnected = False

    async def iter_body_chunks(self) -> AsyncIterator[bytes]:
        """Yields the body, and verifies its digests. Only time spent waiting for the client counts as a stall."""
        digests = BodyDigests(self.request.headers)
        timeout, received_bytes, has_more = self.settings.stall_timeout, 0, True
        while has_more:
            start_time = time.monotonic()
            try:
                async with asyncio.timeout(timeout):
                    message = await self.request.receive()
            except TimeoutError:
                detail = f"the body stalled for {self.settings.stall_timeout:g} seconds (QUANTMILL_STALL_SECONDS)"
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, has_more = message.get("body", b""), message.get("more_body", False)
            timeout, received_bytes = timeout - (time.monotonic() - start_time), received_bytes + len(chunk)
            if received_bytes >= _MIN_PROGRESS_BYTES:
                timeout, received_bytes = self.settings.stall_timeout, 0
            self._is_body_complete = not has_more
            digests.update(chunk)
            if not has_more:
                digests.verify_digests()
            yield chunk

    def add_reservation(self, semaphore: WeightedSemaphore, limit: int) -> Reservation:
        """Returns an empty reservation that may grow to `limit`. It is released when the request ends."""
        self.check_memory_limit(semaphore, limit)
        reservation = semaphore.add_reservation(limit)
        self.request.scope["exit_stack"].callback(semaphore.release, reservation)
        return reservation

    def check_memory_limit(self, semaphore: WeightedSemaphore, byte_count: int) -> None:
        if byte_count > semaphore.capacity:
            raise HTTPException(
                413,
                f"the request needs {byte_count} bytes of memory, over the per-request limit of {semaphore.capacity}, "
                "which is half of QUANTMILL_MAX_MEMORY_BYTES",
            )

    async def reserve_capacity(self, semaphore: WeightedSemaphore, amount: int, timeout: float | None = None) -> None:
        await self.acquire(self.add_reservation(semaphore, amount), amount, timeout)

    async def acquire(self, reservation: Reservation, total: int, timeout: float | None = None) -> None:
        """Waits until the reservation holds `total`. `timeout` defaults to QUANTMILL_WAIT_SECONDS."""
        grant_future = reservation.semaphore.acquire(reservation, total)
        if grant_future is None:
            return
        deadline = time.monotonic() + (self.settings.queue_timeout if timeout is None else timeout)
        self.resources.waiting_count += 1
        try:
            if self.resources.waiting_count > self.settings.max_waiting_requests:
                raise build_unavailable_error("too many requests are waiting (QUANTMILL_MAX_WAITING)")
            while not grant_future.done():
                self.raise_if_stopping()
                if time.monotonic() >= deadline:
                    raise build_unavailable_error("timed out waiting for memory (QUANTMILL_MAX_MEMORY_BYTES)")
                await asyncio.wait([grant_future], timeout=_POLL_INTERVAL_SECONDS)
                await self._poll_disconnect()
                self.raise_if_disconnected()
        finally:
            self.resources.waiting_count -= 1

    async def run_in_thread[Result](self, function: Callable[[], Result], executor: Executor | None = None) -> Result:
        """Waits for `function` even after a disconnect, because it uses the request's reserved memory."""
        loop = asyncio.get_running_loop()
        future = loop.run_in_executor(executor or self.resources.compute_executor, copy_context().run, function)
        try:
            while not (await asyncio.wait([future], timeout=_POLL_INTERVAL_SECONDS))[0]:
                await self._poll_disconnect()
        except asyncio.CancelledError:
            self._is_disconnected = True
            raise
        return future.result()

    def raise_if_disconnected(self) -> None:
        """A cancellation point for long computations."""
        if self._is_disconnected:
            raise ClientDisconnect

    def raise_if_stopping(self) -> None:
        if self.resources.stopping.is_set():
            raise build_unavailable_error("the service is stopping")

    async def _poll_disconnect(self) -> None:
        # `is_disconnected` consumes an ASGI message, so calling it earlier would discard a body chunk.
        if self._is_body_complete and await self.request.is_disconnected():
            self._is_disconnected = True
