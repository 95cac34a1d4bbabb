"""The `tl.dot` matmul. A program processes CONFIG.tile_count weight rows, CONFIG.height tokens and one split of K."""

import triton.language as tl

from quantmill.backends.triton import tilings
from quantmill.backends.triton.arithmetic import (
    decode_codes,
    decode_scale,
    load_global_scale,
    round_to_dtype,
    to_bits,
    upcast_values,
)
from quantmill.backends.triton.decorators import IS_INTERPRETED, create_kernel_decorator, get_loop_bound, jit
from quantmill.backends.triton.reduce import store_outputs

STEP_CODES = tl.constexpr(tilings.STEP_CODES)
_SIZES = [
    "row_count",
    "token_count",
    "split_count",
    "bias_size",
    "block_rows",
    "block_shift",
    "scale_cols",
    "row_code_vectors",
    "steps_per_split",
]
jit_kernel = create_kernel_decorator(_SIZES, ["scales", "global_scale", "bias"])


@jit
def to_operand(raw: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The interpreter has no bfloat16 arithmetic, so it uses float32, which gives the same products."""
    if IS_INTERPRETED:
        operand = upcast_values(raw, CONFIG)
    else:
        operand = raw.to(tl.bfloat16 if CONFIG.dtype == "bf16" else tl.float16, bitcast=True)
    return operand


@jit
def round_operand(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if IS_INTERPRETED:
        operand = upcast_values(round_to_dtype(values, CONFIG), CONFIG)
    else:
        operand = values.to(tl.bfloat16 if CONFIG.dtype == "bf16" else tl.float16)
    return operand


@jit
def decode_bytes(packed: tl.tensor, code_format: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """A byte's codes are adjacent in one thread's operand, so `tl.join` moves no data between threads."""
    words = packed.to(tl.int32)
    if CONFIG.bits == 8:
        values = decode_codes(words, 0, code_format, CONFIG)
    elif CONFIG.bits == 4:
        values = tl.join(decode_codes(words, 0, code_format, CONFIG), decode_codes(words, 1, code_format, CONFIG))
    else:
        even = tl.join(decode_codes(words, 0, code_format, CONFIG), decode_codes(words, 2, code_format, CONFIG))
        values = tl.join(
            even, tl.join(decode_codes(words, 1, code_format, CONFIG), decode_codes(words, 3, code_format, CONFIG))
        )
    return tl.reshape(values, (packed.shape[0], STEP_CODES))


@jit_kernel
def gemm(
    tensor: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor,
    partial_sums: tl.tensor, bias: tl.tensor, out: tl.tensor, code_format: tl.tuple, scale_format: tl.tuple,
    row_count: tl.tensor, token_count: tl.tensor, split_count: tl.tensor, bias_size: tl.tensor,
    block_rows: tl.tensor, block_shift: tl.tensor, scale_cols: tl.tensor,
    row_code_vectors: tl.tensor, steps_per_split: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    STEP_BYTES: tl.constexpr = STEP_CODES * CONFIG.bits // 8
    WIDTH: tl.constexpr = CONFIG.width
    index = tl.program_id(0).to(tl.int64 if CONFIG.use_int64_indices else tl.int32)
    # Programs that read the same weights have adjacent ids, so that all but the first hit the L2 cache.
    token_tiles, row_tiles = tl.cdiv(token_count, CONFIG.height), tl.cdiv(row_count, CONFIG.tile_count)
    token = index % token_tiles * CONFIG.height + tl.arange(0, CONFIG.height)[None, :]
    row = index // token_tiles % row_tiles * CONFIG.tile_count + tl.arange(0, CONFIG.tile_count)[:, None]
    split = index // token_tiles // row_tiles
    # Out-of-bounds rows and tokens are clamped to the last one, and are not stored.
    loaded_row, row_bytes = tl.minimum(row, row_count - 1), row_code_vectors.to(index.dtype) * 16
    col_count = row_bytes * (8 // CONFIG.bits)
    weight_rows = data.to(tl.pointer_type(tl.uint8)) + loaded_row * row_bytes
    token_rows = tensor + tl.minimum(token, token_count - 1) * col_count
    scale_rows = scales + loaded_row // block_rows * scale_cols
    first_step = split * steps_per_split
    accumulator = tl.full((CONFIG.tile_count, CONFIG.height), 0.0, tl.float32)
    for step in range(get_loop_bound(tl.minimum(steps_per_split, tl.cdiv(col_count, STEP_CODES) - first_step))):
        first_col = (first_step + step) * STEP_CODES
        byte = (first_step + step) * STEP_BYTES + tl.arange(0, STEP_BYTES)[None, :]
        values = decode_bytes(tl.load(weight_rows + byte, mask=byte < row_bytes, other=0), code_format, CONFIG)
        col = first_col + tl.arange(0, STEP_CODES)[:, None]
        x = to_operand(tl.load(token_rows + col, mask=col < col_count, other=0), CONFIG)
        if WIDTH == 0:
            accumulator = tl.dot(round_operand(values, CONFIG), x, accumulator)
        elif WIDTH == STEP_CODES:
            scale = decode_scale(tl.load(scale_rows + (first_col >> block_shift)), scale_format)
            accumulator += tl.dot(round_operand(values, CONFIG), x) * scale
        else:
            block = (first_step + step) * (STEP_CODES // WIDTH) + tl.arange(0, STEP_CODES // WIDTH)[None, :]
            scale = decode_scale(tl.load(scale_rows + block, mask=block < scale_cols, other=0), scale_format)
            values *= tl.reshape(
                tl.broadcast_to(scale[:, :, None], (CONFIG.tile_count, STEP_CODES // WIDTH, WIDTH)),
                (CONFIG.tile_count, STEP_CODES),
            )
            weights = round_operand(values, CONFIG)
            accumulator = tl.dot(weights, x, accumulator)
            if CONFIG.splits_weights:
                accumulator = tl.dot(round_operand(values - weights.to(tl.float32), CONFIG), x, accumulator)
    if WIDTH == 0:
        accumulator *= decode_scale(tl.load(scale_rows), scale_format)
    accumulator *= load_global_scale(global_scale, CONFIG)
    offsets, mask = token * row_count + row, (token < token_count) & (row < row_count)
    if split_count == 1:
        store_outputs(accumulator, offsets, row, mask, (out, bias, bias_size, row_count), CONFIG)
    else:
        tl.store(partial_sums + split * token_count * row_count + offsets, to_bits(accumulator), mask=mask)
