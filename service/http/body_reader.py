"""Reads a request's body, and reserves its memory as it arrives."""

import json
from collections.abc import AsyncIterator

import numpy as np
from pydantic import BaseModel

from quantmill.ops.files.safetensors_header import get_header_length
from quantmill.service.http.limits import check_json_depth, check_limit
from quantmill.service.http.options import check_unique_names, locate_validation_errors
from quantmill.service.http.request_context import RequestContext
from quantmill.service.settings import Settings

BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE = "application/octet-stream", "application/json"
# An upper bound on the bytes of Python objects per byte of JSON. The worst case is a list of empty lists.
_JSON_EXPANSION_FACTOR = 64
# uvicorn already buffers this many bytes per connection, so they are read without a reservation.
_UNRESERVED_BYTES = 64 << 10
# Writing one byte can make a whole huge page resident.
_HUGE_PAGE_BYTES = 2 << 20


def get_content_length(request_context: RequestContext) -> int | None:
    headers = request_context.request.headers
    return None if "transfer-encoding" in headers else int(headers.get("content-length", 0))


def peek_header_length(content: bytes | bytearray | memoryview) -> int:
    """Returns the header length of a safetensors body, or 0 for other content, which the deserializer rejects."""
    return get_header_length(content) or 0


async def read_body(request_context: RequestContext, is_json: bool) -> memoryview:
    length, chunks, prefix = get_content_length(request_context), request_context.iter_body_chunks(), bytearray()
    required_bytes = _get_required_bytes(request_context, is_json, length or 0, b"")
    async for chunk in chunks:
        prefix += chunk
        required_bytes = _get_required_bytes(request_context, is_json, length or len(prefix), prefix)
        if len(prefix) > _UNRESERVED_BYTES:
            break
    if length is None:
        return await _read_chunked_body(request_context, is_json, prefix, chunks)
    reservation = request_context.add_reservation(request_context.resources.body_memory, required_bytes)
    # NumPy does not clear the memory, so only the pages that are written become resident.
    content, offset = np.empty(length, np.uint8).data, len(prefix)

    async def grow_reservation(end: int) -> None:
        if min(length, end + _HUGE_PAGE_BYTES) > reservation.held:
            await request_context.acquire(reservation, min(length, end + end // 4 + _HUGE_PAGE_BYTES))

    await grow_reservation(offset)
    content[:offset] = prefix
    async for chunk in chunks:
        await grow_reservation(offset + len(chunk))
        content[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
    await request_context.acquire(reservation, required_bytes)
    return content


async def _read_chunked_body(
    request_context: RequestContext, is_json: bool, content: bytearray, chunks: AsyncIterator[bytes]
) -> memoryview:
    reservation = request_context.add_reservation(request_context.resources.body_memory, 0)

    async def grow_reservation(body_bytes: int) -> None:
        # A bytearray over-allocates by an eighth.
        required_bytes = _get_required_bytes(request_context, is_json, body_bytes, content) + body_bytes // 8
        reservation.limit = min(required_bytes, reservation.semaphore.capacity)
        # Use a zero timeout while holding memory, because two bodies of unknown length could deadlock.
        await request_context.acquire(reservation, reservation.limit, 0 if reservation.held else None)

    await grow_reservation(len(content))
    async for chunk in chunks:
        await grow_reservation(len(content) + len(chunk))
        content += chunk
    return memoryview(content)


def _get_required_bytes(
    request_context: RequestContext, is_json: bool, body_bytes: int, prefix: bytes | bytearray
) -> int:
    """Returns the memory for a body of `body_bytes` and its parsed objects. Raises 413 if it exceeds a limit."""
    setting_name = "max_json_bytes" if is_json else "max_body_bytes"
    check_limit(request_context.settings, setting_name, body_bytes, "the body has at least {} bytes")
    header_bytes = 0 if is_json else peek_header_length(prefix)
    check_limit(request_context.settings, "max_header_bytes", header_bytes, "the body declares a header of {} bytes")
    required_bytes = body_bytes + _JSON_EXPANSION_FACTOR * (body_bytes if is_json else min(header_bytes, body_bytes))
    request_context.check_memory_limit(request_context.resources.body_memory, required_bytes)
    return required_bytes


def parse_json[Model: BaseModel](settings: Settings, model: type[Model], content: memoryview) -> Model:
    json_bytes = bytes(content)
    check_json_depth(settings, json_bytes)
    with locate_validation_errors("body"):
        document = model.model_validate_json(json_bytes)
    # pydantic keeps the last value of a repeated key. Numbers are not needed here, so they are not converted.
    json.loads(
        json_bytes,
        object_pairs_hook=lambda pairs: check_unique_names("body", [name for name, _ in pairs]),
        parse_int=len,
        parse_float=len,
    )
    return document
