"""Kernels for arbitrary layouts. A program processes CONFIG.tile_count words, one per row; see `plan_strided`."""

import triton.language as tl

from quantmill.backends.triton.arithmetic import (
    MAGNITUDE_MASK,
    check_amax,
    choose_scale,
    decode_codes,
    decode_effective_scale,
    downcast_values,
    encode_values,
    from_bits,
    load_global_scale,
    pack_codes,
    to_bits,
    to_float32,
    upcast_values,
)
from quantmill.backends.triton.decorators import create_kernel_decorator, jit
from quantmill.backends.triton.search import compute_error_terms

_SIZES = [
    "rank",
    "word_count",
    "packed_length",
    "packed_extent",
    "tensor_stride",
    "scale_stride",
    "contiguous_scale_stride",
    "has_precomputed_scales",
]
_BUFFERS = ["tensor", "data", "scales", "scale_input", "source_data", "global_scale"]
jit_kernel = create_kernel_decorator(_SIZES, _BUFFERS)


@jit
def compute_offsets(axis_table: tl.tensor, sizes: tl.tuple, CONFIG: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the element, word, scale, contiguous scale and in-block offsets, then the word mask and the code mask."""
    rank, word_count, packed_length, packed_extent, tensor_stride, scale_stride, contiguous_scale_stride = sizes
    remaining_index = (
        tl.program_id(0).to(axis_table.dtype.element_ty) * CONFIG.tile_count + tl.arange(0, CONFIG.tile_count)[:, None]
    )
    word_mask = remaining_index < word_count
    zeros = remaining_index * 0
    packed_start, element_offset, word_offset = zeros, zeros, zeros
    scale_offset, contiguous_scale_offset, block_offset = zeros, zeros, zeros
    axis = rank * 0
    while axis < rank:
        row = axis_table + 7 * axis
        index, remaining_index = remaining_index % tl.load(row), remaining_index // tl.load(row)
        block = index // tl.load(row + 2)
        packed_start += index * tl.load(row + 1)
        block_offset += index % tl.load(row + 2)
        element_offset += index * tl.load(row + 3)
        word_offset += index * tl.load(row + 4)
        scale_offset += block * tl.load(row + 5)
        contiguous_scale_offset += block * tl.load(row + 6)
        axis += 1
    packed_index = packed_start + tl.arange(0, CONFIG.codes_per_word)[None, :]
    element_offset += packed_index * tensor_stride
    scale_offset += packed_index // packed_extent * scale_stride
    contiguous_scale_offset += packed_index // packed_extent * contiguous_scale_stride
    block_offset += packed_index % packed_extent
    mask = word_mask & (packed_index < packed_length)
    return element_offset, word_offset, scale_offset, contiguous_scale_offset, block_offset, word_mask, mask


@jit_kernel
def strided_amax(
    tensor: tl.tensor, block_amax: tl.tensor,
    axis_table: tl.tensor, rank: tl.tensor, word_count: tl.tensor, packed_length: tl.tensor, packed_extent: tl.tensor,
    tensor_stride: tl.tensor, scale_stride: tl.tensor, contiguous_scale_stride: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    sizes = (rank, word_count, packed_length, packed_extent, tensor_stride, scale_stride, contiguous_scale_stride)
    element_offset, _, scale_offset, _, _, _, mask = compute_offsets(axis_table, sizes, CONFIG)
    magnitude = to_bits(upcast_values(tl.load(tensor + element_offset, mask=mask, other=0), CONFIG)) & MAGNITUDE_MASK
    # The comparison avoids nearly all atomic operations.
    is_larger = mask & (magnitude > tl.load(block_amax + scale_offset, mask=mask, other=0))
    tl.atomic_max(block_amax + scale_offset, magnitude, mask=is_larger, sem="relaxed")


@jit_kernel
def strided_quantize(
    tensor: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, scale_input: tl.tensor,
    error_flag: tl.tensor, axis_table: tl.tensor, code_format: tl.tuple, scale_format: tl.tuple, amax_limit: tl.tensor,
    has_precomputed_scales: tl.tensor, rank: tl.tensor, word_count: tl.tensor, packed_length: tl.tensor,
    packed_extent: tl.tensor, tensor_stride: tl.tensor, scale_stride: tl.tensor, contiguous_scale_stride: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    sizes = (rank, word_count, packed_length, packed_extent, tensor_stride, scale_stride, contiguous_scale_stride)
    element_offset, word_offset, scale_offset, contiguous_scale_offset, block_offset, word_mask, mask = compute_offsets(
        axis_table, sizes, CONFIG
    )
    values = upcast_values(tl.load(tensor + element_offset, mask=mask, other=0), CONFIG)
    global_scale_value = load_global_scale(global_scale, CONFIG)
    check_amax(to_bits(values) & MAGNITUDE_MASK, amax_limit, global_scale_value, error_flag)
    source = tl.load(scale_input + contiguous_scale_offset, mask=mask, other=0)
    scale, code = choose_scale(source, has_precomputed_scales, global_scale_value, code_format, scale_format, CONFIG)
    tl.store(scales + scale_offset, code.to(scales.dtype.element_ty), mask=mask & (block_offset == 0))
    packed = pack_codes(encode_values(values, scale, code_format, CONFIG), CONFIG.bits)[:, None]
    tl.store(data + word_offset, packed.to(data.dtype.element_ty), mask=word_mask)


@jit_kernel
def strided_errors(
    tensor: tl.tensor, reciprocals: tl.tensor, importance: tl.tensor, error_sums: tl.tensor,
    axis_table: tl.tensor, rounding_bias: tl.tensor, code_format: tl.tuple, search_format: tl.tuple,
    rank: tl.tensor, word_count: tl.tensor, packed_length: tl.tensor, packed_extent: tl.tensor,
    tensor_stride: tl.tensor, scale_stride: tl.tensor, contiguous_scale_stride: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    sizes = (rank, word_count, packed_length, packed_extent, tensor_stride, scale_stride, contiguous_scale_stride)
    element_offset, _, scale_offset, contiguous_scale_offset, _, _, mask = compute_offsets(axis_table, sizes, CONFIG)
    col = (
        tl.program_id(0).to(axis_table.dtype.element_ty) * CONFIG.tile_count + tl.arange(0, CONFIG.tile_count)[:, None]
    ) % packed_length
    values = upcast_values(tl.load(tensor + element_offset, mask=mask, other=0), CONFIG)
    quotients = values * from_bits(tl.load(reciprocals + contiguous_scale_offset, mask=mask, other=0))
    column_importance = (
        from_bits(tl.load(importance + col)) if CONFIG.weighted else to_float32(search_format.fixed_point_scale)
    )
    terms = compute_error_terms(quotients, column_importance, rounding_bias, code_format, CONFIG)
    tl.atomic_add(error_sums + scale_offset, terms.to(tl.int64), mask=mask, sem="relaxed")


@jit_kernel
def strided_dequantize(
    tensor: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor,
    axis_table: tl.tensor, code_format: tl.tuple, scale_format: tl.tuple,
    rank: tl.tensor, word_count: tl.tensor, packed_length: tl.tensor, packed_extent: tl.tensor,
    tensor_stride: tl.tensor, scale_stride: tl.tensor, contiguous_scale_stride: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    sizes = (rank, word_count, packed_length, packed_extent, tensor_stride, scale_stride, contiguous_scale_stride)
    element_offset, word_offset, scale_offset, _, _, word_mask, mask = compute_offsets(axis_table, sizes, CONFIG)
    packed = tl.load(data + word_offset, mask=word_mask, other=0).to(tl.int32)
    scale = decode_effective_scale(
        tl.load(scales + scale_offset, mask=mask, other=0), global_scale, scale_format, CONFIG
    )
    values = decode_codes(packed, tl.arange(0, CONFIG.codes_per_word)[None, :], code_format, CONFIG) * scale
    tl.store(tensor + element_offset, downcast_values(values, CONFIG), mask=mask)


@jit_kernel
def strided_repack(
    source_data: tl.tensor, data: tl.tensor,
    axis_table: tl.tensor, rank: tl.tensor, word_count: tl.tensor, packed_length: tl.tensor, packed_extent: tl.tensor,
    tensor_stride: tl.tensor, scale_stride: tl.tensor, contiguous_scale_stride: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    sizes = (rank, word_count, packed_length, packed_extent, tensor_stride, scale_stride, contiguous_scale_stride)
    _, word_offset, scale_offset, _, block_offset, word_mask, mask = compute_offsets(axis_table, sizes, CONFIG)
    source_words = tl.load(source_data + scale_offset, mask=mask, other=0).to(tl.int32)
    code = (source_words >> (block_offset.to(tl.int32) * CONFIG.bits)) & ((1 << CONFIG.bits) - 1)
    tl.store(data + word_offset, pack_codes(code, CONFIG.bits)[:, None].to(data.dtype.element_ty), mask=word_mask)
