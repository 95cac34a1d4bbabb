"""Quantizes a model or a safetensors file."""

from typing import Any

from quantmill.checkpoint.pipeline import run_plan, run_preflight_checks
from quantmill.checkpoint.plan import Plan, raise_problems
from quantmill.checkpoint.planning.options import OutputOptions, QuantizeOptions
from quantmill.checkpoint.planning.planner import build_plan
from quantmill.checkpoint.sources.source import Location
from quantmill.checkpoint.streaming.progress import ProgressCallback
from quantmill.formats.scheme import Scheme
from quantmill.ops.files.paths import check_output_path


def quantize_checkpoint(
    source: Location,
    output: Location,
    scheme: Scheme | str = QuantizeOptions.scheme,
    *,
    overwrite: bool = OutputOptions.overwrite,
    dry_run: bool = OutputOptions.dry_run,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Quantizes a model directory, a Hugging Face model id or one safetensors file, and returns a report.

    `options` are the fields of `QuantizeOptions`. The output is published atomically. After an interruption, the same
    call resumes from the finished shards. `progress(done, total)` is called with counts of source bytes.
    """
    check_output_path(output)
    job_options = QuantizeOptions.from_keywords(scheme=scheme, **options)
    plan = _build_plan(source, job_options)
    if dry_run:
        return run_preflight_checks(plan, output, job_options, overwrite).to_dict()
    return run_plan(plan, output, job_options, overwrite, progress).to_dict()


def plan_checkpoint(source: Location, scheme: Scheme | str = QuantizeOptions.scheme, **options: Any) -> Plan:
    """Builds the plan from the headers. If `scheme` is a string, its unspecified keys are resolved for each layer."""
    plan = _build_plan(source, QuantizeOptions.from_keywords(scheme=scheme, **options))
    raise_problems(plan.problems)
    return plan


def _build_plan(source: Location, options: QuantizeOptions) -> Plan:
    return build_plan(options.open_source(source), options)
