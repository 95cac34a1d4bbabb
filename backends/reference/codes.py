"""Encodes, decodes, packs and unpacks codes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantmill.backends.dtypes import get_numpy_dtype
from quantmill.formats.scheme import Scheme
from quantmill.formats.values import ValueType

Codes = NDArray[np.uint8]


def encode_codes(quotients: NDArray[np.float32], value_type: ValueType) -> Codes:
    clamped = np.clip(quotients, np.float32(value_type.quant_min), np.float32(value_type.quant_max))
    if value_type.minifloat:
        return clamped.astype(get_numpy_dtype(value_type.minifloat.ml_dtype)).view(np.uint8)
    return np.rint(clamped).astype(np.int8).view(np.uint8) & np.uint8(2**value_type.bits - 1)


def decode_codes(codes: Codes, value_type: ValueType) -> NDArray[np.float32]:
    if value_type.minifloat:
        return codes.view(get_numpy_dtype(value_type.minifloat.ml_dtype)).astype(np.float32)
    unsigned = codes.astype(np.float32)
    return np.where(codes >= 2 ** (value_type.bits - 1), unsigned - np.float32(2**value_type.bits), unsigned)


def pack_codes(codes: Codes, scheme: Scheme, axis: int) -> NDArray[Any]:
    rows = np.moveaxis(codes, axis, -1)
    padding = -rows.shape[-1] % scheme.codes_per_word
    rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, padding)])
    words = np.zeros_like(rows[..., :: scheme.codes_per_word], dtype=scheme.word_dtype)
    for code_index in range(scheme.codes_per_word):
        words |= rows[..., code_index :: scheme.codes_per_word].astype(words.dtype) << (
            code_index * scheme.value_type.bits
        )
    return np.moveaxis(words, -1, axis)


def unpack_codes(data: NDArray[Any], scheme: Scheme, axis: int, length: int) -> Codes:
    words, bits = np.moveaxis(data, axis, -1), scheme.value_type.bits
    rows = np.empty((*words.shape[:-1], words.shape[-1] * scheme.codes_per_word), np.uint8)
    for code_index in range(scheme.codes_per_word):
        rows[..., code_index :: scheme.codes_per_word] = (words >> (code_index * bits)) & (2**bits - 1)
    return np.moveaxis(rows[..., :length], -1, axis)
