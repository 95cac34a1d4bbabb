"""Kernels that reduce the partial results of many programs."""

import triton.language as tl

from quantmill.backends.triton.arithmetic import from_bits, round_to_dtype, to_bits, to_float32, upcast_values
from quantmill.backends.triton.decorators import create_kernel_decorator, jit
from quantmill.formats import floats

F32_MIN_NORMAL = tl.constexpr(floats.F32_MIN_NORMAL)
jit_kernel = create_kernel_decorator(
    ["row_count", "token_count", "split_count", "bias_size", "amax_count"], ["bias", "global_scale"]
)


@jit
def store_outputs(
    sums: tl.tensor, offsets: tl.tensor, row: tl.tensor, mask: tl.tensor, result: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """Adds the bias of `row` to `sums`, and stores the rounded result in `out`."""
    out, bias, bias_size, row_count = result
    if bias_size == 4:
        sums += from_bits(tl.load(bias.to(tl.pointer_type(tl.int32)) + row, mask=row < row_count, other=0))
    if bias_size == 2:
        sums += upcast_values(tl.load(bias.to(out.dtype) + row, mask=row < row_count, other=0), CONFIG)
    tl.store(out + offsets, round_to_dtype(sums, CONFIG), mask=mask)


@jit_kernel
def reduce_partial_sums(
    partial_sums: tl.tensor, bias: tl.tensor, out: tl.tensor,
    row_count: tl.tensor, token_count: tl.tensor, split_count: tl.tensor, bias_size: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Sums in a fixed order, so the result is deterministic."""
    index = tl.program_id(0).to(tl.int64 if CONFIG.use_int64_indices else tl.int32)
    offsets = index * CONFIG.thread_count + tl.arange(0, CONFIG.thread_count)
    output_count = token_count.to(offsets.dtype) * row_count
    mask, accumulator, split = offsets < output_count, tl.full((CONFIG.thread_count,), 0.0, tl.float32), split_count * 0
    while split < split_count:
        accumulator += from_bits(tl.load(partial_sums + split * output_count + offsets, mask=mask, other=0))
        split += 1
    store_outputs(accumulator, offsets, offsets % row_count, mask, (out, bias, bias_size, row_count), CONFIG)


@jit_kernel
def reduce_global_scale(
    block_amax: tl.tensor, global_scale: tl.tensor,
    amax_count: tl.tensor, half_range: tl.tensor, max_scale: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, CONFIG.thread_count)
    amax, start = lanes * 0, amax_count * 0
    while start < amax_count:
        amax = tl.maximum(amax, tl.load(block_amax + start + lanes, mask=start + lanes < amax_count, other=0))
        start += CONFIG.thread_count
    raw_scale = tl.div_rn(tl.div_rn(from_bits(tl.max(amax)), to_float32(half_range)), to_float32(max_scale))
    tl.store(global_scale, to_bits(tl.maximum(raw_scale, to_float32(F32_MIN_NORMAL))))
