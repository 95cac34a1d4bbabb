"""Authenticates requests: by API key, or, without one, by the client's uid and origin."""

import os
import re
import secrets

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import Scope

from quantmill.service.settings import Settings, is_loopback

HEALTH_PATHS = ("/healthz", "/readyz")
# These need no API key, because a browser loads them before the user can enter it.
_DOCUMENTATION_PATHS = ("/docs", "/openapi.json")
_HOST_PATTERN = re.compile(r"(?:\[(.+)\]|([^:]+))(?::[0-9]+)?")


def check_access(settings: Settings, scope: Scope, headers: Headers) -> None:
    path = scope["path"].removeprefix(scope["root_path"])
    if path in HEALTH_PATHS or path in _DOCUMENTATION_PATHS:
        return
    if settings.api_key is None:
        _check_client_uid(scope["state"]["client_uid"])
        _check_same_origin(headers)
        return
    auth_scheme, _, token = headers.get("authorization", "").partition(" ")
    api_key = os.fsencode(settings.api_key.get_secret_value())
    if not secrets.compare_digest(token.strip(" ").encode("latin-1"), api_key) or auth_scheme.lower() != "bearer":
        raise HTTPException(
            401,
            "the API key is missing or invalid; send it as `Authorization: Bearer KEY`",
            {"WWW-Authenticate": "Bearer"},
        )


def _check_client_uid(client_uid: int | None) -> None:
    if client_uid != os.geteuid():
        raise HTTPException(
            403,
            f"without an API key, the service accepts connections only from its own user (uid {os.geteuid()}); "
            "to serve other users, set QUANTMILL_API_KEY",
        )


def _check_same_origin(headers: Headers) -> None:
    """Prevents cross-site request forgery and DNS rebinding: any web page can send requests to loopback."""
    host = headers.get("host", "")
    match = _HOST_PATTERN.fullmatch(host)
    if not match or not is_loopback(match[1] or match[2]):
        raise HTTPException(
            403, f"the Host {host[:200]!r} is not loopback; to serve other hosts, set QUANTMILL_API_KEY"
        )
    expected_origin = f"http://{host}".lower()
    # Browsers send no Origin header for images and links.
    is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if is_cross_site or headers.get("origin", expected_origin).lower() != expected_origin:
        raise HTTPException(403, "the Origin or Sec-Fetch-Site header marks the request as cross-origin")
