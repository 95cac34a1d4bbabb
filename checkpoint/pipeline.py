"""Runs a plan's stages in a staging directory, and publishes the output."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from quantmill.backends.subnormals import preserve_subnormals
from quantmill.checkpoint.plan import Plan, raise_problems
from quantmill.checkpoint.planning.options import RunOptions
from quantmill.checkpoint.publishing.auxiliary_files import write_auxiliary_files
from quantmill.checkpoint.publishing.destination import resolve_output_path
from quantmill.checkpoint.publishing.disk_space import check_disk_space, estimate_disk_bytes
from quantmill.checkpoint.publishing.manifest import write_reports
from quantmill.checkpoint.publishing.model_card import write_model_card
from quantmill.checkpoint.publishing.publisher import publish_output
from quantmill.checkpoint.publishing.redaction import redact_paths
from quantmill.checkpoint.publishing.report import JobReport
from quantmill.checkpoint.sources.source import Location
from quantmill.checkpoint.stages import StageResults
from quantmill.checkpoint.storage.staging import open_staging_directory
from quantmill.checkpoint.streaming.executors import open_executor
from quantmill.checkpoint.streaming.fingerprints import compute_job_fingerprint
from quantmill.checkpoint.streaming.journal import Journal
from quantmill.checkpoint.streaming.progress import ProgressCallback, ProgressTracker
from quantmill.checkpoint.streaming.shard_stage import list_kernel_names
from quantmill.checkpoint.streaming.stage_runner import StageRunner
from quantmill.formats.errors import QuantmillError
from quantmill.registry.devices import find_device


def run_preflight_checks(plan: Plan, output: Location, options: RunOptions, overwrite: bool) -> JobReport:
    """Checks the output path, the disk space and the kernels without writing. One error lists all problems."""
    problems, report = list(plan.problems), JobReport(plan, str(options.device))
    with _collect_problem(problems):
        report.redacted_keys = redact_paths(plan).removed_keys
    with _collect_problem(problems):
        single_file_name = None if plan.container.is_directory else plan.source.path.name
        report.output = resolve_output_path(output, overwrite, plan.source, single_file_name)
        check_disk_space(report.output, estimate_disk_bytes(plan))
    # Ray workers select their own kernels.
    if options.ray is None:
        with _collect_problem(problems):
            device = find_device(options.device, options.backend)
            report.device = str(device)
            report.kernels = list_kernel_names(plan.tensors, plan.method, device, options.backend)
    raise_problems(problems)
    return report


@preserve_subnormals
def run_plan(
    plan: Plan, output: Location, options: RunOptions, overwrite: bool, progress: ProgressCallback | None
) -> JobReport:
    start_time, container = time.perf_counter(), plan.container
    report = run_preflight_checks(plan, output, options, overwrite)
    with open_staging_directory(report.output, overwrite) as staging:
        journal = Journal(staging, compute_job_fingerprint(plan))
        redacted = redact_paths(plan)
        if container.is_directory:
            json_files = redacted.configs | container.build_index_files(plan.shards)
            write_auxiliary_files(plan.source, json_files, staging.new_output)
        results = StageResults(redacted.metadata)
        with open_executor(options.ray, options.device, options.backend, journal.scratch_directory) as executor:
            runner = StageRunner(journal, executor, ProgressTracker(plan, progress), options.device, options.backend)
            runner.run_stages(plan.stages, results)
        plan.source.check_unchanged()
        report.add_results(results, runner.resumed_task_names, journal.has_restarted)
        report_document = report.to_dict()
        if container.is_directory:
            write_model_card(plan, report_document, staging.new_output)
        write_reports(report_document, staging.new_output, results.shards, container.is_directory)
        publish_output(staging, None if container.is_directory else container.weights_name, plan.source)
    report.seconds = time.perf_counter() - start_time
    return report


@contextmanager
def _collect_problem(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except QuantmillError as error:
        problems.append(str(error))
