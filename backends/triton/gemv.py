"""The matmul for up to CONFIG.height tokens. A program processes CONFIG.tile_count weight rows and one split of K."""

import triton.language as tl

from quantmill.backends.triton.arithmetic import decode_codes, decode_effective_scale, to_bits, upcast_values
from quantmill.backends.triton.decorators import create_kernel_decorator
from quantmill.backends.triton.reduce import store_outputs
from quantmill.backends.triton.vector import VECTOR_WIDTH

_SIZES = ["row_count", "token_count", "split_count", "bias_size", "row_vectors", "split_k_vectors", "row_group_count"]
jit_kernel = create_kernel_decorator(
    [*_SIZES, "block_rows", "block_shift", "scale_cols"], ["scales", "global_scale", "bias"]
)


@jit_kernel
def gemv(
    tensor: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, partial_sums: tl.tensor,
    bias: tl.tensor, out: tl.tensor, code_format: tl.tuple, scale_format: tl.tuple, bias_size: tl.tensor,
    row_count: tl.tensor, token_count: tl.tensor, split_count: tl.tensor, row_group_count: tl.tensor,
    row_vectors: tl.tensor, split_k_vectors: tl.tensor, block_rows: tl.tensor, block_shift: tl.tensor,
    scale_cols: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    WORD_CODES: tl.constexpr = 32 // CONFIG.bits
    LANES: tl.constexpr = CONFIG.thread_count
    # Triton 3.6 and 3.7 do not accept a field of CONFIG as a constexpr.
    HEIGHT: tl.constexpr = CONFIG.height
    index = tl.program_id(0).to(tl.int64 if CONFIG.use_int64_indices else tl.int32)
    row, split = index % row_group_count * CONFIG.tile_count + tl.arange(0, CONFIG.tile_count), index // row_group_count
    # Out-of-bounds rows are clamped to the last row.
    loaded_row = tl.minimum(row, row_count - 1)[:, None]
    # Columns are counted in fragments of CONFIG.width codes, one per lane, so that Triton can infer their alignment.
    row_fragments = row_vectors.to(index.dtype) * VECTOR_WIDTH // CONFIG.width
    split_fragments = split_k_vectors.to(index.dtype) * VECTOR_WIDTH // CONFIG.width
    fragment, end = split * split_fragments, tl.minimum((split + 1) * split_fragments, row_fragments)
    word_pointers = data.to(tl.pointer_type(tl.int32)) + loaded_row * row_fragments * (CONFIG.width // WORD_CODES)
    scale_pointers = scales + loaded_row // block_rows * scale_cols
    accumulators = (tl.full((CONFIG.tile_count, LANES), 0.0, tl.float32),) * HEIGHT
    while fragment < end:
        word = fragment * (CONFIG.width // WORD_CODES) + tl.arange(0, LANES * CONFIG.width // WORD_CODES)[None, :]
        words = tl.load(word_pointers + word, mask=word < end * (CONFIG.width // WORD_CODES), other=0)
        lane = fragment + tl.arange(0, LANES)[None, :]
        raw = tl.load(scale_pointers + ((lane * CONFIG.width) >> block_shift), mask=lane < end, other=0)
        values = decode_codes(words[:, :, None], tl.arange(0, WORD_CODES)[None, None, :], code_format, CONFIG)
        weights = (
            tl.reshape(values, (CONFIG.tile_count, LANES, CONFIG.width))
            * decode_effective_scale(raw, global_scale, scale_format, CONFIG)[:, :, None]
        )
        col = fragment * CONFIG.width + tl.arange(0, LANES * CONFIG.width)
        updated = ()  # type: tuple[tl.tensor, ...]
        for token in tl.static_range(HEIGHT):
            x = tl.load(
                tensor + tl.minimum(token, token_count - 1) * row_fragments * CONFIG.width + col,
                mask=col < end * CONFIG.width,
                other=0,
            )
            products = weights * tl.reshape(upcast_values(x, CONFIG), (1, LANES, CONFIG.width))
            updated = updated + (accumulators[token] + tl.sum(products, axis=2),)  # noqa: RUF005
        accumulators = updated
        fragment += LANES
    for token in tl.static_range(HEIGHT):
        accumulator, offsets = tl.sum(accumulators[token], axis=1), token * row_count.to(index.dtype) + row
        mask = row < tl.where(token < token_count, row_count, 0)
        if split_count == 1:
            store_outputs(accumulator, offsets, row, mask, (out, bias, bias_size, row_count), CONFIG)
        else:
            tl.store(partial_sums + split * token_count * row_count + offsets, to_bits(accumulator), mask=mask)
