"""Converts exceptions to RFC 9457 problem details."""

import json
import logging
import traceback
from collections.abc import Mapping
from http import HTTPStatus

import torch
from fastapi import HTTPException, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.requests import ClientDisconnect

from quantmill.formats.errors import FileError, QuantmillError
from quantmill.service.disk_full import is_disk_full, iter_error_chain

PROBLEM_MEDIA_TYPE = "application/problem+json"
RETRY_AFTER_HEADER = {"Retry-After": "2"}
# Bounds the length of messages that quote client input.
_MAX_DETAIL_LENGTH = 4000
_LOG = logging.getLogger("quantmill.service")


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


def build_problem_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    if len(detail) > _MAX_DETAIL_LENGTH:
        detail = f"{detail[: _MAX_DETAIL_LENGTH // 2]} ... {detail[-_MAX_DETAIL_LENGTH // 2 :]}"
    document = Problem.model_construct(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return Response(json.dumps(dict(document)), status, headers, PROBLEM_MEDIA_TYPE)


def build_unavailable_error(reason: str) -> HTTPException:
    return HTTPException(503, f"{reason}; try again shortly", RETRY_AFTER_HEADER)


def build_error_response(error: Exception) -> Response:
    response = _map_error_to_response(error)
    # Traceback frames keep the request's tensors alive in reference cycles, after its reservation is released.
    for cause in iter_error_chain(error):
        traceback.clear_frames(cause.__traceback__)
    return response


def _map_error_to_response(error: Exception) -> Response:
    if is_disk_full(error):
        return build_problem_response(507, "the disk of QUANTMILL_DATA_DIR is full; delete jobs or uploads, then retry")
    match error:
        case StarletteHTTPException():
            return build_problem_response(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            messages = (f"{'.'.join(map(str, entry['loc']))}: {entry['msg']}" for entry in error.errors()[:5])
            return build_problem_response(422, "; ".join(messages))
        case QuantmillError():
            return build_problem_response(400 if isinstance(error, FileError) else 422, str(error))
        case ClientDisconnect():
            return build_problem_response(400, "the client disconnected before the response was ready")
        case MemoryError() | torch.OutOfMemoryError():
            _LOG.warning("out of memory", exc_info=error)
            return build_problem_response(
                503, "the host or GPU is out of memory; retry, or send a smaller body", RETRY_AFTER_HEADER
            )
    _LOG.error("the request failed", exc_info=error)
    return build_problem_response(
        500, "internal error; the service log has the cause under this response's X-Request-ID"
    )
