"""POST /v1/parity."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.ops.parity.cases import DEFAULT_SCHEMES, ParityCase
from quantmill.ops.parity.runner import prepare_parity
from quantmill.service.http.body_reader import parse_json, read_body
from quantmill.service.http.limits import check_limit, check_ranks, count_padded_elements
from quantmill.service.http.openapi import BINARY_CONTENT, describe_json_content, describe_request_body
from quantmill.service.http.options import BoundedList, RequestOptions, StringList
from quantmill.service.http.request_context import RequestContext
from quantmill.service.tensors.bodies import BinaryBody, build_json_response, has_json_body

router = APIRouter(prefix="/v1", tags=["parity"])
# Covers a case's input, each backend's results and the reference backend's temporary arrays.
_BYTES_PER_ELEMENT = 80
# An upper bound on the element count of the built-in shapes.
_MAX_BUILT_IN_ELEMENTS = 1 << 16


class ParityOptions(RequestOptions):
    schemes: StringList | None = None
    backends: StringList | None = None
    dtypes: StringList | None = None
    shapes: BoundedList[BoundedList[Annotated[int, Field(ge=0, lt=2**53)]]] | None = None
    seed: int = Field(default=0, ge=0, lt=2**64)
    require: StringList = Field(default=[], description="Devices that must run without emulation, such as `cuda`.")


class ParityQuery(RequestOptions):
    scheme: StringList = Field([], description="Added to `schemes`.")
    backend: StringList = Field([], description="Added to `backends`.")
    require: StringList = Field([], description="Added to `require`.")


class ParityBackend(BaseModel):
    name: str
    device: str
    emulated: bool


class ParityReport(BaseModel):
    ok: bool
    backends: list[ParityBackend]
    cases: int
    skipped: list[dict[str, str]]
    mismatches: list[dict[str, Any]]
    problems: list[str] = Field(description="Failures other than mismatches.")
    results: list[dict[str, Any]]


@router.post(
    "/parity",
    name="parity",
    responses={
        200: {"description": "All backends agree.", "content": describe_json_content(ParityReport)},
        409: {"description": "A mismatch, or insufficient coverage.", "content": describe_json_content(ParityReport)},
    },
    openapi_extra=describe_request_body(
        describe_json_content(ParityOptions, {"schemes": ["int4"], "dtypes": ["bfloat16"]}) | BINARY_CONTENT,
        required=False,
    ),
)
async def check_parity(request: Request, query: Annotated[ParityQuery, Query()]) -> Response:
    """Compares every backend with the reference, on built-in inputs or on a safetensors body."""
    request_context = RequestContext(request)
    content = await read_body(request_context, has_json_body(request_context))
    options, body = await request_context.run_in_thread(lambda: _parse_request(request_context, content, query))
    shapes = [spec.shape for spec in body.specs.values()] if body else list(map(tuple, options.shapes or ()))
    check_ranks(request_context.settings, shapes)
    input_count = len(shapes) * (1 if body else len(options.dtypes or FLOAT_TYPES))
    _check_case_count(request_context, len(options.schemes or DEFAULT_SCHEMES) * input_count)
    max_element_count = max(map(count_padded_elements, shapes), default=_MAX_BUILT_IN_ELEMENTS)
    _check_element_count(request_context, max_element_count)
    # A run takes minutes, so a queued run has no timeout: it waits until its client disconnects.
    await request_context.reserve_capacity(request_context.resources.parity_slot, 1, math.inf)
    await request_context.reserve_capacity(
        request_context.resources.compute_memory, _BYTES_PER_ELEMENT * max_element_count + (3 * len(content) // 2)
    )
    return await request_context.run_in_thread(
        lambda: _run_comparison(request_context, options, body), request_context.resources.parity_executor
    )


def _parse_request(
    request_context: RequestContext, content: memoryview, query: ParityQuery
) -> tuple[ParityOptions, BinaryBody | None]:
    is_json = has_json_body(request_context)
    options = parse_json(request_context.settings, ParityOptions, content) if content and is_json else ParityOptions()
    options.schemes = [*(options.schemes or ()), *query.scheme] if query.scheme else options.schemes
    options.backends = [*(options.backends or ()), *query.backend] if query.backend else options.backends
    options.require += query.require
    return options, BinaryBody(request_context.settings, content) if content and not is_json else None


def _run_comparison(request_context: RequestContext, options: ParityOptions, body: BinaryBody | None) -> Response:
    parity_run = prepare_parity(**dict(options), tensors=body.get_tensors() if body else None)
    _check_case_count(request_context, len(parity_run.cases))
    _check_element_count(request_context, sum(count_padded_elements(case.problem.shape) for case in parity_run.cases))
    request_context.resources.kernel_quota.reserve_kernels(case.problem for case in parity_run.cases)
    report = replace(parity_run, cases=_CancellableCases(parity_run.cases, request_context)).run_cases()
    return build_json_response(report, 200 if report["ok"] else 409)


def _check_case_count(request_context: RequestContext, case_count: int) -> None:
    check_limit(request_context.settings, "max_parity_cases", case_count, "the run needs at least {} cases")


def _check_element_count(request_context: RequestContext, element_count: int) -> None:
    check_limit(request_context.settings, "max_parity_elements", element_count, "the run needs at least {} elements")


class _CancellableCases(list[ParityCase]):
    def __init__(self, cases: list[ParityCase], request_context: RequestContext) -> None:
        super().__init__(cases)
        self._request_context = request_context

    def __iter__(self) -> Iterator[ParityCase]:
        for case in super().__iter__():
            self._request_context.raise_if_disconnected()
            self._request_context.raise_if_stopping()
            yield case
