"""The HTTP client for a quantmill service, with error handling and retries."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception

from quantmill.cli.display.escaping import escape_lines
from quantmill.formats.errors import QuantmillError

# Long enough for a service to be restarted or replaced.
RETRY_TIMEOUT_SECONDS = 300
# Returned by an overloaded service, or by a proxy while the service is down.
_TRANSIENT_STATUS_CODES = (408, 429, 502, 503, 504)
_FETCH_TIMEOUT_SECONDS = 60
_MAX_RETRY_DELAY_SECONDS = 30


class ServiceResponseError(QuantmillError):
    def __init__(self, response: httpx.Response) -> None:
        response.read()
        is_problem = response.headers.get("content-type", "").startswith("application/problem+json")
        detail = response.json().get("detail") if is_problem else response.reason_phrase
        hint = "; set QUANTMILL_API_KEY to the service's key" if response.status_code == 401 else ""
        super().__init__(f"the service returned HTTP {response.status_code}: {escape_lines(str(detail))}{hint}")
        self.response = response


@contextmanager
def connect_to_service(url: str) -> Iterator[httpx.Client]:
    """Converts network errors, local I/O errors and malformed responses to `QuantmillError`."""
    api_key = os.environ.get("QUANTMILL_API_KEY", "").strip()
    if not api_key.isprintable():
        raise QuantmillError("QUANTMILL_API_KEY must contain only printable characters, on one line")
    headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
    try:
        base_url = url if "://" in url else f"http://{url}"
        with httpx.Client(base_url=base_url, headers=headers, timeout=httpx.Timeout(None, connect=10)) as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise QuantmillError(f"cannot reach a quantmill service at {url}: {error}") from None
    except json.JSONDecodeError:
        raise QuantmillError(f"{url} is not a quantmill service: its response is not valid JSON") from None
    except OSError as error:
        raise QuantmillError(f"{error.filename or 'a local file'}: {error.strerror}") from None


def check_response(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    raise ServiceResponseError(response)


def fetch_json_if_exists(service: httpx.Client, route: str) -> dict[str, Any] | None:
    """Returns None for 404, and retries transient errors."""

    def fetch_json() -> dict[str, Any] | None:
        response = service.get(route, timeout=_FETCH_TIMEOUT_SECONDS)
        return None if response.status_code == 404 else dict(check_response(response).json())

    return call_with_retries(fetch_json)


def is_transient(error: BaseException) -> bool:
    """Whether `error` means that the service is overloaded or unreachable."""
    if isinstance(error, ServiceResponseError):
        return error.response.status_code in _TRANSIENT_STATUS_CODES
    return isinstance(error, httpx.TransportError)


def call_with_retries[Result](function: Callable[[], Result]) -> Result:
    """Retries the idempotent `function` on transient errors, for up to `RETRY_TIMEOUT_SECONDS` per outage."""
    deadline = attempt_start_time = 0.0

    def is_timed_out(state: RetryCallState) -> bool:
        nonlocal deadline, attempt_start_time
        now = time.monotonic()
        # A failure after a long attempt is a new outage, and restarts the timeout.
        if state.attempt_number == 1 or now - attempt_start_time > RETRY_TIMEOUT_SECONDS / 2:
            deadline = now + RETRY_TIMEOUT_SECONDS
            print(f"{_get_response_error(state) or 'lost the connection'}; retrying", file=sys.stderr)
        attempt_start_time = now + state.upcoming_sleep
        return now > deadline

    retrying = Retrying(retry=retry_if_exception(is_transient), wait=_get_retry_delay, stop=is_timed_out, reraise=True)
    return retrying(function)


def _get_retry_delay(state: RetryCallState) -> int:
    retry_after = error.response.headers.get("retry-after", "") if (error := _get_response_error(state)) else ""
    return min(int(retry_after), _MAX_RETRY_DELAY_SECONDS) if retry_after.isdecimal() else 1


def _get_response_error(state: RetryCallState) -> ServiceResponseError | None:
    error = state.outcome and state.outcome.exception()
    return error if isinstance(error, ServiceResponseError) else None
