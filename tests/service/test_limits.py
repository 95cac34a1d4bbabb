"""Tests each limit against a server process that is configured with low limits."""

import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import safetensors.torch
import torch
from fastapi import HTTPException
from hypothesis import given
from hypothesis import strategies as st

from quantmill.service.http.limits import check_json_depth
from quantmill.service.settings import Settings

from tests.support.helpers import make_weights
from tests.support.processes import start_service, wait_until
from tests.support.service_helpers import (
    BODY,
    assert_problem,
    get_memory_bytes,
    get_metric,
    open_connection,
    send_partial_request,
)

MIB = 1 << 20
LARGE_BODY = safetensors.torch.save({"w": make_weights(20 * 1024, 1024)})


@pytest.fixture(scope="module")
def limited_service():
    size_limits = {"max_body_bytes": "48MiB", "max_memory_bytes": "128MiB", "max_answer_bytes": "80MiB"}
    body_limits = {"max_json_bytes": 2000, "max_header_bytes": 2000, "max_json_depth": 8, "max_tensors": 3}
    compute_limits = {"max_rank": 3, "max_kernels": 2, "max_parity_elements": 10**9, "max_parity_cases": 5000}
    concurrency_limits = {"max_waiting": 1, "max_connections": 8, "wait_seconds": 1, "stall_seconds": 2}
    with start_service(emulate=0, **size_limits, **body_limits, **compute_limits, **concurrency_limits) as service:
        yield service
        wait_until_memory_released(service)


def get_reserved_bytes(service):
    return get_metric(service, "quantmill_memory_in_flight_bytes")


def wait_until_memory_released(service):
    wait_until(lambda: get_reserved_bytes(service) == 0, 20)


def _build_zeros_body(**shapes):
    return safetensors.torch.save({name: torch.zeros(shape) for name, shape in shapes.items()})


def _build_header_only_body(header_json):
    return len(header_json).to_bytes(8, "little") + header_json


_EMPTY_ROWS = {"scheme": "q8s", "shape": [10**9, 0], "data": [], "scales": [1]}


@pytest.mark.parametrize(
    ("path", "body", "setting"),
    [
        ("quantize", LARGE_BODY + bytes(9 * MIB), "BODY_BYTES"),
        ("quantize", [LARGE_BODY, bytes(9 * MIB)], "BODY_BYTES"),
        ("quantize", _build_zeros_body(**{"w" * 2000: 1}), "HEADER_BYTES"),
        ("quantize", _build_header_only_body(b'{"w":' + b"[" * 900), "JSON_DEPTH"),
        ("quantize", _build_header_only_body(b" {}" + b" " * 2000), "HEADER_BYTES"),
        ("dequantize", [_build_header_only_body(b"\n{}" + b" " * 2000)], "HEADER_BYTES"),
        ("quantize", _build_header_only_body(b'\t{"w":' + b"[" * 900), "JSON_DEPTH"),
        (
            "dequantize",
            _build_header_only_body(b'{"__metadata__":{"a":"' + b"[" * 900 + b"]" * 900 + b'"}}'),
            "JSON_DEPTH",
        ),
        ("quantize", _build_zeros_body(a=1, b=1, c=1, d=1), "TENSORS"),
        ("quantize", _build_zeros_body(w=(1, 1, 1, 1)), "RANK"),
        ("quantize?scheme=q8s,block=1,scale=f32", LARGE_BODY, "ANSWER_BYTES"),
        ("quantize?backend=reference", LARGE_BODY, "MEMORY_BYTES"),
        ("quantize", {"tensors": {"w": [0] * 1000}}, "JSON_BYTES"),
        ("quantize", {"tensors": {"w": [[[[[[[1]]]]]]]}}, "JSON_DEPTH"),
        ("quantize", {"tensors": dict.fromkeys("abcd", 1)}, "TENSORS"),
        ("quantize", {"tensors": {"w": [[[[1]]]]}}, "RANK"),
        ("dequantize", {"tensors": {"w": _EMPTY_ROWS | {"scheme": "q8s,block=-1x-1", "scales": [[1]]}}}, "JSON_BYTES"),
        ("jobs", {"source": "s" * 3000}, "JSON_BYTES"),
        ("parity", {"shapes": [[10**6, 10**6]]}, "PARITY_ELEMENTS"),
        ("parity", {"shapes": [[10**12, 0]]}, "PARITY_ELEMENTS"),
        ("parity", {"shapes": [[1, 700, 1000]] * 8}, "PARITY_ELEMENTS"),
        ("parity", {"shapes": [[3000, 3000]], "schemes": ["int4"]}, "MEMORY_BYTES"),
        ("parity", {"shapes": [[size] for size in range(200)]}, "PARITY_CASES"),
        ("parity", {"shapes": [[1, 1, 1, 1]]}, "RANK"),
        ("parity", _build_zeros_body(a=1, b=1, c=1, d=1), "TENSORS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_413_names_the_exceeded_limit(limited_service, path, body, setting):
    # An iterator makes httpx use chunked transfer encoding.
    body = iter(body) if isinstance(body, list) else body
    arguments = {"json" if isinstance(body, dict) else "content": body}
    assert_problem(limited_service.post(f"/v1/{path}", **arguments), 413, f"QUANTMILL_MAX_{setting}")


def test_oversized_content_length_is_rejected_before_body_is_sent(limited_service):
    with send_partial_request(limited_service, "POST /v1/quantize", 10**15) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_oversized_request_head_returns_problem_details(limited_service):
    with open_connection(limited_service) as connection:
        connection.sendall(b"GET /?" + b"x" * (64 << 10))
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert (response.status, response.headers["content-type"]) == (400, "application/problem+json")
        assert "too long" in json.load(response)["detail"]


_JSON_VALUES = st.recursive(
    st.text('[]{}"\\a'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('[{"\\'), inner, max_size=3),
)


def _get_depth(value):
    children = value.values() if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(_get_depth, children), default=0)


@given(_JSON_VALUES)
def test_json_depth_ignores_brackets_in_strings(value):
    value = [[[[[value]]]]]
    check_json_depth(Settings(max_json_depth=_get_depth(value)), json.dumps(value).encode())
    with pytest.raises(HTTPException, match=f"depth {_get_depth(value)},"):
        check_json_depth(Settings(max_json_depth=_get_depth(value) - 1), json.dumps(value).encode())


def test_kernel_quota_rejects_only_new_non_preset_schemes(limited_service):
    def post_quantize(scheme):
        return limited_service.post("/v1/quantize", params={"scheme": scheme}, content=BODY)

    assert post_quantize("q8s,block=32").is_success
    assert post_quantize("q8s,block=64").is_success
    assert_problem(post_quantize("q8s,block=16"), 422, "QUANTMILL_MAX_KERNELS")
    assert_problem(limited_service.post("/v1/parity", json={"schemes": ["q8s,block=16"]}), 422, "QUANTMILL_MAX_KERNELS")
    assert_problem(limited_service.get("/v1/capabilities?scheme=q8s,block=16"), 422, "QUANTMILL_MAX_KERNELS")
    assert post_quantize("q8s,block=32").is_success
    assert post_quantize("nvfp4").is_success


def test_requests_over_memory_limit_wait_then_get_503(limited_service):
    with (
        ThreadPoolExecutor(1) as executor,
        send_partial_request(limited_service, "POST /v1/quantize", 48 * MIB, LARGE_BODY) as holder,
    ):
        wait_until(lambda: get_reserved_bytes(limited_service) > 40 * MIB)
        waiter = executor.submit(limited_service.post, "/v1/quantize", content=LARGE_BODY)
        wait_until(lambda: get_metric(limited_service, "quantmill_requests_waiting"))
        assert_problem(limited_service.post("/v1/quantize", content=LARGE_BODY), 503, "QUANTMILL_MAX_WAITING")
        holder.sendall(bytes(MIB))
        assert limited_service.post("/v1/quantize", content=BODY).is_success
        assert_problem(waiter.result(), 503, "QUANTMILL_MAX_MEMORY_BYTES")
        assert waiter.result().headers["retry-after"].isdecimal()
        holder.sendall(bytes(MIB))
        waiter = executor.submit(limited_service.post, "/v1/quantize", content=LARGE_BODY)
        wait_until(lambda: get_metric(limited_service, "quantmill_requests_waiting"))
        holder.close()
        assert waiter.result().is_success


def test_slow_request_body_times_out(limited_service):
    with send_partial_request(
        limited_service, "POST /v1/quantize", len(LARGE_BODY), LARGE_BODY[:100_000]
    ) as connection:
        wait_until(lambda: get_reserved_bytes(limited_service))
        for _ in range(100):
            with suppress(OSError):
                connection.sendall(b"0")
            if not get_reserved_bytes(limited_service):
                break
            time.sleep(0.1)
        assert not get_reserved_bytes(limited_service)
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_unread_response_times_out(limited_service):
    with send_partial_request(limited_service, "POST /v1/quantize?keep=w", len(LARGE_BODY), LARGE_BODY) as connection:
        assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        assert get_reserved_bytes(limited_service)
        wait_until_memory_released(limited_service)


def test_connections_are_limited_and_incomplete_head_times_out(limited_service):
    with ExitStack() as stack:
        idle_connections = [stack.enter_context(open_connection(limited_service)) for _ in range(8)]
        idle_connections[0].sendall(b"GET /healthz HTTP/1.1\r\nHo")
        with send_partial_request(limited_service, "GET /v1/schemes", 0) as connection:
            assert b"retry-after" in connection.recv(1000)
        assert [connection.recv(1) for connection in idle_connections[:7]] == [b""] * 7


def test_parity_is_cancelled_on_client_disconnect(limited_service):
    """Without cancellation, this run takes minutes."""
    body = json.dumps({"shapes": [[700, 1000]] * 7}).encode()
    with send_partial_request(limited_service, "POST /v1/parity", len(body), body, "application/json"):
        wait_until(lambda: get_reserved_bytes(limited_service) > 32 * MIB)
    wait_until_memory_released(limited_service)


def test_rejected_requests_do_not_leak_memory(limited_service):
    x = make_weights(20 * 1024, 1024)
    x[-1, -1] = torch.nan
    body = safetensors.torch.save({"w": x})
    resident_bytes = []
    for _ in range(12):
        assert_problem(limited_service.post("/v1/quantize", content=body), 422, "found nan")
        resident_bytes.append(get_memory_bytes(limited_service, "VmRSS"))
    assert max(resident_bytes) - resident_bytes[0] < 128 * MIB
