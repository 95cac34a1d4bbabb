"""POST /v1/quantize and /v1/dequantize."""

from abc import abstractmethod
from functools import lru_cache
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.datastructures import QueryParams

from quantmill.formats.scheme import Scheme
from quantmill.ops.inputs import parse_float_dtype
from quantmill.ops.quantization import parse_method
from quantmill.registry.selection import parse_backend
from quantmill.service.http.body_reader import read_body
from quantmill.service.http.openapi import (
    BINARY_CONTENT,
    describe_json_content,
    describe_query_parameters,
    describe_request_body,
)
from quantmill.service.http.options import (
    BoundedString,
    RequestOptions,
    StringList,
    locate_validation_errors,
    parse_query,
)
from quantmill.service.http.request_context import RequestContext
from quantmill.service.tensors.bodies import BinaryBody, JsonBody, has_json_body, has_small_header
from quantmill.service.tensors.compute import convert_batch
from quantmill.service.tensors.fast_path import FastPathCache
from quantmill.service.tensors.json_tensors import TensorsJson
from quantmill.service.tensors.memory_estimate import Batch, estimate_memory
from quantmill.service.tensors.operations import BatchOperation, DequantizeOperation, QuantizeOperation

router = APIRouter(prefix="/v1", tags=["tensors"])
_FAST_PATH_CACHE = FastPathCache()
_UNQUANTIZED_EXAMPLE = {"tensors": {"w": [[0.5, -1.0, 2.0, 7.5]]}}
_QUANTIZED_EXAMPLE = {"tensors": {"w": {"scheme": "q8s", "shape": [4], "data": [67305985], "scales": [0.5]}}}


class BatchQuery(RequestOptions):
    backend: BoundedString | None = Field(None, description="The backend to use. By default the registry selects one.")

    @abstractmethod
    def to_operation(self) -> BatchOperation: ...


class QuantizeQuery(BatchQuery):
    scheme: BoundedString = Field("int4", description="A preset, or a string such as `q8s,block=32,scale=f16`.")
    method: BoundedString = Field("absmax", description="How scales are chosen.")
    keep: StringList = Field([], description="Globs for tensors to leave unquantized.")
    include: StringList = Field([], description="Globs for float tensors to quantize that are kept by default.")

    def to_operation(self) -> QuantizeOperation:
        scheme, method = Scheme.parse(self.scheme), parse_method(self.method)
        return QuantizeOperation(parse_backend(self.backend), scheme, method, tuple(self.keep), tuple(self.include))


class DequantizeQuery(BatchQuery):
    dtype: BoundedString | None = Field(None, description="float32, float16 or bfloat16. Default: the original dtype.")

    def to_operation(self) -> DequantizeOperation:
        backend = parse_backend(self.backend)
        return DequantizeOperation(backend, None if self.dtype is None else parse_float_dtype(self.dtype))


def _describe_route(query_model: type[BatchQuery], example: object) -> dict[str, Any]:
    request_body = describe_request_body(describe_json_content(TensorsJson, example) | BINARY_CONTENT)
    response_content = describe_json_content(TensorsJson) | BINARY_CONTENT
    return {
        "responses": {200: {"description": "JSON for a JSON body, else safetensors.", "content": response_content}},
        "openapi_extra": describe_query_parameters(query_model) | request_body,
    }


@router.post("/quantize", name="quantize", **_describe_route(QuantizeQuery, _UNQUANTIZED_EXAMPLE))
async def quantize_batch(request: Request) -> Response:
    """Converts a safetensors body to a native file. It selects tensors as `quantmill quantize` does for a single file.

    `X-Kept-Tensor-Count` counts the kept tensors. The metadata entry `quantmill.kept`, or `kept` in JSON, says why.
    """
    return await _process_batch(request, QuantizeQuery)


@router.post("/dequantize", name="dequantize", **_describe_route(DequantizeQuery, _QUANTIZED_EXAMPLE))
async def dequantize_batch(request: Request) -> Response:
    """Converts a native file to safetensors. Unquantized tensors are returned unchanged."""
    return await _process_batch(request, DequantizeQuery)


# Cached, because parsing the query string takes longer than quantizing a small tensor.
@lru_cache(maxsize=64)
def _parse_operation(model: type[BatchQuery], query_string: bytes) -> BatchOperation:
    with locate_validation_errors("query"):
        options = model.model_validate(parse_query(model, QueryParams(query_string)))
    return options.to_operation()


async def _process_batch(request: Request, query_model: type[BatchQuery]) -> Response:
    request_context, operation = RequestContext(request), _parse_operation(query_model, request.scope["query_string"])
    is_json = has_json_body(request_context)
    content = await read_body(request_context, is_json)

    def parse_batch() -> Batch:
        return estimate_memory((JsonBody if is_json else BinaryBody)(request_context.settings, content), operation)

    def compute_response() -> Response:
        return batch.body.build_response(convert_batch(batch, operation, request_context.raise_if_disconnected))

    def compute_response_on_thread() -> Response:
        response = compute_response()
        _FAST_PATH_CACHE.add_batch(batch, operation)
        return response

    # Planning waits for the device probe, which must not block the event loop.
    can_parse_inline = has_small_header(content, is_json) and request.app.state.lifecycle.is_ready
    batch = parse_batch() if can_parse_inline else await request_context.run_in_thread(parse_batch)
    await request_context.reserve_capacity(request_context.resources.compute_memory, batch.memory_bytes)
    request_context.resources.kernel_quota.reserve_kernels(batch.problems.values())
    if can_parse_inline and _FAST_PATH_CACHE.has_batch(batch, operation):
        return compute_response()
    return await request_context.run_in_thread(compute_response_on_thread)
