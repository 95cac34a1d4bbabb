"""Request bodies that contain tensors, as safetensors or JSON. The response has the request's format."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable

from fastapi import Response
from fastapi.responses import StreamingResponse
from torch import Tensor

from quantmill.formats.errors import FileError
from quantmill.ops.files.native_file import Tensors, deserialize_tensors, serialize_tensors
from quantmill.ops.files.native_format import QuantizedSpec, get_buffer_key, read_quantized_specs
from quantmill.ops.files.safetensors_header import LENGTH_BYTES, TensorSpec, read_header
from quantmill.service.http.body_reader import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE, parse_json, peek_header_length
from quantmill.service.http.limits import check_json_depth, check_limit, check_ranks, count_padded_elements
from quantmill.service.http.request_context import RequestContext
from quantmill.service.settings import Settings
from quantmill.service.tensors.json_tensors import TensorsJson, from_json, to_json
from quantmill.service.tensors.metadata import redact_body_metadata
from quantmill.service.tensors.selection import Specs, TensorSelection

# The names of the kept tensors are stored in the file's metadata, since proxies limit the size of HTTP headers.
KEPT_KEY, KEPT_COUNT_HEADER = "quantmill.kept", "X-Kept-Tensor-Count"
# The transport copies the bytes that the socket does not accept immediately, so larger writes block the event loop.
_MAX_WRITE_BYTES = 256 << 10
# Parsing a header of up to this size takes less time than dispatching it to a thread.
_MAX_INLINE_HEADER_BYTES = 2048
# Memory per number of a JSON response: the Python object, its string and the encoded bytes.
_JSON_NUMBER_BYTES = 128
# Memory per stored tensor of a response: its Python objects and its header entry.
_ENTRY_BYTES = 4096


class Body(ABC):
    """The constructor sets `specs` and checks the limits. A large binary body is deserialized only in `get_tensors`."""

    specs: Specs
    # The bytes that `get_tensors` allocates.
    copied_bytes = 0
    selection: TensorSelection | None = None
    _tensors: Tensors | None = None

    def _set_specs(self, settings: Settings, specs: Specs) -> None:
        check_limit(settings, "max_tensors", len(specs), "the body has {} tensors")
        check_ranks(settings, (spec.shape for spec in specs.values()))
        self.settings, self.specs = settings, specs

    @property
    def kept(self) -> dict[str, str]:
        return self.selection.kept if self.selection else {}

    def apply_selection(self, selection: TensorSelection) -> None:
        self.selection, self.specs = selection, selection.specs
        self.copied_bytes += selection.allocated_bytes

    def get_tensors(self) -> Tensors:
        if self._tensors is None:
            tensors = self._read_tensors()
            self._tensors = self.selection.prepare_tensors(tensors) if self.selection else tensors
        return self._tensors

    def build_response(self, tensors: Tensors) -> Response:
        response = self._encode_response(tensors)
        if self.selection:
            response.headers.append(KEPT_COUNT_HEADER, str(len(self.kept)))
        return response

    @abstractmethod
    def _read_tensors(self) -> Tensors: ...

    @abstractmethod
    def _encode_response(self, tensors: Tensors) -> Response: ...

    @abstractmethod
    def estimate_encoding_bytes(self, stored_specs: list[TensorSpec]) -> int:
        """Returns the bytes that `build_response` allocates in addition to the tensors."""


class BinaryBody(Body):
    _deserialized: Tensors | None = None

    def __init__(self, settings: Settings, content: memoryview) -> None:
        if bytes(content[:1]) == b"{" and 0 not in content[:LENGTH_BYTES]:
            raise FileError(
                f"the body is not in the safetensors format; send JSON with `Content-Type: {JSON_MEDIA_TYPE}`"
            )
        check_json_depth(settings, bytes(content[LENGTH_BYTES : LENGTH_BYTES + peek_header_length(content)]))
        self._content = content
        # Deserializing a small body now is faster than parsing its header twice.
        if len(content) <= _MAX_WRITE_BYTES:
            self._set_specs(settings, _get_specs(self._read_tensors()))
            return
        header = read_header(lambda offset, size: bytes(content[offset : offset + size]), len(content), "the body")
        quantized_specs = read_quantized_specs(header, "the body")
        buffer_keys = {
            get_buffer_key(name, buffer_name)
            for name, spec in quantized_specs.items()
            for buffer_name in spec.get_buffer_specs()
        }
        unquantized_specs: Specs = {name: spec for name, spec in header.specs.items() if name not in buffer_keys}
        self._set_specs(settings, unquantized_specs | quantized_specs)
        self.copied_bytes = sum(
            spec.nbytes for name, spec in header.specs.items() if header.offsets[name] % spec.dtype.itemsize
        )

    def _read_tensors(self) -> Tensors:
        if self._deserialized is None:
            self._deserialized, self._metadata = deserialize_tensors(self._content, "the body")
        return self._deserialized

    def _encode_response(self, tensors: Tensors) -> Response:
        # An existing entry was written by an earlier response, and is stale.
        self._metadata.pop(KEPT_KEY, None)
        metadata = redact_body_metadata(self.settings, self._metadata)
        byte_count, chunks = serialize_tensors(
            tensors, metadata | ({KEPT_KEY: json.dumps(self.kept)} if self.kept else {})
        )
        if byte_count <= _MAX_WRITE_BYTES:
            return Response(b"".join(chunks), media_type=BINARY_MEDIA_TYPE)
        return StreamingResponse(
            _split_into_writes(list(chunks)), headers={"Content-Length": str(byte_count)}, media_type=BINARY_MEDIA_TYPE
        )

    def estimate_encoding_bytes(self, stored_specs: list[TensorSpec]) -> int:
        return _ENTRY_BYTES * len(stored_specs) + min(sum(spec.nbytes for spec in stored_specs), _MAX_WRITE_BYTES)


class JsonBody(Body):
    def __init__(self, settings: Settings, content: memoryview) -> None:
        document = parse_json(settings, TensorsJson, content)
        check_limit(settings, "max_tensors", len(document.tensors), "the body has {} tensors")
        self._parsed = from_json(document)
        self._set_specs(settings, _get_specs(self._parsed))

    def _read_tensors(self) -> Tensors:
        return self._parsed

    def _encode_response(self, tensors: Tensors) -> Response:
        return build_json_response(to_json(tensors) | ({"kept": self.kept} if self.kept else {}))

    def estimate_encoding_bytes(self, stored_specs: list[TensorSpec]) -> int:
        number_count = sum(count_padded_elements(spec.shape) for spec in stored_specs)
        check_limit(self.settings, "max_json_bytes", number_count, "the JSON response would have {} numbers")
        # In the worst case, each axis of size 1 wraps every number in one more list.
        return sum(
            _ENTRY_BYTES + _JSON_NUMBER_BYTES * count_padded_elements(spec.shape) * len(spec.shape)
            for spec in stored_specs
        )


def has_json_body(request_context: RequestContext) -> bool:
    return request_context.request.headers.get("content-type", "").lower().startswith(JSON_MEDIA_TYPE)


def has_small_header(content: memoryview, is_json: bool) -> bool:
    return not is_json and peek_header_length(content) <= _MAX_INLINE_HEADER_BYTES


def build_json_response(document: object, status: int = 200) -> Response:
    """Encodes as ASCII, because a tensor name can contain a lone surrogate, which is invalid in UTF-8."""
    return Response(json.dumps(document), status, media_type=JSON_MEDIA_TYPE)


def _get_specs(tensors: Tensors) -> Specs:
    return {
        name: TensorSpec(tensor.dtype, tuple(tensor.shape))
        if isinstance(tensor, Tensor)
        else QuantizedSpec(tensor.scheme, tensor.shape, tensor.dtype)
        for name, tensor in tensors.items()
    }


async def _split_into_writes(chunks: Iterable[bytes | memoryview]) -> AsyncIterator[bytes | memoryview]:
    for chunk in chunks:
        for start in range(0, len(chunk), _MAX_WRITE_BYTES):
            yield chunk[start : start + _MAX_WRITE_BYTES]
            # Yield to the event loop: the socket accepts several MB without blocking, which would delay other requests.
            await asyncio.sleep(0)
