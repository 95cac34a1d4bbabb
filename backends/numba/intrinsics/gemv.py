"""GEMV: multiplies activations by packed weights, which are unpacked and scaled in registers.

The kernel loads one vector of words and unpacks code j of all its words at once, so the activations are first permuted
into that order. Products are accumulated over a block, or over a vector that spans several blocks, and then scaled.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from quantmill.backends.constants import CodeFormat
from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.control_flow import Variable, emit_if, emit_if_else, emit_loop, emit_vector_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import load_value, load_words, prefetch_range, store_value
from quantmill.backends.numba.codegen.vectors import (
    F32,
    I16,
    I32,
    U8,
    U16,
    U32,
    Value,
    call_llvm,
    clamp_max,
    clamp_min,
    make_constant,
    multiply_add,
    select_where,
    to_value,
)
from quantmill.backends.numba.intrinsics.codes import convert_codes_to_f16
from quantmill.backends.numba.intrinsics.floats import clear_sign_bits, downcast_values, upcast_elements

# Activations are rescaled into 2^±40, so that sums over unscaled codes do not overflow or underflow before the result.
_MIN_EXPONENT, _MAX_EXPONENT = (127 - 40) << 23, (127 + 40) << 23
_F32_ONE_BITS = 127 << 23
# Prefetch this many bytes beyond the next row group, so that memory latency is hidden for short rows too.
_PREFETCH_DISTANCE = 1024


class GemvShape(NamedTuple):
    """The dimensions of a weight. K is divided into `split_count` splits, whose partial sums are added in memory."""

    out_features: int
    in_features: int
    row_bytes: int
    block_rows: int
    block_cols: int
    scale_cols: int
    split_k_size: int
    split_count: int
    # Size of one token's permuted activations, and the number of weight rows whose scales are decoded together.
    token_bytes: int
    batch_rows: int


class UnpackLayout:
    """The unpacking method for a KernelConfig, and the resulting vector sizes."""

    def __init__(self, config: KernelConfig) -> None:
        self.bits = config.code_bits
        # AVX-512 performs 16 lookups in a table of 16 floats with one instruction.
        self.uses_table = config.vector_bytes == 64 and self.bits <= 4
        self.uses_f16 = config.float_codes and not self.uses_table
        # Offset-binary codes unpack with a mask alone. An extra vector of activation sums cancels the offset.
        self.uses_mask = not (self.uses_table or self.uses_f16)
        self.word_type = U16 if self.uses_f16 else U32
        self.lanes, self.codes_per_word = config.vector_bytes // self.word_type.size, self.word_type.bits // self.bits
        self.codes_per_vector, self.f32_vector_bytes = self.lanes * self.codes_per_word, self.lanes * F32.size
        self.activation_bytes = (self.codes_per_word + self.uses_mask) * self.f32_vector_bytes


@define_intrinsic(returns=float)
def permute_activations(
    config: KernelConfig, code_format: CodeFormat, in_features: Value, x: Value, permuted: Value
) -> Value:
    """Permutes and rescales one token's activations. Returns the power of two that undoes the rescaling."""
    layout, dtype = UnpackLayout(config), config.element_type
    amax = Variable(make_constant([0] * LANES, dtype))
    for col, count in emit_vector_loop(0, in_features, LANES):
        amax.value = clamp_min(amax.value, clear_sign_bits(load_value(x + col * dtype.size, dtype, LANES, count)))
    exponent = upcast_elements(config, amax.value.reduce_max()).view(U32) & 0x7F800000
    factor = (clamp_min(clamp_max(exponent, _MAX_EXPONENT), _MIN_EXPONENT) - exponent + _F32_ONE_BITS).view(F32)
    for col, count in emit_vector_loop(0, in_features, layout.codes_per_vector):
        target = permuted + col // layout.codes_per_vector * layout.activation_bytes
        deinterleaved = _deinterleave_lanes(
            load_value(x + col * dtype.size, dtype, layout.codes_per_vector, count), layout.codes_per_word
        )
        offset = make_constant([0.0] * layout.lanes, F32)
        for code_index, elements in enumerate(deinterleaved):
            values = upcast_elements(config, elements) * factor
            if layout.uses_mask and code_index < layout.codes_per_word - 1:
                offset -= values * 2.0 ** (layout.bits - 1)
            if layout.uses_mask:
                correction = 2.0 ** (-code_index * layout.bits)
            else:
                correction = code_format.bias_factor if layout.uses_f16 else 1.0
            store_value(target + code_index * layout.f32_vector_bytes, values * correction)
        if layout.uses_mask:
            store_value(target + layout.codes_per_word * layout.f32_vector_bytes, offset)
    return make_constant(1.0, F32) / factor


@define_intrinsic()
def multiply_rows(
    config: KernelConfig,
    shape: GemvShape,
    code_format: CodeFormat,
    rows: tuple[Value, Value],
    cols: tuple[Value, Value],
    data: Value,
    scales: tuple[Value, Value],
    permuted: Value,
    partial_sums: Value,
) -> None:
    """Computes the partial sums of `config.tokens_per_group` tokens for a range of weight rows and columns.

    `scales` is (address of the range's effective scales, byte stride between block rows).
    """
    layout, rows_per_group = UnpackLayout(config), config.rows_per_group
    (first_row, end_row), (first_col, end_col) = rows, cols
    table = _build_code_table(config, code_format) if layout.uses_table else None
    for group in emit_loop(first_row, end_row, rows_per_group):
        # The last group is padded by repeating the last row.
        group_rows = [clamp_max(group + member, end_row - 1) for member in range(rows_per_group)]
        codes = [data + row * shape.row_bytes for row in group_rows]
        block_rows = [_get_block_row(shape, row) - _get_block_row(shape, first_row) for row in group_rows]
        totals = _make_accumulators(config, layout)
        max_codes = [Variable(make_constant([0] * config.vector_bytes, U8)) for _ in group_rows]
        for block, start, stop in _iter_scale_ranges(config, layout, shape, first_col, end_col):
            partials = _make_accumulators(config, layout)
            for col, count in (
                stop if config.small_block_cols else emit_vector_loop(start, stop, layout.codes_per_vector)
            ):
                vector_index = col // layout.codes_per_vector
                words = [
                    _load_word_vector(config, shape, address + vector_index * config.vector_bytes, col, count)
                    for address in codes
                ]
                activations = [
                    permuted + token * to_value(shape.token_bytes) + vector_index * layout.activation_bytes
                    for token in range(config.tokens_per_group)
                ]
                _accumulate_products(
                    layout, code_format, table, words, activations, partials, restart=bool(config.small_block_cols)
                )
                if layout.uses_f16 and layout.bits == 8:
                    for max_code, loaded in zip(max_codes, words, strict=True):
                        max_code.value = clamp_min(max_code.value, loaded | 0x80)
            for block_row, row_totals, row_partials in zip(block_rows, totals, partials, strict=True):
                scale = _load_lane_scales(config, layout, scales[0] + block_row * scales[1] + block * F32.size, count)
                for total, partial in zip(row_totals, row_partials, strict=True):
                    total.value = multiply_add(partial.value, scale, total.value)
        for row, row_totals, max_code in zip(group_rows, totals, max_codes, strict=True):
            # The NaN code of e4m3 converts to a finite float16, so it is detected separately.
            nan_or_zero = select_where(
                max_code.value.reduce_max().is_equal(0xFF), make_constant(float("nan"), F32), 0.0
            )
            for token, total in enumerate(row_totals):
                address = partial_sums + (row + token * to_value(shape.out_features)) * F32.size
                store_value(address, total.value.reduce_sum() + nan_or_zero)


@define_intrinsic()
def write_output_row(
    config: KernelConfig,
    shape: GemvShape,
    partial_sums: tuple[Value, Value],
    factor: Value,
    bias: tuple[Value, Value],
    out: Value,
) -> None:
    """Writes one token's output. `partial_sums` is (address, byte stride per split); `bias` is (address, item size)."""
    dtype = config.element_type
    for row, count in emit_vector_loop(0, shape.out_features, LANES):
        total = Variable(make_constant([0.0] * LANES, F32))
        for split in emit_loop(0, shape.split_count):
            total.value += load_value(partial_sums[0] + split * partial_sums[1] + row * F32.size, F32, LANES)
        total.value *= factor
        with emit_if(bias[1] > 0):
            for is_f32 in emit_if_else(bias[1].is_equal(F32.size)):
                bias_type = F32 if is_f32 else dtype
                bias_values = load_value(bias[0] + row * bias_type.size, bias_type, LANES, count)
                total.value += bias_values if is_f32 else upcast_elements(config, bias_values)
        store_value(out + row * dtype.size, downcast_values(config, total.value), count)


def _make_accumulators(config: KernelConfig, layout: UnpackLayout) -> list[list[Variable]]:
    """Returns one zeroed vector for each weight row and token of a group."""
    zeros = make_constant([0.0] * layout.lanes, F32)
    return [[Variable(zeros) for _ in range(config.tokens_per_group)] for _ in range(config.rows_per_group)]


def _get_block_row(shape: GemvShape, row: Value) -> Value:
    block_row = Variable(row)
    # Skip the division if possible, because it costs as much as multiplying a short row.
    with emit_if(to_value(shape.block_rows) > 1):
        block_row.value = row // shape.block_rows
    return block_row.value


def _iter_scale_ranges(
    config: KernelConfig, layout: UnpackLayout, shape: GemvShape, first: Value, end: Value
) -> Iterator[tuple[Value, Value, Any]]:
    """Yields the column ranges that are scaled together, each with its first block index relative to `first`."""
    if config.small_block_cols:
        for col, count in emit_vector_loop(first, end, layout.codes_per_vector):
            yield (col - first) // config.small_block_cols, col, [(col, count)]
        return
    origin = first // shape.block_cols * shape.block_cols
    for block in emit_loop(0, (end - 1 - origin) // shape.block_cols + 1):
        start = origin + block * shape.block_cols
        yield block, clamp_min(start, first), clamp_max(start + shape.block_cols, end)


def _load_word_vector(config: KernelConfig, shape: GemvShape, address: Value, col: Value, count: Value | None) -> Value:
    prefetch_range(
        address + to_value(shape.row_bytes) * config.rows_per_group + _PREFETCH_DISTANCE, config.vector_bytes, level=1
    )
    if count is None:
        return load_value(address, U8, config.vector_bytes)
    return load_words(address, config.vector_bytes, to_value(shape.row_bytes) - col * config.code_bits // 8)


def _accumulate_products(
    layout: UnpackLayout,
    code_format: CodeFormat,
    table: Value | None,
    words: list[Value],
    activations: list[Value],
    partials: list[list[Variable]],
    restart: bool,
) -> None:
    for token, address in enumerate(activations if layout.uses_mask else ()):
        offset = load_value(address + layout.codes_per_word * layout.f32_vector_bytes, F32, layout.lanes)
        for row in partials:
            row[token].value = offset if restart else row[token].value + offset
    for code_index in range(layout.codes_per_word):
        x = [load_value(address + code_index * layout.f32_vector_bytes, F32, layout.lanes) for address in activations]
        for loaded, row in zip(words, partials, strict=True):
            weights = _unpack_codes(layout, code_format, table, loaded.view(layout.word_type), code_index)
            for partial, values in zip(row, x, strict=True):
                partial.value = multiply_add(weights, values, partial.value)


def _unpack_codes(
    layout: UnpackLayout, code_format: CodeFormat, table: Value | None, words: Value, code_index: int
) -> Value:
    shift = code_index * layout.bits
    if table is not None:
        return Value(call_llvm("x86.avx512.permvar.sf.512", table.ir.type, table.ir, (words >> shift).ir), F32)
    if layout.uses_f16:
        return convert_codes_to_f16(code_format, (words << 16 - layout.bits - shift).view(I16), layout.bits).to(F32)
    # The most significant code stays in two's complement.
    sign_bits = sum(1 << bit_index for bit_index in range(layout.bits - 1, 31, layout.bits))
    return ((words ^ sign_bits) & ((1 << layout.bits) - 1) << shift).view(I32).to(F32)


def _build_code_table(config: KernelConfig, code_format: CodeFormat) -> Value:
    """Returns the values of all codes, repeated to 16 entries so that index bits above a code are ignored."""
    left_aligned = make_constant(list(range(16)), I16) << 16 - config.code_bits
    if config.float_codes:
        return convert_codes_to_f16(code_format, left_aligned, config.code_bits).to(F32) * code_format.bias_factor
    return (left_aligned >> 16 - config.code_bits).to(I32).to(F32)


def _load_lane_scales(config: KernelConfig, layout: UnpackLayout, address: Value, count: Value | None) -> Value:
    """Loads each lane's scale. Lanes from `count` on are zeroed, because the next row's scales may be non-finite."""
    block_count = layout.codes_per_vector // config.small_block_cols if config.small_block_cols else 1
    scales = load_value(address, F32, block_count).repeat_lanes(layout.lanes // block_count)
    if count is None or block_count == 1:
        return scales
    return select_where(
        make_constant(list(range(0, layout.codes_per_vector, layout.codes_per_word)), I32) < count, scales, 0.0
    )


def _deinterleave_lanes(elements: Value, vector_count: int) -> list[Value]:
    """Returns `vector_count` vectors. Element i of `elements` goes to vector i % vector_count."""
    if vector_count == 1:
        return [elements]
    assert elements.lanes
    even, odd = (
        _deinterleave_lanes(elements.shuffle_lanes(range(start, elements.lanes, 2)), vector_count // 2)
        for start in (0, 1)
    )
    return [vector for pair in zip(even, odd, strict=True) for vector in pair]
