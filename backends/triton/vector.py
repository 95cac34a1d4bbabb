"""Kernels for row-major tensors. A program holds CONFIG.tile_count tiles in registers, one per matrix row."""

import triton.language as tl

from quantmill.backends import constants
from quantmill.backends.triton.arithmetic import (
    MAGNITUDE_MASK,
    check_amax,
    choose_scale,
    decode_codes,
    decode_effective_scale,
    downcast_values,
    encode_words,
    from_bits,
    load_global_scale,
    to_bits,
    to_float32,
    upcast_values,
)
from quantmill.backends.triton.decorators import create_kernel_decorator, jit
from quantmill.backends.triton.search import find_best_scale

VECTOR_WIDTH = tl.constexpr(constants.VECTOR_WIDTH)
# Sizes are passed in vectors, so that Triton can infer alignment without recompiling for each shape.
_SIZES = [
    "row_count",
    "row_vectors",
    "block_rows",
    "block_vectors",
    "scale_cols",
    "block_count",
    "tiles_per_block",
    "has_precomputed_scales",
]
jit_kernel = create_kernel_decorator(_SIZES, ["scales", "scale_input", "global_scale"])


@jit
def get_program_blocks(
    tiles_per_block: tl.tensor, IS_SPLIT: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's block indices as a column, and the index of its tile within each block."""
    index = tl.program_id(0).to(tl.int64 if CONFIG.use_int64_indices else tl.int32)
    if CONFIG.kernel_name == "vector_amax":
        # Iterates in reverse, so that the start of the tensor is in the L2 cache for the following quantize kernel.
        index = tl.num_programs(0) - 1 - index
    tile_in_block = index * 0
    if IS_SPLIT:
        tile_in_block = index % tiles_per_block
        index = index // tiles_per_block
    return index * CONFIG.tile_count + tl.arange(0, CONFIG.tile_count)[:, None], tile_in_block


@jit
def compute_offsets(
    block: tl.tensor,
    tile_in_block: tl.tensor,
    item: tl.tensor,
    sizes: tl.tuple,
    ITEM_ELEMENTS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets and the bounds mask of the tiles' items, each of ITEM_ELEMENTS elements."""
    row_count, row_vectors, block_rows, block_vectors, scale_cols, block_count = sizes
    WIDTH: tl.constexpr = CONFIG.width // ITEM_ELEMENTS
    col_count = row_vectors.to(block.dtype) * (VECTOR_WIDTH // ITEM_ELEMENTS)
    block_cols = block_vectors.to(block.dtype) * (VECTOR_WIDTH // ITEM_ELEMENTS)
    col_in_block = tile_in_block * WIDTH + item % WIDTH
    mask = (block < block_count) & (col_in_block < block_cols)
    if CONFIG.flat:
        offsets = block * block_cols + col_in_block
        mask &= offsets < col_count
    else:
        row, col = block // scale_cols * block_rows + item // WIDTH, block % scale_cols * block_cols + col_in_block
        offsets = row * col_count + col
        mask &= (item // WIDTH < block_rows) & (row < row_count) & (col < col_count)
    return offsets, mask


@jit
def load_tiles(
    tensor: tl.tensor, block: tl.tensor, tile_in_block: tl.tensor, sizes: tl.tuple, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tiles' values in slices, and the float32 bits of each tile's amax, which propagate NaN and infinity.

    Loading by slice gives each thread several vectors of the same tile, so it computes only one scale.
    """
    TILE_ELEMENTS: tl.constexpr = CONFIG.height * CONFIG.width
    SLICES: tl.constexpr = min(
        CONFIG.tile_count * TILE_ELEMENTS // CONFIG.thread_count // 8, TILE_ELEMENTS * CONFIG.bits // 32
    )
    slices = ()  # type: tuple[tl.tensor, ...]
    amax = tl.full((CONFIG.tile_count, TILE_ELEMENTS // SLICES), 0, tl.int32)
    for start in tl.static_range(0, TILE_ELEMENTS, TILE_ELEMENTS // SLICES):
        offsets, mask = compute_offsets(
            block, tile_in_block, start + tl.arange(0, TILE_ELEMENTS // SLICES)[None, :], sizes, 1, CONFIG
        )
        values = upcast_values(tl.load(tensor + offsets, mask=mask, other=0), CONFIG)
        slices = slices + (values,)  # noqa: RUF005
        amax = tl.maximum(amax, to_bits(values) & MAGNITUDE_MASK)
    return slices, tl.max(amax, axis=1, keep_dims=True)


@jit
def encode_slices(
    slices: tl.tuple,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    scale: tl.tensor,
    code_format: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Encodes COUNT slices from FIRST and concatenates their words, so that the store fills whole sectors."""
    if COUNT == 1:
        words = encode_words(slices[FIRST], scale, code_format, CONFIG)
    else:
        left = encode_slices(slices, FIRST, COUNT // 2, scale, code_format, CONFIG)
        right = encode_slices(slices, FIRST + COUNT // 2, COUNT // 2, scale, code_format, CONFIG)
        words = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (CONFIG.tile_count, 2 * left.shape[1]))
    return words


@jit
def store_tiles(
    data: tl.tensor, scales: tl.tensor, slices: tl.tuple, scale_and_code: tl.tuple,
    block: tl.tensor, tile_in_block: tl.tensor, sizes: tl.tuple, code_format: tl.tuple, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    scale, code = scale_and_code
    tl.store(scales + block, code.to(scales.dtype.element_ty), mask=block < tl.where(tile_in_block == 0, sizes[5], 0))
    words = encode_slices(slices, 0, len(slices), scale, code_format, CONFIG)
    offsets, mask = compute_offsets(
        block, tile_in_block, tl.arange(0, words.shape[1])[None, :], sizes, 32 // CONFIG.bits, CONFIG
    )
    tl.store(data.to(tl.pointer_type(tl.int32)) + offsets, words, mask=mask)


@jit_kernel
def vector_amax(
    tensor: tl.tensor, block_amax: tl.tensor,
    row_count: tl.tensor, row_vectors: tl.tensor, block_rows: tl.tensor, block_vectors: tl.tensor,
    scale_cols: tl.tensor, block_count: tl.tensor, tiles_per_block: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    block, tile_in_block = get_program_blocks(tiles_per_block, True, CONFIG)
    sizes = (row_count, row_vectors, block_rows, block_vectors, scale_cols, block_count)
    _, amax = load_tiles(tensor, block, tile_in_block, sizes, CONFIG)
    if tiles_per_block == 1:
        tl.store(block_amax + block, amax, mask=block < block_count)
    else:
        tl.atomic_max(block_amax + block, amax, mask=block < block_count, sem="relaxed")


@jit_kernel
def vector_quantize(
    tensor: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, scale_input: tl.tensor,
    error_flag: tl.tensor, code_format: tl.tuple, scale_format: tl.tuple, amax_limit: tl.tensor,
    has_precomputed_scales: tl.tensor, row_count: tl.tensor, row_vectors: tl.tensor, block_rows: tl.tensor,
    block_vectors: tl.tensor, scale_cols: tl.tensor, block_count: tl.tensor, tiles_per_block: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    sizes = (row_count, row_vectors, block_rows, block_vectors, scale_cols, block_count)
    block, tile_in_block = get_program_blocks(tiles_per_block, CONFIG.has_scale_input, CONFIG)
    slices, source = load_tiles(tensor, block, tile_in_block, sizes, CONFIG)
    global_scale_value = load_global_scale(global_scale, CONFIG)
    check_amax(source, amax_limit, global_scale_value, error_flag)
    if CONFIG.has_scale_input:
        source = tl.load(scale_input + block, mask=block < block_count, other=0)
    scale, code = choose_scale(source, has_precomputed_scales, global_scale_value, code_format, scale_format, CONFIG)
    store_tiles(data, scales, slices, (scale, code), block, tile_in_block, sizes, code_format, CONFIG)


@jit_kernel
def vector_search(
    tensor: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, importance: tl.tensor,
    error_flag: tl.tensor, code_format: tl.tuple, scale_format: tl.tuple, search_format: tl.tuple,
    amax_limit: tl.tensor, row_count: tl.tensor, row_vectors: tl.tensor, block_rows: tl.tensor,
    block_vectors: tl.tensor, scale_cols: tl.tensor, block_count: tl.tensor, tiles_per_block: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    sizes = (row_count, row_vectors, block_rows, block_vectors, scale_cols, block_count)
    block, tile_in_block = get_program_blocks(tiles_per_block, False, CONFIG)
    slices, amax = load_tiles(tensor, block, tile_in_block, sizes, CONFIG)
    global_scale_value = load_global_scale(global_scale, CONFIG)
    check_amax(amax, amax_limit, global_scale_value, error_flag)
    LENGTH: tl.constexpr = CONFIG.height * CONFIG.width // len(slices)
    importance_slices = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, CONFIG.height * CONFIG.width, LENGTH):
        if CONFIG.weighted:
            # If a slice consists of full tile rows, all slices load the same importance values.
            col_in_block = (start % CONFIG.width + tl.arange(0, LENGTH)[None, :]) % CONFIG.width
            col = block % scale_cols * block_vectors * VECTOR_WIDTH + col_in_block
            slice_importance = from_bits(tl.load(importance + col, mask=col < row_vectors * VECTOR_WIDTH, other=0))
        else:
            slice_importance = to_float32(search_format.fixed_point_scale)
        importance_slices = importance_slices + (slice_importance,)  # noqa: RUF005
    scale, code = find_best_scale(
        slices, importance_slices, amax, search_format, global_scale_value, code_format, scale_format, CONFIG
    )
    store_tiles(data, scales, slices, (scale, code), block, tile_in_block, sizes, code_format, CONFIG)


@jit_kernel
def vector_dequantize(
    tensor: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, code_format: tl.tuple,
    scale_format: tl.tuple, row_count: tl.tensor, row_vectors: tl.tensor, block_rows: tl.tensor,
    block_vectors: tl.tensor, scale_cols: tl.tensor, block_count: tl.tensor, tiles_per_block: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    sizes = (row_count, row_vectors, block_rows, block_vectors, scale_cols, block_count)
    block, tile_in_block = get_program_blocks(tiles_per_block, CONFIG.tile_count == 1, CONFIG)
    word_indices = tl.arange(0, CONFIG.height * CONFIG.width * CONFIG.bits // 32)[None, :]
    offsets, mask = compute_offsets(block, tile_in_block, word_indices, sizes, 32 // CONFIG.bits, CONFIG)
    words = tl.load(data.to(tl.pointer_type(tl.int32)) + offsets, mask=mask, other=0)
    scale = decode_effective_scale(
        tl.load(scales + block, mask=block < block_count, other=0), global_scale, scale_format, CONFIG
    )
    values = decode_codes(words[:, :, None], tl.arange(0, 32 // CONFIG.bits)[None, None, :], code_format, CONFIG)
    offsets, mask = compute_offsets(
        block, tile_in_block, tl.arange(0, CONFIG.height * CONFIG.width)[None, :], sizes, 1, CONFIG
    )
    values = tl.reshape(values, (CONFIG.tile_count, CONFIG.height * CONFIG.width)) * scale
    tl.store(tensor + offsets, downcast_values(values, CONFIG), mask=mask)
