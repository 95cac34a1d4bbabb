"""The library, the command and the jobs API derive their options from one declaration."""

import hashlib
import json
from pathlib import Path
from unittest import mock

import pydantic
import pytest
from typer.testing import CliRunner

import quantmill as qm
from quantmill.checkpoint.planning.options import JOB_OPTIONS, QuantizeOptions, list_input_files
from quantmill.cli.commands import checkpoints
from quantmill.cli.main import app
from quantmill.service.jobs.request_validation import compute_request_digest, validate_options
from quantmill.service.jobs.schemas import JobRequest
from quantmill.service.jobs.storage.path_policy import PathPolicy
from quantmill.service.settings import Settings


def iter_boundary_cases():
    """Yields (name, a value at a limit, the adjacent value outside it) for each limit of each option."""
    for name, spec in JOB_OPTIONS.items():
        longest, too_long = "a" * spec.max_length, "a" * (spec.max_length + 1)
        patterns = [str(index) for index in range(spec.max_items + 1)]
        cases = {
            int: [(spec.minimum, spec.minimum - 1), (spec.exclusive_maximum - 1, spec.exclusive_maximum)],
            Path: [(longest, too_long)],
            list[str]: [(patterns[1:], patterns), ([longest], [too_long])],
            dict[str, str]: [
                (dict.fromkeys(patterns[1:], "int8"), dict.fromkeys(patterns, "int8")),
                ({longest: "int8"}, {too_long: "int8"}),
            ],
        }
        for index, values in enumerate(cases.get(spec.value_type, [])):
            yield pytest.param(name, *values, id=f"{name}-{index}")


def parse_with_library(name, value):
    return getattr(QuantizeOptions(method="calibrated", device="cpu", **{name: value}), name)


def parse_with_command(name, value):
    values = [f"{key}={item}" for key, item in value.items()] if isinstance(value, dict) else value
    flag = JOB_OPTIONS[name].flag or f"--{name.replace('_', '-')}"
    arguments = [f"{flag}={item}" for item in (values if isinstance(values, list) else [values])]
    with (
        mock.patch.object(checkpoints, "freeze_imports"),
        mock.patch("quantmill.checkpoint.quantize.quantize_checkpoint", return_value={}) as quantize_checkpoint,
    ):
        result = CliRunner().invoke(app, ["quantize", "in", "out", "--json", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(json.dumps(quantize_checkpoint.call_args.kwargs[name], default=str))


def parse_with_jobs_api(name, value):
    return getattr(JobRequest.model_validate_json(json.dumps({"source": "in", name: value})), name)


@pytest.mark.parametrize(("name", "valid_value", "invalid_value"), list(iter_boundary_cases()))
@pytest.mark.parametrize("parse_option", [parse_with_library, parse_with_command, parse_with_jobs_api])
def test_interfaces_accept_and_reject_the_same_boundary_values(parse_option, name, valid_value, invalid_value):
    assert parse_option(name, valid_value) == valid_value
    with pytest.raises((qm.QuantmillError, pydantic.ValidationError), match=name):
        parse_option(name, invalid_value)


@pytest.mark.parametrize("name", list_input_files(dict.fromkeys(JOB_OPTIONS, "path")))
def test_service_checks_path_options_against_path_policy(tmp_path, name):
    def validate_path(path):
        request = JobRequest(source="in", method="calibrated", device="cpu", **{name: str(path)})
        return validate_options(request, Settings(data_dir=data_directory), PathPolicy(data_directory, ()))[name]

    data_directory = tmp_path / "data"
    data_directory.mkdir()
    for directory in (tmp_path, data_directory):
        (directory / "input.txt").touch()
    assert validate_path(data_directory / "input.txt") == "input.txt"
    with pytest.raises(qm.QuantmillError, match="resolves outside"):
        validate_path(tmp_path / "input.txt")


def test_longest_include_pattern_does_not_exceed_recursion_limit(llama):
    pattern = "**/" * (JOB_OPTIONS["include"].max_length // 3) + "a"
    with pytest.raises(qm.QuantmillError, match="matches no file"):
        PathPolicy(llama.parent, ()).resolve_source(llama.name, allow_hub=False, include=[pattern])


def test_request_digest_is_compatible_with_existing_job_stores():
    request_json = (
        '{"scheme":"int4","method":"calibrated","calibration":"c","seed":1,"format":"native","keep":["k"],'
        '"overrides":{"o":"int8"},"tensor_parallel":2,"runtime":"vllm","shard_bytes":3,"include":["i"],"device":"cpu",'
        '"backend":"numba","overwrite":true,"dry_run":false,"source":"s","output":"o","delete_upload":"u"}'
    )
    for request, stored_json in [
        (JobRequest.model_validate_json(request_json), request_json),
        (JobRequest(source="s"), '{"scheme":"int4","source":"s"}'),
    ]:
        assert compute_request_digest(request) == hashlib.sha256(stored_json.encode()).hexdigest()
