"""Builds a transformers model from a source, with `QuantizedLinear` layers for its quantized weights."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantmill.backends.memory import allocate_tensor
from quantmill.checkpoint.architectures.experts import find_fused_experts
from quantmill.checkpoint.architectures.families import get_model_family
from quantmill.checkpoint.modeling.module_replacement import build_model
from quantmill.checkpoint.modeling.packed_experts import PackedExperts, WeightPlaceholder
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.chunking import get_full_region
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor, StoredTensor
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.formats.errors import CheckpointError
from quantmill.ops.module import QuantizedLinear
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.devices import CPU


def build_packed_model(source: Source, dtype: torch.dtype, backend: str | None = None) -> Any:
    """Builds the model on the CPU. Quantized tensors stay packed."""
    tensors: dict[str, Tensor | WeightPlaceholder | PackedExperts] = {}
    transposed_experts = {
        name
        for name, experts in find_fused_experts(source.tensors).items()
        if experts.input_axis_first and get_model_family(source.config).multiplies_experts_individually
    }
    with ReadContext(CPU, backend) as context:

        def read_buffer(stored: StoredTensor) -> Tensor:
            target = allocate_tensor(stored.shape, stored.dtype, CPU)
            return context.files.read_region(stored, get_full_region(stored.shape), target)

        for name, stored in source.tensors.items():
            if isinstance(stored, StoredTensor):
                tensors[name] = read_buffer(stored)
            elif not isinstance(stored, StoredQuantizedTensor):
                tensors[name] = values = allocate_tensor(stored.shape, stored.dtype, CPU)
                for chunk in stored.iter_chunks(context, stored.is_transposed):
                    values[chunk.get_slices()] = context.read_values(stored, chunk)
            else:
                buffers = {field: read_buffer(buffer) for field, buffer in stored.buffers.items()}
                quantized = stored.decode_buffers(buffers, stored.shape, stored.dtype)
                tensors[name] = _wrap_quantized_tensor(name, quantized, backend, name in transposed_experts)
    return build_model(source, tensors, dtype)


def _wrap_quantized_tensor(
    name: str, q: QuantizedTensor, backend: str | None, input_axis_first: bool
) -> WeightPlaceholder | PackedExperts:
    if len(q.shape) == 2:
        return _build_placeholder(q, backend)
    if input_axis_first:
        q = q.transpose(1, 2)
    # Other experts with `in_features` first use a batched matmul, which requires unquantized weights.
    block = q.scheme.block or ()
    if len(q.shape) != 3 or q.scheme.packed_dim or block[:-2] not in ((), (1,)):
        raise CheckpointError(
            f"tensor {name!r} of shape {tuple(q.shape)} cannot stay packed; run `quantmill dequantize`"
        )
    slices = zip(q.data, q.scales.expand(len(q.data), -1, -1), strict=True)
    scheme = replace(q.scheme, block=block[-2:] or None)
    matrices = (replace(q, data=data, scales=scales, shape=q.shape[1:], scheme=scheme) for data, scales in slices)
    return PackedExperts([[_build_placeholder(matrix, backend)] for matrix in matrices], input_axis_first)


def _build_placeholder(q: QuantizedTensor, backend: str | None) -> WeightPlaceholder:
    def build_layer(bias: Tensor | None, input_axis_first: bool) -> QuantizedLinear:
        return QuantizedLinear(q.transpose(0, 1) if input_axis_first else q, bias, backend)

    return WeightPlaceholder(tuple(q.shape), build_layer)
