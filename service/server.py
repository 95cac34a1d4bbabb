"""Runs the application under uvicorn."""

import logging
import os
import signal
import socket
import sys
from types import FrameType

import uvicorn

from quantmill.backends.thread_budget import apply_cpu_quota
from quantmill.formats.errors import QuantmillError
from quantmill.registry.devices import require_gpu
from quantmill.service.allocator import configure_malloc
from quantmill.service.app import create_app
from quantmill.service.http.connections import create_protocol_class
from quantmill.service.http.logs import configure_logging
from quantmill.service.http.socket_owner import SocketOwnerLookup
from quantmill.service.lifecycle import Lifecycle
from quantmill.service.settings import Settings

_LOG = logging.getLogger("quantmill.service")
# Each time the event loop reacquires the GIL, it waits up to this long for every thread that runs Python code.
_GIL_SWITCH_INTERVAL_SECONDS = 0.001


def run_server(settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT. Raises after a fatal error, so that a supervisor restarts the process."""
    configure_logging(settings.log_level)
    apply_cpu_quota()
    if settings.require_gpu:
        require_gpu()
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    configure_malloc()
    with _create_listener(settings) as listener:
        owner_lookup = None if settings.api_key else _create_owner_lookup(listener)
        app = create_app(settings)
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http=create_protocol_class(settings, owner_lookup),
            root_path=settings.root_path,
            ws="none",
            h11_max_incomplete_event_size=64 << 10,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=int(settings.stall_timeout) + 1,
            timeout_graceful_shutdown=settings.shutdown_timeout,
        )
        host, port = listener.getsockname()[:2]
        _LOG.info("quantmill listens on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        _Server(config, app.state.lifecycle).run([listener])
    if fatal_error := app.state.lifecycle.fatal_error:
        raise QuantmillError(fatal_error)
    _LOG.info("stopped")


def _create_listener(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise QuantmillError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from None
    # Accepted sockets inherit TCP_NODELAY. Without it, Nagle's algorithm delays a small response body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _create_owner_lookup(listener: socket.socket) -> SocketOwnerLookup:
    """Tests one lookup, so that a sandbox without sock_diag fails at startup rather than on every request."""
    try:
        owner_lookup = SocketOwnerLookup()
        with socket.create_connection(listener.getsockname()[:2]) as client:
            if owner_lookup.get_uid(client.getsockname(), client.getpeername()) == os.geteuid():
                return owner_lookup
        reason = "the lookup did not find the service's test connection"
    except OSError as error:
        reason = str(error)
    raise QuantmillError(f"cannot look up the uid of a connection (sock_diag: {reason}); set QUANTMILL_API_KEY")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, lifecycle: Lifecycle) -> None:
        super().__init__(config)
        self._stopping = lifecycle.stopping

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike the base method, does not re-raise the signal at exit, so a graceful shutdown has exit code 0."""
        self.force_exit, self.should_exit = self.should_exit and sig == signal.SIGINT, True

    async def on_tick(self, counter: int) -> bool:
        if await super().on_tick(counter):
            self._stopping.set()
        return self._stopping.is_set()
