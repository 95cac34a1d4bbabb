"""Responses conform to the OpenAPI document, and no input crashes or hangs the service."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantmill as qm
from quantmill.ops.files.native_file import serialize_tensors

from tests.support.helpers import make_weights
from tests.support.processes import COMMAND, start_service
from tests.support.service_helpers import BODY, get_log_entries, wait_until_state

_CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
_UNQUANTIZED_BODY = safetensors.torch.save(
    {"w": make_weights(4, 64), "f": make_weights(3, dtype=torch.float64), "i": torch.arange(3)}
)
_NATIVE_BODY = b"".join(
    serialize_tensors({"w": qm.quantize(make_weights(4, 64), "nvfp4"), "i": torch.arange(3)}, {})[1]
)


@pytest.fixture(scope="module")
def server(llama):
    """A service with low compute limits, so that no valid generated request times out."""
    with start_service(emulate=0, max_parity_cases=200, max_parity_elements=10**6, max_kernels=40) as service:
        example = service.get("/openapi.json").json()["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]
        # A local directory takes precedence over the hub model of the same name.
        shutil.copytree(llama, service.data_directory / example["application/json"]["example"]["source"])
        service.timeout = 30
        yield service
        assert get_log_entries(service, level="error") == []


def test_openapi_examples_succeed(server):
    statuses = {}
    for path, operations in server.get("/openapi.json").json()["paths"].items():
        if content := operations.get("post", {}).get("requestBody", {}).get("content"):
            response = server.post(path, json=content["application/json"]["example"])
            statuses[path] = response.status_code
    assert statuses == {"/v1/quantize": 200, "/v1/dequantize": 200, "/v1/parity": 200, "/v1/jobs": 202}
    wait_until_state(server, response.json()["id"])
    assert "/openapi.json" in server.get("/docs").text


@pytest.mark.parametrize(
    ("phases", "examples"),
    [("examples,fuzzing", 10), pytest.param("examples,coverage,fuzzing,stateful", 50, marks=pytest.mark.full)],
)
def test_schemathesis_reports_no_failures(server, tmp_path, phases, examples):
    options = {"checks": _CHECKS + ",response_headers_conformance", "phases": phases, "max-examples": examples}
    options |= {"seed": 0, "suppress-health-check": "all", "request-timeout": 60}
    command = [Path(COMMAND).with_name("schemathesis"), "run", f"{server.base_url}/openapi.json"]
    command += [f"--{name}={value}" for name, value in options.items()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False, timeout=600)
    assert result.returncode == 0, "\n".join(line[:200] for line in result.stdout.splitlines())


_EDGE_CASE_ATOMS = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**31, 2**55, 2**64, 1.5, "", "\ud800", "F64", "U8", "C64", "F8_E8M0", "int4", [], {}]
)
_EDGE_CASE_VALUES = (
    _EDGE_CASE_ATOMS
    | st.lists(_EDGE_CASE_ATOMS, max_size=3)
    | st.sampled_from([[0, 2**50], [2**50, 0], [1] * 40, [256], [64, 4]])
)


def _mutate_json(draw, value):
    if isinstance(value, str) and value.startswith("{") and draw(st.integers(0, 9)):
        return json.dumps(_mutate_json(draw, json.loads(value)))
    if not value or not isinstance(value, dict | list) or not draw(st.integers(0, 7)):
        return draw(_EDGE_CASE_VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if isinstance(value, dict) and not draw(st.integers(0, 7)):
        value[draw(st.sampled_from(["\ud800", "", "w.scales", "__metadata__"]))] = value.pop(key)
    else:
        value[key] = _mutate_json(draw, value[key])
    return value


@st.composite
def _draw_mutated_body(draw):
    body = draw(st.sampled_from([_UNQUANTIZED_BODY, _NATIVE_BODY]))
    header_end = 8 + int.from_bytes(body[:8], "little")
    if draw(st.integers(0, 2)):
        header = json.dumps(_mutate_json(draw, json.loads(body[8:header_end]))).encode()
        return len(header).to_bytes(8, "little") + header + body[header_end:]
    offset, replacement = draw(st.integers(0, len(body))), draw(st.binary(max_size=4))
    return (
        body[:offset]
        + replacement
        + body[offset + draw(st.sampled_from([len(replacement), len(replacement), 0, len(body)])) :]
    )


_OPTION_VALUES = [
    "0",
    "-1",
    "1",
    "7",
    "32",
    "9" * 18,
    "row",
    "tensor",
    "2x3",
    "-1x1",
    "1x" * 40 + "1",
    "f16",
    "ue8m0",
    "true",
]
_SCHEME_OPTIONS = st.tuples(
    st.sampled_from(["block", "scale", "store", "two_level", "packed_dim"]),
    st.sampled_from(_OPTION_VALUES) | st.text(max_size=3),
).map("=".join)
_BASE_SCHEMES = st.sampled_from(["int4", "nvfp4", "q2s", "e5m2"])
_SCHEMES = st.text(max_size=20) | st.builds(
    lambda head, rest: ",".join([head, *rest]), _BASE_SCHEMES, st.lists(_SCHEME_OPTIONS, max_size=2)
)


@pytest.mark.parametrize("examples", [200, pytest.param(2000, marks=pytest.mark.full)])
def test_mutated_bodies_and_schemes_cause_no_server_error(server, examples):
    statuses = set()

    @settings(max_examples=examples)
    @given(
        _draw_mutated_body(), st.sampled_from(["quantize", "dequantize", "parity?scheme=int4&backend=numba"]), _SCHEMES
    )
    def send_requests(body, route, scheme):
        for response in (
            server.post(f"/v1/{route}", content=body),
            server.post("/v1/quantize", params={"scheme": scheme}, content=BODY),
        ):
            assert response.status_code in (200, 400, 409, 413, 422), response.text
            statuses.add(response.status_code)

    send_requests()
    assert {200, 400, 422} <= statuses
