"""Tests of the HTTP API against a server process."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

import quantmill as qm
from quantmill.ops.files.native_file import deserialize_tensors
from quantmill.service.settings import Settings, get_variable_name, load_settings

from tests.support.helpers import assert_same_bits, assert_same_quantized, make_weights
from tests.support.processes import run_command, start_service, wait_until
from tests.support.service_helpers import BINARY_HEADERS, BODY, assert_problem, get_log_entries, get_metric


def test_service_listens_on_loopback_and_serves_discovery_routes(service):
    assert service.base_url.host == "127.0.0.1"
    assert service.get("/healthz").json() == {"status": "ok"}
    assert service.get("/v1/capabilities").json()["choices"] == qm.capabilities()["choices"]
    assert service.get("/v1/schemes").json()["presets"]["int4"]["scheme"] == "q4f,block=128,scale=bf16,store=u32"
    assert "/v1/quantize" in service.get("/openapi.json").json()["paths"]


def test_batch_quantize_dequantize_round_trip(service, tmp_path):
    floats = {"a": make_weights(700, 1000), "b": make_weights(33, dtype=torch.float64), "empty": make_weights(0, 4)}
    kept = {"scalar": torch.tensor(2.0), "ids": torch.arange(5), "norm.weight": make_weights(8)}
    body = safetensors.torch.save(floats | kept, {"note": "mine"})
    query = {"scheme": "nvfp4", "keep": "norm*", "include": "*"}
    response = service.post("/v1/quantize", params=query, content=body, headers=BINARY_HEADERS)
    assert response.headers["content-type"] == "application/octet-stream"
    (tmp_path / "q").write_bytes(response.content)
    quantized = qm.load_file(tmp_path / "q")
    dequantized_body = service.post(
        "/v1/dequantize?dtype=float16", content=response.content, headers=BINARY_HEADERS
    ).content
    assert b'"note":"mine"' in dequantized_body
    dequantized = safetensors.torch.load(dequantized_body)
    for name, x in floats.items():
        assert_same_quantized(quantized[name], qm.quantize(x, "nvfp4"))
        assert_same_bits(dequantized[name], qm.dequantize(quantized[name], torch.float16))
    for name, x in kept.items():
        assert_same_bits(dequantized[name], x)


def test_json_quantize_dequantize_round_trip(service):
    response = service.post("/v1/quantize?scheme=q4s", json={"tensors": {"w": [[1, -3.5, 0.5]], "step": 3}}).json()
    assert (response["tensors"]["w"]["data"], response["tensors"]["w"]["scales"]) == ([[0x192]], [[0.5]])
    assert service.post("/v1/dequantize", json=response).json() == {"tensors": {"w": [[1, -3.5, 0.5]], "step": 3}}


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "q8f,block=2,scale=f16"])
def test_json_round_trip_preserves_every_buffer_type(service, scheme):
    x = make_weights(2, 40, dtype=torch.float32)
    response = service.post("/v1/quantize", params={"scheme": scheme}, json={"tensors": {"w": x.tolist()}}).json()
    assert (
        service.post("/v1/dequantize", json=response).json()["tensors"]["w"]
        == qm.dequantize(qm.quantize(x, scheme)).tolist()
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/quantize?scheme=nvfp5", BODY, 422, "Did you mean 'nvfp4'"),
        ("/v1/quantize?backend=gpu", BODY, 422, "unknown backend"),
        ("/v1/dequantize?dtype=int8", BODY, 422, "unknown float dtype"),
        ("/v1/quantize", BODY[:-1], 400, "the body is truncated"),
        ("/v1/dequantize", b"", 400, "the body is truncated"),
        ("/v1/quantize", b'{"tensors": {}}', 400, "Content-Type: application/json"),
        (
            "/v1/quantize",
            safetensors.torch.save({"w": torch.tensor([0, torch.inf])}),
            422,
            "'w': found inf at index [1]",
        ),
        (
            "/v1/quantize?scheme=int8&include=w",
            safetensors.torch.save({"w": torch.empty(2**40, 0)}),
            413,
            "the response would have",
        ),
        ("/v1/quantize", {"tensors": {"w": [[1], [1, 2]]}}, 422, "equal lengths"),
        ("/v1/quantize", {"tensors": {"w": ["1"]}}, 422, "numbers only"),
        ("/v1/quantize", {"w": [1]}, 422, "body.tensors: Field required"),
        (
            "/v1/dequantize",
            {"tensors": {"w": {"scheme": "q8s", "shape": [9], "data": [1], "scales": [1]}}},
            422,
            "needs int32 [3]",
        ),
        ("/v1/quantize?schem=nvfp4", BODY, 422, "query.schem: Extra inputs"),
        ("/v1/quantize", b"\x89PNG" + bytes(range(1, 99)), 400, "not in the safetensors format"),
        ("/v1/absent", b"", 404, "Not Found"),
        ("/v1/quantize?scheme=int8&scheme=int4", BODY, 422, "query.scheme: takes one value, but is given 2 times"),
        ("/v1/dequantize?dtype=f16&dtype=f32", BODY, 422, "query.dtype: takes one value"),
        ("/v1/jobs?scheme=nvfp4", {"source": "a"}, 422, "query.scheme: Extra inputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_problem_details(service, path, body, status, message):
    arguments = {"json": body} if isinstance(body, dict) else {"content": body, "headers": BINARY_HEADERS}
    assert_problem(service.post(path, **arguments), status, message)


def test_health_check_responds_while_kernel_runs(service):
    """The reference backend keeps the request running. A blocked event loop would serve only a few health checks."""
    body = safetensors.torch.save({"w": make_weights(2048, 2048)})
    with ThreadPoolExecutor(1) as executor:
        slow_request = executor.submit(service.post, "/v1/quantize?scheme=e2m1,block=2&backend=reference", content=body)
        response_count = 0
        while not slow_request.done():
            response_count += service.get("/healthz").is_success
    assert slow_request.result().is_success
    assert response_count > 20


def test_fast_path_output_matches_thread_output(service):
    x = make_weights(5, 96)
    for scale in (1, 2, 4):
        response = service.post("/v1/quantize?scheme=mxfp4", content=safetensors.torch.save({"w": x * scale}))
        assert_same_quantized(
            deserialize_tensors(bytearray(response.content), "it")[0]["w"], qm.quantize(x * scale, "mxfp4")
        )


def test_chunked_body_gives_same_response(service):
    body = safetensors.torch.save({"w": make_weights(1000, 1000)})
    chunks = [body[:3], body[3:7], *(body[offset : offset + 70_000] for offset in range(7, len(body), 70_000))]
    expected = service.post("/v1/quantize", content=body).raise_for_status()
    assert service.post("/v1/quantize", content=iter(chunks)).content == expected.content


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({"Host": "rebound.example:8000"}, "not loopback"),
        ({"Host": "localhost.example"}, "not loopback"),
        ({"Origin": "https://page.example"}, "cross-origin"),
        ({"Origin": "http://127.0.0.1:1"}, "cross-origin"),
        ({"Origin": "null"}, "cross-origin"),
        ({"Sec-Fetch-Site": "cross-site"}, "cross-origin"),
    ],
)
def test_cross_origin_request_is_rejected_without_api_key(service, headers, message):
    assert_problem(service.post("/v1/quantize", content=BODY, headers=headers), 403, message)
    assert_problem(service.get("/v1/jobs", headers=headers), 403, message)
    assert service.get("/healthz", headers=headers).is_success


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "127.0.0.1"])
def test_same_origin_request_is_accepted_without_api_key(service, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    assert service.post("/v1/quantize", content=BODY, headers=headers).is_success


def test_api_key_is_required_except_for_health_and_documentation():
    with start_service(api_key="sesame\n") as service:
        for path, operations in service.get("/openapi.json").json()["paths"].items():
            for method in operations:
                expected = 200 if path in ("/healthz", "/readyz") else 401
                assert service.request(method, path).status_code == expected, path
        for invalid_header in (b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same", b"Bearer"):
            assert_problem(service.get("/v1/schemes", headers={"Authorization": invalid_header}), 401, "Bearer")
        headers = {"Authorization": "Bearer sesame", "Host": "quantmill.example"}
        assert service.post("/v1/quantize", content=BODY, headers=headers).is_success
        assert "sesame" not in service.read_log()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"HOST": "0.0.0.0"}, "set QUANTMILL_API_KEY"),
        ({"HOST": "0.0.0.0", "API_KEY": " "}, "QUANTMILL_API_KEY: .* not blank"),
        ({"MAX_BODY_BYTES": "lots"}, "QUANTMILL_MAX_BODY_BYTES"),
        ({"MAX_BODY_BYTES": "2,000,000"}, "QUANTMILL_MAX_BODY_BYTES: .*'2,000,000' is not a size"),
        *(({"MAX_STORAGE_BYTES": size}, "is not a size") for size in ("2.000", "2 000 000", "1,5GB", "1GiB 512MiB")),
        ({"STALL_SECONDS": "inf"}, "QUANTMILL_STALL_SECONDS"),
        ({"APIKEY": "sesame"}, r"^QUANTMILL_APIKEY is not a setting; did you mean QUANTMILL_API_KEY\?$"),
        ({"STALL_TIMEOUT": "5"}, "QUANTMILL_STALL_TIMEOUT is not a setting"),
        ({"HTTP_PORT": "9000"}, "QUANTMILL_HTTP_PORT is not a setting"),
        ({"DATA_DIR": "s3://bucket/data"}, "QUANTMILL_DATA_DIR: .* is a URL"),
        ({"DATA_DIR": "s3:/bucket/data"}, "QUANTMILL_DATA_DIR: .* is a URL"),
        ({"MODEL_ROOTS": "/:s3://bucket"}, "QUANTMILL_MODEL_ROOTS: .* is a URL"),
        *(({name: "2.000"}, f"{name}: .* thousands separator") for name in ("MAX_TENSORS", "PORT", "RETENTION_HOURS")),
        ({"MAX_STORAGE_BYTES": "2.000MB"}, "thousands separator"),
        ({"MODEL_ROOTS": "s3://bucket"}, "QUANTMILL_MODEL_ROOTS: .* is a URL"),
        ({"ROOT_PATH": "https://proxy.example/quantmill"}, "QUANTMILL_ROOT_PATH: .* is not a URL path"),
        ({"MODEL_ROOTS": "/:/absent"}, "/absent is not a directory"),
    ],
)
def test_invalid_setting_error_names_the_variable(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(f"QUANTMILL_{name}", value)
    with pytest.raises(qm.QuantmillError, match=message):
        load_settings()


def test_unambiguous_numbers_and_relative_roots_are_accepted(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    variables = {"WAIT_SECONDS": "0.125", "STALL_SECONDS": "1.5", "API_KEY": "2.000", "MODEL_ROOTS": "models:/"}
    for name, value in variables.items():
        monkeypatch.setenv(f"QUANTMILL_{name}", value)
    settings = load_settings()
    assert (settings.queue_timeout, settings.stall_timeout) == (0.125, 1.5)
    assert settings.model_roots == [tmp_path / "models", Path("/")]


def test_every_setting_is_documented():
    manual = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    assert [name for name in Settings.model_fields if f"`{get_variable_name(name)}`" not in manual] == []


def test_two_services_cannot_share_a_data_directory(service):
    result = run_command(
        "serve", "--port", "0", env=os.environ | {"QUANTMILL_DATA_DIR": str(service.data_directory)}, timeout=60
    )
    assert result.returncode == 1
    assert "another service is using" in result.stderr


def test_metrics_count_requests_bytes_and_kernel_time(service):
    kernel_labels = {"operation": "quantize", "backend": "reference", "scheme": "fp8"}
    series = {
        "quantmill_requests_total": {"route": "/v1/quantize", "status": "200"},
        "quantmill_kernel_bytes_total": kernel_labels,
        "quantmill_kernel_seconds_total": kernel_labels,
    }
    initial_values = [get_metric(service, name, **labels) for name, labels in series.items()]
    service.post("/v1/quantize?scheme=FP8_DYNAMIC&backend=reference", content=BODY)
    request_count, byte_count, seconds = (
        get_metric(service, name, **series[name]) - initial_value
        for name, initial_value in zip(series, initial_values, strict=True)
    )
    assert (request_count, byte_count) == (1, 4 * 64 * 2)
    assert seconds > 0
    service.get("/v1/jobs/made-up")
    exposition = service.get("/metrics").text
    assert "made-up" not in exposition
    assert 'quantmill_dropped_kernels{backend="numba"} 0' in exposition


def test_log_is_json_and_escapes_client_input(service):
    response = service.get('/x%0A{"level":"forged"}', headers={"X-Request-ID": "trace-1"})
    assert response.headers["x-request-id"] == "trace-1"
    (entry,) = wait_until(lambda: get_log_entries(service, request_id="trace-1"))
    assert (entry["path"], entry["status"], entry["level"]) == ('/x\n{"level":"forged"}', 404, "info")
    assert service.get("/healthz", headers={"X-Request-ID": 'a "b"'}).headers["x-request-id"].isalnum()


def _build_patched_command(*lines):
    """Returns a command that executes the Python `lines` and then runs the CLI."""
    imports = ("import os, sys, time, torch", "from quantmill.service import lifecycle")
    return sys.executable, "-c", "\n".join([*imports, *lines, "from quantmill.cli.main import main", "main()"])


def test_service_is_ready_after_probe_and_exits_after_gpu_error(tmp_path):
    """The GPU is mocked: one marker file completes the probe, and another makes `synchronize` fail."""
    command = _build_patched_command(
        "def find_usable_gpus():",
        f"    while not os.path.exists({str(tmp_path / 'probed')!r}): time.sleep(0.01)",
        "    return [torch.device('cuda', 0)]",
        "def synchronize(device):",
        f"    if os.path.exists({str(tmp_path / 'broken')!r}): raise RuntimeError('an illegal memory access')",
        "lifecycle.find_usable_gpus, torch.cuda.synchronize = find_usable_gpus, synchronize",
    )
    with start_service(command, ready=False) as service:
        assert service.get("/healthz").is_success
        assert_problem(service.get("/readyz"), 503, "warming up")
        (tmp_path / "probed").touch()
        wait_until(lambda: service.get("/readyz").is_success)
        (tmp_path / "broken").touch()
        assert service.process.wait(30) == 1
        assert "an unrecoverable CUDA error requires a process restart: an illegal memory access" in service.read_log()
