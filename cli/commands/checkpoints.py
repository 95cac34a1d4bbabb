"""The quantize, dequantize and inspect commands. Imports are deferred, so that `--help` does not load torch."""

from typing import Annotated, Any

import typer

from quantmill.checkpoint.planning.option_spec import get_option_specs
from quantmill.checkpoint.planning.options import JOB_OPTIONS, RunOptions
from quantmill.cli.commands.options import Json, add_option_flags, parse_option_flags
from quantmill.cli.imports import freeze_imports
from quantmill.formats.errors import CheckpointError
from quantmill.formats.scheme import Scheme

Source = Annotated[str, typer.Argument(help="A model directory, a Hugging Face model id or one safetensors file.")]
Output = Annotated[str, typer.Argument(help="A new directory for a model, or a new file for a single file.")]


@add_option_flags(*JOB_OPTIONS)
def run_quantize_command(
    context: typer.Context,
    source: Source,
    output: Output,
    *,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="Run the job on a quantmill service.")] = None,
    json: Json = False,
    **_: Any,
) -> None:
    """Quantize a model or a file. After a crash or a full disk, the same command resumes from the completed shards."""
    options = parse_option_flags(context.params)
    overwrite, dry_run = options.pop("overwrite"), options.pop("dry_run")
    Scheme.parse(options["scheme"])
    if url is not None and dry_run:
        raise CheckpointError("--dry-run only plans locally, and cannot be combined with --url")
    with freeze_imports():
        from quantmill.checkpoint.quantize import quantize_checkpoint
        from quantmill.cli.display import progress, reports

    if url is not None:
        from quantmill.cli.remote.client import run_remote_job

        return reports.print_report(run_remote_job(url, source, output, options, overwrite), reports.print_job, json)
    with progress.show_progress("quantizing") as update_progress:
        report = quantize_checkpoint(
            source, output, overwrite=overwrite, dry_run=dry_run, progress=update_progress, **options
        )
    return reports.print_report(report, reports.print_plan if dry_run else reports.print_job, json)


@add_option_flags(*get_option_specs(RunOptions), "overwrite")
def run_dequantize_command(
    source: Source,
    output: Output,
    dtype: Annotated[str | None, typer.Option(help="float32, float16 or bfloat16.  [default: the original's]")] = None,
    *,
    json: Json = False,
    **flag_values: Any,
) -> None:
    """Convert a quantized model or file to an unquantized one."""
    with freeze_imports():
        from quantmill.checkpoint.dequantize import dequantize_checkpoint
        from quantmill.cli.display import progress, reports

    options = parse_option_flags(flag_values)
    with progress.show_progress("dequantizing") as update_progress:
        report = dequantize_checkpoint(source, output, dtype=dtype, progress=update_progress, **options)
    reports.print_report(report, reports.print_job, json)


def run_inspect_command(
    path: Source,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every file against the manifest's checksums.")
    ] = False,
    json: Json = False,
) -> None:
    """List the tensors of a model or a file, with their schemes and sizes."""
    with freeze_imports():
        from quantmill.checkpoint.inspection import inspect_checkpoint
        from quantmill.cli.display import reports

    reports.print_report(inspect_checkpoint(path, verify=verify), reports.print_contents, json)
