"""Steps that quantize a tensor in chunks. The result is bit-identical to quantizing it in one call."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NoReturn

import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.error_flags import ErrorFlags
from quantmill.backends.scale_search import find_best_scales
from quantmill.backends.scaling import check_clipping, compute_raw_scales
from quantmill.checkpoint.plan import TensorPlan
from quantmill.checkpoint.storage.chunking import ChunkLayout, Region, get_chunk_layout, get_full_region, split_region
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor, StoredTensor
from quantmill.checkpoint.storage.tensor_encodings import TensorEncoding
from quantmill.checkpoint.streaming.copy_steps import iter_copy_steps
from quantmill.checkpoint.streaming.task_context import Step, StepResult, TaskContext, convert_values
from quantmill.formats.errors import NonFiniteError, add_tensor_name_to_errors
from quantmill.ops.device_transfer import download_tensors
from quantmill.ops.files.native_format import QuantizedSpec
from quantmill.ops.inputs import get_kernel_dtype
from quantmill.ops.quantization import dequantize, start_quantize
from quantmill.ops.reductions import compute_block_amax, compute_block_errors, compute_squared_sums
from quantmill.ops.tensor import QuantizedTensor


@dataclass(frozen=True)
class QuantizedWriter:
    """Encodes the buffers of one quantized tensor and writes them at their file offsets."""

    context: TaskContext
    spec: QuantizedSpec
    encoding: TensorEncoding
    targets: dict[str, StoredTensor]

    def write_constants(self, global_scale: float | None) -> None:
        if target := self.targets.get("shape"):
            self.context.files.write_region(target, get_full_region(target.shape), torch.tensor(self.spec.shape))
        if global_scale is not None:
            stored = torch.tensor(self.encoding.convert_global_scale(global_scale), dtype=torch.float32)
            self._write_buffer("global_scale", get_full_region(()), stored)

    def write_chunk(self, chunk: Region, buffers: QuantizedBuffers) -> None:
        """`buffers` must be on the CPU. Their codes may be modified in place."""
        layout = get_chunk_layout(self.spec.scheme, self.spec.shape)
        self.encoding.convert_codes(buffers.data, self.spec.scheme)
        self._write_buffer("data", layout.get_data_region(chunk), buffers.data)
        self._write_buffer("scales", layout.get_scales_region(chunk), buffers.scales)

    def _write_buffer(self, buffer_name: str, region: Region, values: Tensor) -> None:
        target = replace(self.targets[buffer_name], shape=self.spec.get_buffer_specs()[buffer_name].shape)
        self.context.files.write_region(target, region, values)


class ChunkQuantizer:
    """If `precomputed` is set, its codes and scales are written, and only their error is computed."""

    def __init__(
        self,
        tensor_plan: TensorPlan,
        writer: QuantizedWriter,
        method: str,
        global_scale: float | None,
        precomputed: StoredQuantizedTensor | None,
    ) -> None:
        self._source = tensor_plan.source
        self._tensor_plan, self._writer, self._method, self._global_scale = tensor_plan, writer, method, global_scale
        self._context, self._scheme, self._precomputed = writer.context, writer.spec.scheme, precomputed

    def iter_steps(self) -> Iterator[Step]:
        source = self._source
        layout = get_chunk_layout(self._scheme, source.shape, source.is_transposed, self._context.chunk_elements)
        # The scales of blocks that span several chunks need a separate pass.
        needs_scale_pass = layout.chunk_shape != layout.aligned_region_shape and not self._precomputed
        for region in split_region(get_full_region(source.shape), layout.aligned_region_shape):
            precomputed_scales = self._compute_region_scales(layout, region) if needs_scale_pass else None
            for chunk in split_region(region, layout.chunk_shape):
                yield partial(self._process_chunk, chunk, precomputed_scales)

    def _compute_region_scales(self, layout: ChunkLayout, region: Region) -> Tensor:
        scheme, backend, global_scale = self._scheme, self._context.backend, self._global_scale or 1.0

        def map_chunks(function: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
            def reduce_chunk(chunk: Region) -> Tensor:
                return function(self._context.read_weights(self._source, chunk)).cpu()

            steps = (partial(reduce_chunk, chunk) for chunk in split_region(region, layout.chunk_shape))
            return self._context.workers.run_in_order(steps)

        def compute_region_errors(reciprocals: Tensor, rounding_bias: float) -> Tensor:
            errors = map_chunks(lambda x: compute_block_errors(x, scheme, reciprocals, rounding_bias, backend))
            return reduce(torch.add, errors)

        block_amax = reduce(torch.maximum, map_chunks(lambda x: compute_block_amax(x, scheme, backend)))
        if not math.isfinite(amax := block_amax.max().item()):
            self._raise_non_finite()
        with add_tensor_name_to_errors(self._tensor_plan.name):
            check_clipping(amax, scheme, global_scale)
        if self._method == "absmax":
            return compute_raw_scales(block_amax, scheme, global_scale)
        return find_best_scales(block_amax, scheme, global_scale, compute_region_errors, is_weighted=False)

    def _process_chunk(self, chunk: Region, precomputed_scales: Tensor | None) -> StepResult:
        """Quantizes, measures and writes one chunk. On a GPU, it synchronizes only for the download."""
        context = self._context
        weights = context.read_weights(self._source, chunk)
        with ErrorFlags() as error_flags:
            if self._precomputed:
                quantized = self._precomputed.read_quantized(context, chunk, weights.dtype, "precomputed")
            else:
                quantized = self._quantize_chunk(weights, chunk, precomputed_scales, error_flags)
            out = context.buffers.get_buffer("dequantized", weights.shape, weights.dtype, weights.device)
            squared_sums = compute_squared_sums(weights, dequantize(quantized, out=out, backend=context.backend))
            # `write_constants` has written the global scale.
            buffers = quantized.buffers._replace(global_scale=None).to_dict()
            if isinstance(squared_sums, Tensor):
                *downloaded, squared_sums = download_tensors([*buffers.values(), squared_sums])
                buffers = dict(zip(buffers, downloaded, strict=True))
            if error_flags.is_raised():
                self._quantize_chunk(weights, chunk, precomputed_scales, None)
        # Loaders dequantize to this dtype. The two norms bound every original and every dequantized value.
        load_dtype = self._writer.spec.dtype
        if load_dtype != weights.dtype and sum(map(math.sqrt, squared_sums)) > torch.finfo(load_dtype).max:
            for values in (weights, out):
                convert_values(self._tensor_plan.name, values, load_dtype)
        self._writer.write_chunk(chunk, QuantizedBuffers(**buffers))
        return StepResult(
            self._tensor_plan.name, chunk.element_count, 0.0, float(squared_sums[0]), float(squared_sums[1])
        )

    def _quantize_chunk(
        self, weights: Tensor, chunk: Region, precomputed_scales: Tensor | None, error_flags: ErrorFlags | None
    ) -> QuantizedTensor:
        # With precomputed scales, there is nothing to search for.
        method = self._method if precomputed_scales is None else "absmax"
        try:
            with add_tensor_name_to_errors(self._tensor_plan.name):
                return start_quantize(
                    weights,
                    self._scheme,
                    method,
                    error_flags,
                    scales=precomputed_scales,
                    global_scale=self._global_scale,
                    out=self._get_output_tensor(chunk),
                    backend=self._context.backend,
                )
        except NonFiniteError:
            self._raise_non_finite()

    def _raise_non_finite(self) -> NoReturn:
        """Raises for the tensor's first NaN or infinity, which can be in an earlier chunk than the one that failed."""
        for step in iter_copy_steps(self._context, self._tensor_plan):
            step()
        raise NonFiniteError(
            f"tensor {self._tensor_plan.name!r} changed while it was being read; retry when it is fully written"
        )

    def _get_output_tensor(self, chunk: Region) -> QuantizedTensor:
        context = self._context
        spec = replace(self._writer.spec, shape=chunk.size, dtype=get_kernel_dtype(self._source.dtype))
        buffers = {
            name: context.buffers.get_buffer(name, buffer_spec.shape, buffer_spec.dtype, context.device)
            for name, buffer_spec in spec.get_buffer_specs().items()
        }
        return QuantizedTensor(**buffers, shape=spec.shape, scheme=spec.scheme, dtype=spec.dtype)
