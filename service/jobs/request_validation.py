"""Validates a job request and builds its `JobRecord`."""

import hashlib
import secrets
import time
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from quantmill.checkpoint.planning.option_spec import get_option_specs
from quantmill.checkpoint.planning.options import OutputOptions, QuantizeOptions, list_input_files
from quantmill.checkpoint.publishing.destination import check_unoccupied
from quantmill.checkpoint.sources.adapters.opening import NO_ADAPTER
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import is_directory
from quantmill.ops.files.paths import is_url
from quantmill.service.jobs.schemas import JobRequest
from quantmill.service.jobs.storage.path_policy import OUTPUTS, PathPolicy, has_path_overlap, is_adapter_path
from quantmill.service.jobs.storage.records import JobRecord, State
from quantmill.service.settings import Settings


def compute_request_digest(request: JobRequest) -> str:
    return hashlib.sha256(request.model_dump_json(exclude_none=True).encode()).hexdigest()


def validate_options(request: JobRequest, settings: Settings, path_policy: PathPolicy) -> dict[str, Any]:
    options: dict[str, Any] = request.model_dump(exclude_none=True, exclude={"source", "output", "delete_upload"})
    if request.calibration is not None:
        options["calibration"] = path_policy.resolve_dataset_id(request.calibration, settings.allow_hub)
    files: dict[str, Any] = {name: path_policy.resolve_input_file(options[name]) for name in list_input_files(options)}
    library_options = {name: value for name, value in options.items() if name not in get_option_specs(OutputOptions)}
    QuantizeOptions(**library_options | files, ray=settings.ray)
    return options | {name: path_policy.to_stored_path(path) for name, path in files.items()}


def build_record(
    request: JobRequest, idempotency_key: str | None, settings: Settings, path_policy: PathPolicy
) -> JobRecord:
    job_id, options = secrets.token_hex(12), validate_options(request, settings, path_policy)
    source_name, source, adapter = _resolve_inputs(request, settings.allow_hub, path_policy)
    if adapter:
        options["adapter"] = path_policy.to_stored_path(adapter)
    is_model, requested_output = source is None or is_directory(source), request.output or f"{OUTPUTS}/{job_id}/"
    if is_url(requested_output) or requested_output.startswith("~"):
        raise CheckpointError(
            f"the output {requested_output!r} is a URL or starts with '~'; "
            "specify a path relative to the service's data directory"
        )
    output = path_policy.resolve_output(requested_output)
    with translate_file_errors("write", output):
        if source and not is_model and (requested_output.endswith("/") or is_directory(output)):
            output = path_policy.resolve_output(f"{requested_output}/{source.name}")
        if any(path and has_path_overlap(path, output) for path in (source, adapter)):
            raise CheckpointError(f"the output {requested_output!r} overlaps the source; choose another output")
        try:
            check_unoccupied(output, bool(request.overwrite))
        except CheckpointError as error:
            raise HTTPException(409, str(error)) from None
    return JobRecord(
        id=job_id,
        state=State.QUEUED,
        source=path_policy.to_stored_path(source) if source else source_name,
        from_hub=source is None,
        is_model=is_model,
        output=path_policy.to_stored_path(output),
        options=options,
        created_at=time.time(),
        idempotency_key=idempotency_key,
        request_digest=compute_request_digest(request),
        delete_upload=request.delete_upload,
        hub_adapter=None if adapter or request.adapter == NO_ADAPTER else request.adapter,
    )


def _resolve_inputs(
    request: JobRequest, allow_hub: bool, path_policy: PathPolicy
) -> tuple[str, Path | None, Path | None]:
    """Returns the source's name, and the paths of the source and the adapter. A Hub id has no path.

    An adapter as the source is replaced with its base, so that the worker never opens a path from an adapter's config.
    """
    source_name, include, adapter = request.source, request.include or (), None
    source = path_policy.resolve_source(source_name, allow_hub, include)
    if request.adapter not in (None, NO_ADAPTER):
        adapter = path_policy.resolve_adapter(request.adapter, allow_hub)
    elif request.adapter is None and source and is_adapter_path(source):
        adapter, source_name = source, path_policy.find_base_name(source, allow_hub)
        source = path_policy.resolve_source(source_name, allow_hub, include)
    if source and is_adapter_path(source):
        raise CheckpointError(f"{source_name!r} is an adapter, where the base model of an adapter is expected")
    return source_name, source, adapter
