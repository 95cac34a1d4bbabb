"""Connection-level limits: the connection count, and timeouts for an incomplete request head or an unread response."""

import asyncio
from typing import Any, cast

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from quantmill.service.http.problem_details import RETRY_AFTER_HEADER, build_problem_response
from quantmill.service.http.socket_owner import SocketOwnerLookup
from quantmill.service.settings import Settings

# Each event loop iteration reads once from every active connection, and a health check takes two or three iterations.
_READ_BYTES_PER_ITERATION, _MIN_READ_BYTES, _MAX_READ_BYTES = 4 << 20, 64 << 10, 256 << 10
_MALFORMED_RESPONSE = build_problem_response(
    400, "the request is not valid HTTP, or its head is too long", {"Connection": "close"}
)
_MALFORMED_RESPONSE_HEAD = b"HTTP/1.1 400 Bad Request\r\n%b\r\n" % b"".join(
    b"%b: %b\r\n" % header for header in _MALFORMED_RESPONSE.raw_headers
)


def create_protocol_class(settings: Settings, owner_lookup: SocketOwnerLookup | None) -> type[H11Protocol]:
    """If `owner_lookup` is set, each request's `scope["state"]` contains the `client_uid` of its connection."""
    overload_response = build_problem_response(
        503, "too many connections are open (QUANTMILL_MAX_CONNECTIONS); try again shortly", RETRY_AFTER_HEADER
    )

    class Connection(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if owner_lookup:
                client_uid = owner_lookup.get_uid(self.client, self.server) if self.client and self.server else None
                self.app_state = self.app_state | {"client_uid": client_uid}
            if len(self.connections) > settings.max_connections:
                overload_response.headers["Connection"] = "close"
                self.app = overload_response
            self._restart_stall_timer()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._cancel_stall_timer()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            read_bytes = _READ_BYTES_PER_ITERATION // max(1, len(self.tasks))
            cast("Any", self.transport).max_size = min(max(read_bytes, _MIN_READ_BYTES), _MAX_READ_BYTES)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._restart_stall_timer()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._restart_stall_timer()

        def send_400_response(self, msg: str) -> None:
            """Replaces uvicorn's text/plain response with problem details, unless a response has already started."""
            if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
                self.transport.write(_MALFORMED_RESPONSE_HEAD + _MALFORMED_RESPONSE.body)
            self.transport.close()

        def _restart_stall_timer(self) -> None:
            self._cancel_stall_timer()
            self._timer = self.loop.call_later(settings.stall_timeout, self._abort_if_stalled)

        def _cancel_stall_timer(self) -> None:
            if self._timer:
                self._timer.cancel()

        def _abort_if_stalled(self) -> None:
            """An active request is exempt: `RequestContext` enforces the body's timeout, and computation has none."""
            if self.flow.write_paused or self.cycle is None or self.cycle.response_complete:
                self.transport.abort()

    return Connection
