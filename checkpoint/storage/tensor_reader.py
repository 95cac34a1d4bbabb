"""`TensorReader`, the interface through which every stage reads a source tensor's unquantized values.

A reader is a small, picklable descriptor, so it can be sent to another process with its task. Open files and buffers
belong to the `ReadContext`. A transform is a reader that wraps other readers, as `ExpertMatrix` and `ExpertStack` do.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Protocol

import torch
from torch import Tensor

from quantmill.checkpoint.storage.chunking import CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS, Region
from quantmill.checkpoint.storage.tensor_io import TensorFiles
from quantmill.checkpoint.storage.thread_buffers import ThreadBuffers
from quantmill.formats.geometry import Shape
from quantmill.ops.device_transfer import download_tensor, upload_tensor
from quantmill.ops.inputs import to_float_tensor


class TensorReader(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def nbytes(self) -> int:
        """The size of the stored data, which progress is measured in."""

    @property
    def is_transposed(self) -> bool:
        """Whether this is a matrix that is stored in column-major order."""

    def iter_chunks(self, context: "ReadContext", transposed: bool) -> Iterator[Region]:
        """Yields regions of bounded size that cover the tensor. `transposed` selects regions with long columns."""

    def read_region(self, context: "ReadContext", region: Region, dtype: torch.dtype) -> Tensor:
        """Returns a row-major tensor, on the CPU or on `context.device`, that is valid until this thread's next read.

        A quantized tensor is dequantized to `dtype`. An unquantized one keeps its stored dtype.
        """


class ReadContext(ExitStack):
    """The open files and thread-local buffers that readers use. It can be shared between threads."""

    def __init__(self, device: torch.device, backend: str | None) -> None:
        super().__init__()
        self.device, self.backend = device, backend
        self.chunk_elements = GPU_CHUNK_ELEMENTS if device.type == "cuda" else CHUNK_ELEMENTS
        self.buffers = ThreadBuffers(pinned=device.type == "cuda")
        self.files = self.enter_context(TensorFiles())

    def read_values(self, reader: TensorReader, region: Region, dtype: torch.dtype | None = None) -> Tensor:
        """Returns `region` on the CPU. `dtype` defaults to the reader's."""
        return download_tensor(reader.read_region(self, region, dtype or reader.dtype))

    def read_weights(self, reader: TensorReader, region: Region) -> Tensor:
        """Returns `region` on `device`. The upload is asynchronous, so synchronize before this thread's next read."""
        return upload_tensor(to_float_tensor(reader.read_region(self, region, reader.dtype)), self.device)
