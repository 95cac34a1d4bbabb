"""The parity command, run locally or on a service."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from quantmill.cli.commands.options import Json
from quantmill.formats.errors import QuantmillError
from quantmill.ops.files.paths import check_output_path

RepeatedValues = list[str] | None


def run_parity_command(
    url: Annotated[str | None, typer.Option(help="Run on this service, with QUANTMILL_API_KEY if set.")] = None,
    scheme: Annotated[RepeatedValues, typer.Option(help="Repeatable.  [default: the presets and five more]")] = None,
    backend: Annotated[
        RepeatedValues, typer.Option(help="Repeatable. Each must be able to run.  [default: all]")
    ] = None,
    dtype: Annotated[RepeatedValues, typer.Option(help="Repeatable.  [default: all three]")] = None,
    shape: Annotated[RepeatedValues, typer.Option(help="Such as 64x128. Repeatable.")] = None,
    seed: int = 0,
    require: Annotated[
        RepeatedValues, typer.Option(help="A device that a real kernel must run on. Repeatable.")
    ] = None,
    tensors: Annotated[Path | None, typer.Option(help="A safetensors file to use as the input.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Also write the result to this file as JUnit XML.")] = None,
    json: Json = False,
) -> None:
    """Check that all backends give the same bytes. Exits with 1 if not."""
    from quantmill.cli.display import parity_reports, reports

    options: dict[str, Any] = {
        "schemes": scheme,
        "backends": backend,
        "dtypes": dtype,
        "shapes": shape and list(map(parse_shape, shape)),
    }
    options |= {"seed": seed, "require": require or []}
    if tensors and (dtype or shape):
        raise QuantmillError("--dtype and --shape describe the built-in inputs; omit them with --tensors")
    if junit:
        check_output_path(junit)
    report = _run_local_parity(options, tensors) if url is None else _run_remote_parity(url, options, tensors)
    reports.print_report(report, parity_reports.print_parity, json)
    if junit:
        parity_reports.write_junit(report, junit)
    raise typer.Exit(0 if report["ok"] is True else 1)


def parse_shape(text: str) -> list[int]:
    sizes = re.split(r"\s*[x,]\s*", text.lower().strip("[]() "))
    if not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        raise QuantmillError(f"--shape must be dimensions such as 64x128, got {text!r}")
    return list(map(int, sizes))


def _run_local_parity(options: dict[str, Any], path: Path | None) -> dict[str, Any]:
    from quantmill.ops.files.native_file import load_file
    from quantmill.ops.parity.runner import parity as run_parity

    return run_parity(**options, tensors=load_file(path) if path else None)


def _run_remote_parity(url: str, options: dict[str, Any], path: Path | None) -> dict[str, Any]:
    from quantmill.cli.remote.connection import check_response, connect_to_service

    with connect_to_service(url) as service:
        if path is None:
            response = service.post("/v1/parity", json=options)
        else:
            query = {
                "scheme": options["schemes"] or [],
                "backend": options["backends"] or [],
                "require": options["require"],
            }
            with path.open("rb") as file:
                response = service.post("/v1/parity", params=query, content=file)
        if response.status_code != 409:
            check_response(response)
        report: dict[str, Any] = response.json()
        return report
