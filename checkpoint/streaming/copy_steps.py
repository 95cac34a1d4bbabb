"""Steps that read a tensor in chunks to compute its amax, and optionally write it unquantized."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from quantmill.backends.memory import allocate_tensor
from quantmill.checkpoint.plan import TensorPlan
from quantmill.checkpoint.storage.chunking import Region
from quantmill.checkpoint.storage.stored_tensors import StoredTensor
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.checkpoint.streaming.task_context import Step, StepResult, compute_finite_amax, convert_values
from quantmill.ops.inputs import is_quantizable
from quantmill.registry.devices import CPU


def iter_copy_steps(
    context: ReadContext, tensor_plan: TensorPlan, target: StoredTensor | None = None
) -> Iterator[Step]:
    chunks = tensor_plan.source.iter_chunks(context, tensor_plan.source.is_transposed)
    return (partial(_copy_chunk, context, tensor_plan, chunk, target) for chunk in chunks)


def read_finite_tensor(context: ReadContext, tensor_plan: TensorPlan) -> Tensor:
    """Returns the entire tensor on the CPU. Raises for a NaN or infinity if the plan requires finite values."""
    reader = tensor_plan.source
    tensor = allocate_tensor(reader.shape, reader.dtype, CPU)
    for chunk in reader.iter_chunks(context, reader.is_transposed):
        values = context.read_values(reader, chunk)
        if tensor_plan.must_be_finite and is_quantizable(values.dtype):
            compute_finite_amax(tensor_plan.name, values, chunk)
        tensor[chunk.get_slices()] = values
    return tensor


def _copy_chunk(
    context: ReadContext, tensor_plan: TensorPlan, chunk: Region, target: StoredTensor | None
) -> StepResult:
    source = tensor_plan.source
    read_dtype = target.dtype if target else source.dtype
    # Dequantization saturates, which would hide an overflow.
    if read_dtype == torch.float16 != source.dtype:
        read_dtype = torch.float32
    values = context.read_values(source, chunk, read_dtype)
    is_checked = tensor_plan.must_be_finite and is_quantizable(values.dtype)
    amax = compute_finite_amax(tensor_plan.name, values, chunk) if is_checked else 0.0
    if target:
        if values.dtype != target.dtype:
            values = convert_values(tensor_plan.name, values, target.dtype)
        context.files.write_region(target, chunk, values)
    return StepResult(tensor_plan.name, chunk.element_count, amax)
