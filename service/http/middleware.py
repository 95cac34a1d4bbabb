"""ASGI middleware for request ids, authentication, error responses, the access log and request metrics."""

import asyncio
import logging
import re
import secrets
import time
from contextlib import ExitStack
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantmill.service.http.auth import HEALTH_PATHS, check_access
from quantmill.service.http.logs import set_log_context
from quantmill.service.http.metrics import record_request_metrics
from quantmill.service.http.problem_details import RETRY_AFTER_HEADER, build_error_response, build_problem_response
from quantmill.service.settings import Settings

_LOG = logging.getLogger("quantmill.service")
_REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9_.:=-]{1,128}")
_SECURITY_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"x-frame-options", b"DENY")]
_POLLED_PATHS = (*HEALTH_PATHS, "/metrics")
_SHUTDOWN_RESPONSE = build_problem_response(
    503,
    "the service stopped before the request finished (QUANTMILL_SHUTDOWN_SECONDS); try again shortly",
    RETRY_AFTER_HEADER | {"Connection": "close"},
)


class RequestMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time, headers, status = time.perf_counter(), Headers(scope=scope), 0
        client_request_id = headers.get("x-request-id", "")
        request_id = client_request_id if _REQUEST_ID_PATTERN.fullmatch(client_request_id) else secrets.token_hex(8)
        set_log_context(request_id=request_id)

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode()), *_SECURITY_HEADERS]
            await send(message)

        # Releases the request's reservations after the response is sent or the connection is lost.
        with ExitStack() as scope["exit_stack"]:
            try:
                check_access(self._settings, scope, headers)
                await self._app(scope, receive, send_with_headers)
            except Exception as error:
                if status:
                    raise
                await build_error_response(error)(scope, receive, send_with_headers)
            except asyncio.CancelledError:
                # Only shutdown cancels a request. Send 503 instead of uvicorn's 500, unless the response has started.
                if not status:
                    await _SHUTDOWN_RESPONSE(scope, receive, send_with_headers)
            finally:
                _record_request(scope, status, time.perf_counter() - start_time)


def _record_request(scope: Scope, status: int, seconds: float) -> None:
    route = getattr(scope.get("route"), "path_format", "other")
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
    record_request_metrics(route, method, status, seconds)
    fields = {"method": method, "path": scope["path"][:500], "status": status, "seconds": round(seconds, 6)}
    is_polling = route in _POLLED_PATHS and status != 500
    _LOG.log(logging.DEBUG if is_polling else logging.INFO, "request", extra={"fields": fields})
