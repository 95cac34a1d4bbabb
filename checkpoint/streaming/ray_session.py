"""Joins a Ray cluster, or starts a private one on this machine."""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from quantmill.checkpoint.storage.interruptions import ClusterLostError, JobInterruptedError

_CONNECT_TIMEOUT_SECONDS = 10
# Ray keeps the first token that it reads, so all private clusters of a process share one.
_TOKEN = secrets.token_hex(32)
# Whether Ray was imported here under the variables of a private cluster.
_is_private = False


@contextmanager
def open_ray_session(address: str) -> Iterator[None]:
    """Reuses a session that the caller has already opened, and leaves that session open."""
    if find_spec("ray") is None:
        raise JobInterruptedError("Ray is not installed; install quantmill with its `ray` extra")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    _validate_cluster_kind(address == "local")
    with ExitStack() as stack:
        user_home = str(Path.home())
        if address == "local":
            # Ray reads these when it is imported.
            private_environment = create_private_cluster_environment(
                Path(stack.enter_context(tempfile.TemporaryDirectory()))
            )
            stack.enter_context(patch.dict(os.environ, private_environment))
        import ray

        # Under `uv run`, Ray would upload the working directory to the cluster, with any models and keys in it.
        # Ray reads the variable of this name only at import, which may have happened already.
        stack.enter_context(patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        stack.callback(ray.shutdown)
        local_options: dict[str, Any] = {"include_dashboard": False, "runtime_env": {"env_vars": {"HOME": user_home}}}
        try:
            _probe_address(address)
            ray.init(
                address,
                log_to_driver=False,
                logging_level=logging.ERROR,
                **(local_options if address == "local" else {}),
            )
        except (OSError, ValueError, RuntimeError) as error:
            # A rejected token raises a ConnectionError too, but that one is a RayError and is not transient.
            is_unreachable = isinstance(error, OSError) and not isinstance(error, ray.exceptions.RayError)
            raise (ClusterLostError if is_unreachable else JobInterruptedError)(
                f"cannot use Ray at {address!r}: {error}. Expected the HOST:PORT of a running cluster, auto or local"
            ) from None
        yield


def create_private_cluster_environment(home: Path) -> dict[str, str]:
    """Returns variables that bind a cluster to loopback, require a token and disable outbound requests."""
    # Without this file, Ray queries three cloud metadata endpoints, even with usage statistics disabled.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # With usage statistics disabled, a cluster can still report that setting.
        "RAY_USAGE_STATS_REPORT_URL": "",
        # Despite its name, this is what keeps Ray on loopback, on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }


def _validate_cluster_kind(is_private: bool) -> None:
    """Ray reads its loopback and token settings once per process, so private and external clusters cannot mix."""
    global _is_private
    if "ray" not in sys.modules:
        _is_private = is_private
    elif is_private and not _is_private:
        raise JobInterruptedError(
            "Ray is already imported, so a `local` cluster could not be kept on loopback; "
            "run the job in a process that has not imported Ray, or open a session yourself with `ray.init`"
        )
    elif _is_private and not is_private:
        raise JobInterruptedError(
            "this process has run a `local` cluster, and Ray keeps its loopback address and token; "
            "join another cluster from a new process"
        )


def _probe_address(address: str) -> None:
    """Raises if `address` is unreachable. Ray would retry it for many minutes."""
    if address not in ("local", "auto"):
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it has no host and port")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_SECONDS).close()
