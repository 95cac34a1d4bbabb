"""Kernels for matrix views. A program processes one square tile, with the packed axis as its columns."""

import triton.language as tl

from quantmill.backends import constants
from quantmill.backends.triton.arithmetic import (
    MAGNITUDE_MASK,
    check_amax,
    choose_scale,
    decode_codes,
    decode_effective_scale,
    downcast_values,
    encode_values,
    encode_words,
    group_columns,
    load_global_scale,
    pack_codes,
    to_bits,
    upcast_values,
)
from quantmill.backends.triton.decorators import create_kernel_decorator, jit
from quantmill.backends.triton.vector import VECTOR_WIDTH

TILE_EDGE = tl.constexpr(constants.TILE_EDGE)
DATA_ALIGNMENT = tl.constexpr(constants.DATA_ALIGNMENT)
_STRIDES = [f"{buffer}_{axis}_stride" for buffer in ("scale", "scale_input") for axis in ("batch", "row", "col")]
_SIZES = ["row_vectors", "tensor_batch_stride", "tensor_row_stride", "data_batch_stride", "data_leading_stride"]
jit_kernel = create_kernel_decorator(
    ["row_count", "block_rows", "block_cols", "has_precomputed_scales", *_SIZES, *_STRIDES],
    ["scales", "scale_input", "global_scale"],
)


@jit
def locate_tile(row_count: tl.tensor, row_vectors: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the tile's batch, row and column indices, and the matrix's row and column counts."""
    index = tl.program_id(0).to(tl.int64 if CONFIG.use_int64_indices else tl.int32)
    col_count = row_vectors.to(index.dtype) * VECTOR_WIDTH
    if CONFIG.packed_rows or CONFIG.transposed_data:
        # The value is unchanged, but Triton can now infer its divisibility.
        row_count = row_count // VECTOR_WIDTH * VECTOR_WIDTH
    col_tile_count, row_tile_count = tl.cdiv(col_count, TILE_EDGE), tl.cdiv(row_count, TILE_EDGE)
    batch, tile_row = index // col_tile_count // row_tile_count, index // col_tile_count % row_tile_count
    return batch, tile_row, index % col_tile_count, row_count, col_count


@jit
def get_coordinates(
    tile: tl.tuple, outer: tl.tensor, packed: tl.tensor, OUTER: tl.constexpr, PACKED: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the row indices, column indices and bounds mask of a tile's items of OUTER by PACKED elements."""
    _, tile_row, tile_col, row_count, col_count = tile
    if CONFIG.packed_rows:
        row, col = tile_row * (TILE_EDGE // PACKED) + packed, tile_col * (TILE_EDGE // OUTER) + outer
        mask = (row < tl.cdiv(row_count, PACKED)) & (col < tl.cdiv(col_count, OUTER))
    else:
        row, col = tile_row * (TILE_EDGE // OUTER) + outer, tile_col * (TILE_EDGE // PACKED) + packed
        mask = (row < tl.cdiv(row_count, OUTER)) & (col < tl.cdiv(col_count, PACKED))
    return row, col, mask


@jit
def locate_elements(
    tensor: tl.tensor, tile: tl.tuple, strides: tl.tuple, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    batch, tile_row, tile_col, row_count, col_count = tile
    outer, packed = tl.arange(0, TILE_EDGE)[:, None], tl.arange(0, TILE_EDGE)[None, :]
    row = tile_row * TILE_EDGE + (packed if CONFIG.packed_rows else outer)
    col = tile_col * TILE_EDGE + (outer if CONFIG.packed_rows else packed)
    elements = tensor + ((batch * strides[0] + row * strides[1]) * VECTOR_WIDTH + col)
    return elements, (row < row_count) & (col < col_count)


@jit
def locate_words(
    data: tl.tensor, tile: tl.tuple, strides: tl.tuple, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """If `data` is contiguous along the packed axis, it is accessed as 32-bit words regardless of its dtype."""
    IS_PARALLEL: tl.constexpr = CONFIG.packed_rows == CONFIG.transposed_data
    WORD_CODES: tl.constexpr = 32 // CONFIG.bits if IS_PARALLEL else CONFIG.codes_per_word
    batch, tile_row, tile_col, row_count, col_count = tile
    outer, word = tl.arange(0, TILE_EDGE)[:, None], tl.arange(0, TILE_EDGE // WORD_CODES)[None, :]
    outer += (tile_col if CONFIG.packed_rows else tile_row) * TILE_EDGE
    word += (tile_row if CONFIG.packed_rows else tile_col) * (TILE_EDGE // WORD_CODES)
    word_count = (row_count if CONFIG.packed_rows else col_count) // VECTOR_WIDTH * (VECTOR_WIDTH // WORD_CODES)
    mask = (outer < (col_count if CONFIG.packed_rows else row_count)) & (word < word_count)
    if IS_PARALLEL:
        words = data.to(tl.pointer_type(tl.int32)) + (
            (batch * strides[0] + outer * strides[1]) * (DATA_ALIGNMENT // 4) + word
        )
    else:
        ALIGNMENT_WORDS: tl.constexpr = DATA_ALIGNMENT * 8 // (WORD_CODES * CONFIG.bits)
        # Here the strides are multiples of 16 bytes.
        words = data + ((batch * strides[0] + word * strides[1]) // 2 * (2 * ALIGNMENT_WORDS) + outer)
    return words, mask


@jit
def locate_blocks(tile: tl.tuple, extents: tl.tuple, CONFIG: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each block that intersects the tile, returns its row, column, bounds mask, and whether it starts here."""
    OUTER: tl.constexpr = CONFIG.width if CONFIG.packed_rows else CONFIG.height
    PACKED: tl.constexpr = CONFIG.height if CONFIG.packed_rows else CONFIG.width
    outer, packed = tl.arange(0, TILE_EDGE // OUTER)[:, None], tl.arange(0, TILE_EDGE // PACKED)[None, :]
    row, col, mask = get_coordinates(tile, outer, packed, OUTER, PACKED, CONFIG)
    is_block_start = mask
    if CONFIG.height == TILE_EDGE:
        is_block_start &= row * TILE_EDGE % extents[0] == 0
        row = row * TILE_EDGE // extents[0]
    if CONFIG.width == TILE_EDGE:
        is_block_start &= col * TILE_EDGE % extents[1] == 0
        col = col * TILE_EDGE // extents[1]
    return row, col, mask, is_block_start


@jit
def compute_block_amax(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns float32 bits. The integer maximum also propagates NaN and infinity."""
    OUTER: tl.constexpr = CONFIG.width if CONFIG.packed_rows else CONFIG.height
    PACKED: tl.constexpr = CONFIG.height if CONFIG.packed_rows else CONFIG.width
    blocks = tl.reshape(to_bits(values) & MAGNITUDE_MASK, (TILE_EDGE // OUTER, OUTER, TILE_EDGE // PACKED, PACKED))
    return tl.max(tl.max(blocks, axis=3), axis=1)


@jit
def expand_blocks(per_block: tl.tensor) -> tl.tensor:
    """Returns one value per element, or a row or column that broadcasts to the tile."""
    BLOCK_ROWS: tl.constexpr = per_block.shape[0]
    BLOCK_COLS: tl.constexpr = per_block.shape[1]
    if (BLOCK_ROWS == 1 or BLOCK_ROWS == TILE_EDGE) and (BLOCK_COLS == 1 or BLOCK_COLS == TILE_EDGE):
        expanded = per_block
    else:
        blocks = tl.broadcast_to(
            per_block[:, None, :, None], (BLOCK_ROWS, TILE_EDGE // BLOCK_ROWS, BLOCK_COLS, TILE_EDGE // BLOCK_COLS)
        )
        expanded = tl.reshape(blocks, (TILE_EDGE, TILE_EDGE))
    return expanded


@jit_kernel
def tiled_amax(
    tensor: tl.tensor, block_amax: tl.tensor,
    row_count: tl.tensor, row_vectors: tl.tensor, tensor_batch_stride: tl.tensor, tensor_row_stride: tl.tensor,
    block_rows: tl.tensor, block_cols: tl.tensor,
    scale_batch_stride: tl.tensor, scale_row_stride: tl.tensor, scale_col_stride: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate_tile(row_count, row_vectors, CONFIG)
    elements, element_mask = locate_elements(tensor, tile, (tensor_batch_stride, tensor_row_stride), CONFIG)
    amax = compute_block_amax(upcast_values(tl.load(elements, mask=element_mask, other=0), CONFIG), CONFIG)
    row, col, mask, _ = locate_blocks(tile, (block_rows, block_cols), CONFIG)
    offsets = tile[0] * scale_batch_stride + row * scale_row_stride + col * scale_col_stride
    tl.atomic_max(block_amax + offsets, amax, mask=mask, sem="relaxed")


@jit_kernel
def tiled_quantize(
    tensor: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, scale_input: tl.tensor,
    error_flag: tl.tensor, code_format: tl.tuple, scale_format: tl.tuple, amax_limit: tl.tensor,
    has_precomputed_scales: tl.tensor, row_count: tl.tensor, row_vectors: tl.tensor, tensor_batch_stride: tl.tensor,
    tensor_row_stride: tl.tensor, block_rows: tl.tensor, block_cols: tl.tensor, scale_batch_stride: tl.tensor,
    scale_row_stride: tl.tensor, scale_col_stride: tl.tensor, scale_input_batch_stride: tl.tensor,
    scale_input_row_stride: tl.tensor, scale_input_col_stride: tl.tensor, data_batch_stride: tl.tensor,
    data_leading_stride: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    tile, global_scale_value = locate_tile(row_count, row_vectors, CONFIG), load_global_scale(global_scale, CONFIG)
    elements, element_mask = locate_elements(tensor, tile, (tensor_batch_stride, tensor_row_stride), CONFIG)
    values = upcast_values(tl.load(elements, mask=element_mask, other=0), CONFIG)
    source = compute_block_amax(values, CONFIG)
    check_amax(source, amax_limit, global_scale_value, error_flag)
    row, col, mask, is_block_start = locate_blocks(tile, (block_rows, block_cols), CONFIG)
    if CONFIG.has_scale_input:
        offsets = tile[0] * scale_input_batch_stride + row * scale_input_row_stride + col * scale_input_col_stride
        source = tl.load(scale_input + offsets, mask=mask, other=0)
    scale, code = choose_scale(source, has_precomputed_scales, global_scale_value, code_format, scale_format, CONFIG)
    offsets = tile[0] * scale_batch_stride + row * scale_row_stride + col * scale_col_stride
    tl.store(scales + offsets, code.to(scales.dtype.element_ty), mask=is_block_start)
    words, word_mask = locate_words(data, tile, (data_batch_stride, data_leading_stride), CONFIG)
    if words.dtype.element_ty == tl.int32:
        packed = encode_words(values, expand_blocks(scale), code_format, CONFIG)
    else:
        codes = encode_values(values, expand_blocks(scale), code_format, CONFIG)
        packed = pack_codes(group_columns(codes, CONFIG.codes_per_word), CONFIG.bits).to(tl.uint8)
    tl.store(words, packed, mask=word_mask)


@jit_kernel
def tiled_dequantize(
    tensor: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, code_format: tl.tuple,
    scale_format: tl.tuple, row_count: tl.tensor, row_vectors: tl.tensor, tensor_batch_stride: tl.tensor,
    tensor_row_stride: tl.tensor, block_rows: tl.tensor, block_cols: tl.tensor, scale_batch_stride: tl.tensor,
    scale_row_stride: tl.tensor, scale_col_stride: tl.tensor, data_batch_stride: tl.tensor,
    data_leading_stride: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate_tile(row_count, row_vectors, CONFIG)
    words, word_mask = locate_words(data, tile, (data_batch_stride, data_leading_stride), CONFIG)
    packed = tl.load(words, mask=word_mask, other=0).to(tl.int32)
    row, col, mask, _ = locate_blocks(tile, (block_rows, block_cols), CONFIG)
    offsets = tile[0] * scale_batch_stride + row * scale_row_stride + col * scale_col_stride
    scale = decode_effective_scale(tl.load(scales + offsets, mask=mask, other=0), global_scale, scale_format, CONFIG)
    values = decode_codes(
        packed[:, :, None], tl.arange(0, TILE_EDGE // packed.shape[1])[None, None, :], code_format, CONFIG
    )
    elements, element_mask = locate_elements(tensor, tile, (tensor_batch_stride, tensor_row_stride), CONFIG)
    values = tl.reshape(values, (TILE_EDGE, TILE_EDGE)) * expand_blocks(scale)
    tl.store(elements, downcast_values(values, CONFIG), mask=element_mask)


@jit_kernel
def tiled_repack(
    source_data: tl.tensor, data: tl.tensor, row_count: tl.tensor, row_vectors: tl.tensor, data_batch_stride: tl.tensor,
    data_leading_stride: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    WORD_CODES: tl.constexpr = 32 // CONFIG.bits
    tile = locate_tile(row_count, row_vectors, CONFIG)
    words, word_mask = locate_words(source_data, tile, (data_batch_stride, data_leading_stride), CONFIG)
    packed = tl.load(words, mask=word_mask, other=0).to(tl.int32)
    shifts = tl.arange(0, TILE_EDGE // packed.shape[1])[None, None, :] * CONFIG.bits
    code = tl.reshape((packed[:, :, None] >> shifts) & ((1 << CONFIG.bits) - 1), (TILE_EDGE, TILE_EDGE))
    if CONFIG.packed_rows:
        code = tl.trans(code)
    batch, tile_row, tile_col, row_count, _ = tile
    row = tile_row * TILE_EDGE + tl.arange(0, TILE_EDGE)[:, None]
    row_words = row_vectors.to(batch.dtype) * (VECTOR_WIDTH // WORD_CODES)
    word = tile_col * (TILE_EDGE // WORD_CODES) + tl.arange(0, TILE_EDGE // WORD_CODES)[None, :]
    target = data.to(tl.pointer_type(tl.int32)) + ((batch * row_count + row) * row_words + word)
    tl.store(
        target, pack_codes(group_columns(code, WORD_CODES), CONFIG.bits), mask=(row < row_count) & (word < row_words)
    )
