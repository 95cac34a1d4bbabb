"""Converts between packed words and one byte per code, for words packed along a row or across rows."""

from collections.abc import Iterator

from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.control_flow import Variable, emit_loop, emit_vector_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import load_value, store_value
from quantmill.backends.numba.codegen.vectors import U8, U16, ScalarType, Value, clamp_max, make_constant
from quantmill.backends.numba.intrinsics.codes import left_align_codes, pack_codes


@define_intrinsic()
def unpack_along_rows(config: KernelConfig, vector_count: Value, words: Value, codes: Value) -> None:
    size = LANES * config.code_bits // 8
    for index in emit_loop(0, vector_count):
        left_aligned = left_align_codes(config, load_value(words + index * size, U8, size), U16)
        store_value(codes + index * LANES, (left_aligned >> 16 - config.code_bits).to(U8))


@define_intrinsic()
def pack_along_rows(config: KernelConfig, vector_count: Value, words: Value, codes: Value) -> None:
    size = LANES * config.code_bits // 8
    for index in emit_loop(0, vector_count):
        store_value(words + index * size, pack_codes(config, load_value(codes + index * LANES, U8, LANES)))


@define_intrinsic()
def unpack_across_rows(
    config: KernelConfig, matrix_count: Value, rows: Value, cols: Value, words: Value, codes: Value
) -> None:
    """The unused high bits of each output byte are not cleared."""
    dtype = ScalarType("u", 8 * config.item_bytes)
    for word_address, code_address, code_count, count in _iter_word_vectors(
        config, matrix_count, rows, cols, words, codes
    ):
        word = load_value(word_address, dtype, LANES, count)
        for code_index in emit_loop(0, code_count):
            store_value(code_address + code_index * cols, (word >> code_index * config.code_bits).to(U8), count)


@define_intrinsic()
def pack_across_rows(
    config: KernelConfig, matrix_count: Value, rows: Value, cols: Value, words: Value, codes: Value
) -> None:
    dtype = ScalarType("u", 8 * config.item_bytes)
    for word_address, code_address, code_count, count in _iter_word_vectors(
        config, matrix_count, rows, cols, words, codes
    ):
        word = Variable(make_constant([0] * LANES, dtype))
        for code_index in emit_loop(0, code_count):
            code = load_value(code_address + code_index * cols, U8, LANES, count) & (1 << config.code_bits) - 1
            word.value |= code.to(dtype) << code_index * config.code_bits
        store_value(word_address, word.value, count)


def _iter_word_vectors(
    config: KernelConfig, matrix_count: Value, rows: Value, cols: Value, words: Value, codes: Value
) -> Iterator[tuple[Value, Value, Value, Value | None]]:
    """Yields (word address, first code address, code count per word, remainder count) for each vector of words."""
    codes_per_word = 8 * config.item_bytes // config.code_bits
    word_rows = (rows + (codes_per_word - 1)) // codes_per_word
    for matrix in emit_loop(0, matrix_count):
        for word_row in emit_loop(0, word_rows):
            row = word_row * codes_per_word
            for col, count in emit_vector_loop(0, cols, LANES):
                word_address = words + ((matrix * word_rows + word_row) * cols + col) * config.item_bytes
                code_address = codes + (matrix * rows + row) * cols + col
                yield word_address, code_address, clamp_max(rows - row, codes_per_word), count
