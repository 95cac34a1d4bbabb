"""The `TensorReader`s for tensors in files: unquantized, or quantized in any `TensorEncoding`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantmill.checkpoint.storage.chunking import (
    Region,
    get_chunk_layout,
    get_full_region,
    iter_chunks,
    split_at_blocks,
)
from quantmill.checkpoint.storage.tensor_encodings import TensorEncoding
from quantmill.checkpoint.storage.tensor_io import TensorLocation
from quantmill.checkpoint.storage.tensor_reader import ReadContext, TensorReader
from quantmill.formats.geometry import Shape
from quantmill.ops.device_transfer import upload_tensors
from quantmill.ops.files.native_format import QuantizedSpec
from quantmill.ops.host_batches import move_quantized_tensors
from quantmill.ops.quantization import dequantize
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.devices import CPU


class StoredTensor(TensorLocation):
    @property
    def is_transposed(self) -> bool:
        return self.strides is not None and len(self.strides) == 2 and self.strides[0] < self.strides[1]

    def iter_chunks(self, context: ReadContext, transposed: bool) -> Iterator[Region]:
        return iter_chunks(self.shape, transposed)

    def read_region(
        self, context: ReadContext, region: Region, dtype: torch.dtype, buffer_key: str = "input"
    ) -> Tensor:
        return context.files.read_region(self, region, context.buffers.get_buffer(buffer_key, region.size, self.dtype))


@dataclass(frozen=True)
class StoredQuantizedTensor:
    """A native, compressed-tensors or FP8 weight. A region to read must start on a word boundary."""

    spec: QuantizedSpec
    # Keyed by the fields of `QuantizedBuffers`.
    buffers: dict[str, StoredTensor]
    encoding: TensorEncoding
    is_transposed = False

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())

    def iter_chunks(self, context: ReadContext, transposed: bool) -> Iterator[Region]:
        layout = get_chunk_layout(self.spec.scheme, self.shape, transposed, context.chunk_elements)
        return layout.iter_chunks(self.shape)

    def read_region(self, context: ReadContext, region: Region, dtype: torch.dtype) -> Tensor:
        tiles = list(split_at_blocks(region, get_chunk_layout(self.spec.scheme, self.shape).geometry.extents))
        if len(tiles) == 1:
            return self._dequantize_tile(context, region, dtype)
        values = context.buffers.get_buffer("input", region.size, dtype)
        for tile in tiles:
            values[tile.get_slices(region.start)] = self._dequantize_tile(context, tile, dtype)
        return values

    def read_quantized(
        self, context: ReadContext, region: Region, dtype: torch.dtype, buffer_key: str = "source"
    ) -> QuantizedTensor:
        """Returns a block-aligned `region` on `context.device`, valid until the next call with the same `buffer_key`.

        Synchronize the device before that call, because it overwrites the buffers that are being uploaded.
        """
        layout = get_chunk_layout(self.spec.scheme, self.shape)
        regions = {
            "data": layout.get_data_region(region),
            "scales": layout.get_scales_region(region),
            "global_scale": get_full_region(()),
        }
        buffers = {
            field: stored.read_region(context, regions[field], stored.dtype, f"{buffer_key} {field}")
            for field, stored in self.buffers.items()
        }
        quantized = self.decode_buffers(buffers, region.size, dtype)
        if context.device == CPU:
            return quantized
        return move_quantized_tensors([quantized], partial(upload_tensors, device=context.device))[0]

    def decode_buffers(self, buffers: dict[str, Tensor], shape: Shape, dtype: torch.dtype) -> QuantizedTensor:
        """Builds the tensor from the stored `buffers` of a region of `shape`. Modifies them in place."""
        self.encoding.convert_codes(buffers["data"], self.spec.scheme)
        if "global_scale" in buffers:
            buffers["global_scale"].fill_(self.encoding.convert_global_scale(buffers["global_scale"].item()))
        return QuantizedTensor(**buffers, shape=shape, scheme=self.spec.scheme, dtype=dtype)

    def _dequantize_tile(self, context: ReadContext, tile: Region, dtype: torch.dtype) -> Tensor:
        quantized = self.read_quantized(context, tile, dtype)
        out = context.buffers.get_buffer("expanded", tile.size, dtype, context.device)
        return dequantize(quantized, out=out, backend=context.backend)


# A source has other readers too after a transform, such as the merge of an adapter.
StoredTensors = dict[str, TensorReader]


def has_quantized_tensors(tensors: StoredTensors) -> bool:
    return any(isinstance(tensor, StoredQuantizedTensor) for tensor in tensors.values())
