"""Helpers for the service's tests."""

import json
import os
import re
import socket
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from prometheus_client.parser import text_string_to_metric_families

from tests.support.helpers import make_weights
from tests.support.processes import wait_until

BINARY_HEADERS = {"Content-Type": "application/octet-stream"}
OTHER_UID = 65534
BODY = safetensors.torch.save({"w": make_weights(4, 64)})
# The reference backend makes a job slow enough to interrupt, and small shards give it several resume points.
SLOW_JOB_OPTIONS = {"backend": "reference", "shard_bytes": 1 << 20}


@contextmanager
def drop_privileges():
    """Switches root to an unprivileged uid, because file permissions do not apply to root."""
    original_uid = os.geteuid()
    os.seteuid(original_uid or OTHER_UID)
    try:
        yield
    finally:
        os.seteuid(original_uid)


def assert_problem(response, status, message):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json"), (
        response.text
    )
    assert response.json()["status"] == status
    assert message in response.json()["detail"]


def get_metric(service, name, **labels):
    samples = (
        sample for family in text_string_to_metric_families(service.get("/metrics").text) for sample in family.samples
    )
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def get_log_entries(service, **fields):
    entries = map(json.loads, service.read_log().rpartition("\n")[0].splitlines())
    return [entry for entry in entries if fields.items() <= entry.items()]


def submit_job(service, source, **options):
    response = service.post("/v1/jobs", json={"source": str(source)} | options)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def wait_until_job_matches(service, job_id, condition):
    def get_matching_job():
        job = service.get(f"/v1/jobs/{job_id}").json()
        assert condition(job) or job["state"] in ("queued", "running"), job
        return condition(job) and job

    return wait_until(get_matching_job)


def wait_until_state(service, job_id, state="succeeded"):
    return wait_until_job_matches(service, job_id, lambda job: job["state"] == state)


def wait_until_progress(service, job_id, min_fraction):
    return wait_until_job_matches(
        service, job_id, lambda job: job["bytes_total"] and job["bytes_done"] > min_fraction * job["bytes_total"]
    )


def get_job_pid(service, job_id):
    return wait_until(lambda: get_log_entries(service, message="job started", job_id=job_id))[-1]["pid"]


def has_exited(pid):
    """A zombie counts as exited, because an orphan's new parent may never reap it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def get_memory_bytes(service, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{service.process.pid}/status").read_text())[1])


@contextmanager
def open_connection(service):
    with socket.create_connection((service.base_url.host, service.base_url.port), timeout=30) as connection:
        yield connection


@contextmanager
def send_partial_request(service, target, content_length, body_prefix=b"", content_type=BINARY_HEADERS["Content-Type"]):
    headers = f"Host: localhost\r\nContent-Type: {content_type}\r\nContent-Length: {content_length}\r\n"
    with open_connection(service) as connection:
        connection.sendall(f"{target} HTTP/1.1\r\n{headers}\r\n".encode() + body_prefix)
        yield connection
