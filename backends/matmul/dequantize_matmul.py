"""The fallback matmul for any layout and token count: dequantizes one weight tile at a time for torch's matmul."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.constants import TILE_EDGE, VECTOR_WIDTH
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.kernel import KernelRequest, MatmulKernel, QuantizationKernel
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.formats.geometry import ceil_div, get_max_aligned_extent

# On a CPU a tile stays in the last-level cache. A GPU needs larger tiles for full occupancy.
_TILE_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 24}


class DequantizeMatmulKernel(MatmulKernel):
    """Dequantizes to float32 with `dequantizer`, under whose name reports list it."""

    def __init__(self, dequantizer: QuantizationKernel) -> None:
        self.dequantizer, self.backend, self.name = dequantizer, dequantizer.backend, dequantizer.name
        self.emulated, self.checked_layout = dequantizer.emulated, dequantizer.checked_layout

    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        tile_request = request._replace(operation="dequantize", dtype=torch.float32)
        return self.dequantizer.get_unsupported_reason(tile_request, properties)

    def compute_matmul(
        self, problem: QuantizationProblem, x: Tensor, weight: QuantizedBuffers, bias: Tensor | None, out: Tensor
    ) -> None:
        # A reduced `fp32_precision` setting would exceed the tolerance, so float64 is used in that case.
        setting = torch.backends.cuda.matmul if x.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        dtype = torch.float32 if setting.fp32_precision in ("none", "ieee") else torch.float64
        x = x.view(-1, problem.shape[1]).to(dtype)
        result, tile_elements = x.new_empty((len(x), problem.shape[0])), _TILE_ELEMENTS.get(x.device.type, 1 << 21)
        for rows, tile in self._dequantize_tiles(problem, weight, torch.float32, tile_elements):
            torch.mm(x, tile.to(dtype).T, out=result[:, rows])
        out.view(result.shape).copy_(result if bias is None else result.add_(bias))

    def _dequantize_tiles(
        self, problem: QuantizationProblem, weight: QuantizedBuffers, dtype: torch.dtype, tile_elements: int
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yields row ranges with their dequantized weights. Each tile is overwritten by the next."""
        (rows, cols), block_rows = problem.shape, problem.geometry.extents[0]
        rows_per_word = problem.geometry.word_extents[0]
        # A tile that starts at a multiple of this many rows has the same alignment as the full weight.
        alignment = VECTOR_WIDTH if weight.data.is_contiguous() else TILE_EDGE
        alignment = math.lcm(alignment, block_rows if block_rows < rows else 1)
        tile_rows = min(rows, get_max_aligned_extent(problem.shape, 0, alignment, tile_elements))
        workspace = weight.data.new_empty((tile_rows, cols), dtype=dtype)
        for start in range(0, rows, tile_rows):
            end = min(start + tile_rows, rows)
            tile = workspace[: end - start]
            tile_buffers = weight._replace(
                data=weight.data[start // rows_per_word : ceil_div(end, rows_per_word)],
                scales=weight.scales[start // block_rows : ceil_div(end, block_rows)],
            )
            self.dequantizer.dequantize(get_problem(problem.scheme, tile.shape, dtype), tile_buffers, tile)
            yield slice(start, end), tile
