"""Tests request digests, repeated options and the reservations of slow senders."""

import base64
import hashlib
from contextlib import ExitStack

import pytest

from tests.support.processes import wait_until
from tests.support.service_helpers import BODY, assert_problem, get_metric, send_partial_request


def encode_digest(algorithm, content):
    return base64.b64encode(hashlib.new(algorithm, content).digest()).decode()


@pytest.mark.parametrize(
    ("header", "template", "algorithm"),
    [
        ("Content-Digest", "sha-256=:{}:", "sha256"),
        ("Content-Digest", "crc32c=:AAAA:, sha-512=:{}:", "sha512"),
        ("Repr-Digest", "sha-256=:{}:", "sha256"),
        ("Digest", "SHA-256={}", "sha256"),
        ("Content-MD5", "{}", "md5"),
    ],
)
def test_body_must_match_its_digest(service, header, template, algorithm):
    valid_headers, invalid_headers = (
        {header: template.format(encode_digest(algorithm, content))} for content in (BODY, b"other")
    )
    route = "/v1/uploads/digest/w.safetensors"
    assert service.put(route, content=iter([BODY[:9], BODY[9:]]), headers=valid_headers).status_code == 201
    assert_problem(service.put(route, content=b"corrupt", headers=valid_headers), 400, "does not match its")
    assert (service.data_directory / "uploads/digest/w.safetensors").read_bytes() == BODY
    assert service.delete("/v1/uploads/digest").status_code == 204
    assert service.post("/v1/quantize", content=BODY, headers=valid_headers).is_success
    for route in ("/v1/quantize", "/v1/dequantize", "/v1/parity", "/v1/jobs"):
        assert_problem(service.post(route, content=BODY, headers=invalid_headers), 400, "does not match its")


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({"Content-Digest": "crc32c=:AAAA:"}, "must contain a base64 digest"),
        ({"Content-Digest": hashlib.sha256(BODY).hexdigest()}, "must contain a base64 digest"),
        ({"Content-Range": "bytes 5-9/10"}, "without Content-Range"),
        ({"Content-Encoding": "gzip"}, "or Content-Encoding"),
    ],
)
def test_upload_with_unsupported_header_is_not_stored(service, headers, message):
    assert_problem(service.put("/v1/uploads/unusable/a", content=BODY, headers=headers), 400, message)
    assert_problem(service.get("/v1/uploads/unusable"), 404, "no upload")


def test_only_list_options_may_be_repeated(service):
    assert service.get("/v1/jobs?state=failed&state=queued&state=failed").is_success
    assert service.post("/v1/quantize?keep=a&keep=b", content=BODY).is_success
    assert_problem(service.get("/v1/jobs?limit=1&limit=2"), 422, "query.limit: takes one value")
    assert_problem(service.delete("/v1/jobs/a?delete_output=0&delete_output=1"), 422, "query.delete_output: takes one")
    assert_problem(service.delete("/v1/jobs/a?delete_outputs=1"), 422, "query.delete_outputs: Extra inputs")
    body = b'{"source": "a", "scheme": "int8", "scheme": "int4"}'
    assert_problem(service.post("/v1/jobs", content=body), 422, "body.scheme: takes one value")


def test_slow_senders_reserve_only_received_bytes(service):
    body_prefix = BODY + bytes(100_000)
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(send_partial_request(service, "POST /v1/quantize", 2 << 30, body_prefix))
        # Nearly the whole disk quota.
        stack.enter_context(send_partial_request(service, "PUT /v1/uploads/slow/a", (2 << 40) - (1 << 30), body_prefix))
        wait_until(lambda: get_metric(service, "quantmill_memory_in_flight_bytes") > 8 << 20, 20)
        assert get_metric(service, "quantmill_memory_in_flight_bytes") < 9 << 20
        assert get_metric(service, "quantmill_storage_bytes") < 1 << 30
        assert service.put("/v1/uploads/quick/a", content=b"ab").status_code == 201
        assert service.post("/v1/quantize", content=BODY).is_success
    assert service.delete("/v1/uploads/quick").status_code == 204


def test_deleting_upload_discards_its_partial_files(service):
    with send_partial_request(service, "PUT /v1/uploads/removed/a", 2, b"a") as connection:
        wait_until(lambda: list(service.data_directory.glob(".quantmill/incoming/*")), 20)
        service.delete("/v1/uploads/removed")
        connection.sendall(b"b")
        assert connection.recv(12) == b"HTTP/1.1 409"
    assert not (service.data_directory / "uploads/removed").exists()
