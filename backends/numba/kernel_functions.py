"""Factories of the kernel functions, which take raw addresses and run without the GIL.

Each factory takes the handle of a KernelConfig. Tiled kernels process the tiles in range(first, end).
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from quantmill.backends.constants import CodeFormat, ScaleFormat
from quantmill.backends.numba.intrinsics.amax import compute_tile_amax, merge_block_amax
from quantmill.backends.numba.intrinsics.feedback import FeedbackAddresses, FeedbackShape, round_tile
from quantmill.backends.numba.intrinsics.packing import (
    pack_across_rows,
    pack_along_rows,
    unpack_across_rows,
    unpack_along_rows,
)
from quantmill.backends.numba.intrinsics.row_codec import allocate_scratch, decode_tile, encode_tile
from quantmill.backends.numba.intrinsics.scales import compute_scales, decode_scales
from quantmill.backends.numba.intrinsics.search import ErrorWeights, accumulate_errors, search_tile_scales
from quantmill.backends.numba.intrinsics.squared_error import sum_squares
from quantmill.backends.numba.intrinsics.strided_copy import CopyLayout, copy_matrix
from quantmill.backends.numba.tiling import TileGrid, locate_tile
from quantmill.formats.search import SearchFormat

IndexArray = NDArray[np.int64]
KernelFactory = Callable[[int], Callable[..., None]]
_F32_BYTES = 4


def make_amax_kernel(handle: int) -> Callable[..., None]:
    def compute_amax(
        first: int, end: int, grid: TileGrid, scale_matrix_map: IndexArray, x: int, shared_amax: int
    ) -> None:
        block_amax = allocate_scratch(handle)
        for index in range(first, end):
            tile = locate_tile(grid, scale_matrix_map, index)
            compute_tile_amax(handle, grid, tile, x, block_amax)
            merge_block_amax(handle, tile.block_count, block_amax, shared_amax + tile.first_scale * _F32_BYTES)

    return compute_amax


def make_quantize_kernel(handle: int) -> Callable[..., float]:
    def quantize_tiles(
        first: int,
        end: int,
        grid: TileGrid,
        scale_matrix_map: IndexArray,
        code_format: CodeFormat,
        scale_format: ScaleFormat,
        x: int,
        precomputed_scales: int,
        global_scale: float,
        data: int,
        scales: int,
    ) -> float:
        block_amax, effective_scales, max_amax = allocate_scratch(handle), allocate_scratch(handle), 0.0
        for index in range(first, end):
            tile = locate_tile(grid, scale_matrix_map, index)
            compute_tile_amax(handle, grid, tile, x, block_amax)
            raw_scales = precomputed_scales + tile.first_scale * _F32_BYTES if precomputed_scales else 0
            stored = scales + tile.first_scale * scale_format.size
            tile_amax = compute_scales(
                handle,
                code_format,
                scale_format,
                tile.block_count,
                block_amax,
                raw_scales,
                global_scale,
                stored,
                effective_scales,
            )
            if not tile_amax < math.inf:
                return math.inf
            max_amax = max(max_amax, tile_amax)
            encode_tile(handle, grid, code_format, tile, x, effective_scales, data)
        return max_amax

    return quantize_tiles


def make_search_kernel(handle: int) -> Callable[..., float]:
    def search_tiles(
        first: int,
        end: int,
        grid: TileGrid,
        scale_matrix_map: IndexArray,
        formats: tuple[CodeFormat, ScaleFormat, SearchFormat],
        error_weights: ErrorWeights,
        x: int,
        global_scale: float,
        data: int,
        scales: int,
    ) -> float:
        block_amax, effective_scales, max_amax = allocate_scratch(handle), allocate_scratch(handle), 0.0
        code_format, scale_format, _ = formats
        for index in range(first, end):
            tile = locate_tile(grid, scale_matrix_map, index)
            compute_tile_amax(handle, grid, tile, x, block_amax)
            best_scales = search_tile_scales(handle, grid, tile, formats, error_weights, x, block_amax, global_scale)
            stored = scales + tile.first_scale * scale_format.size
            tile_amax = compute_scales(
                handle,
                code_format,
                scale_format,
                tile.block_count,
                block_amax,
                best_scales,
                global_scale,
                stored,
                effective_scales,
            )
            max_amax = max(max_amax, tile_amax if tile_amax < math.inf else math.inf)
            encode_tile(handle, grid, code_format, tile, x, effective_scales, data)
        return max_amax

    return search_tiles


def make_error_sum_kernel(handle: int) -> Callable[..., None]:
    def sum_errors(
        first: int,
        end: int,
        grid: TileGrid,
        scale_matrix_map: IndexArray,
        code_format: CodeFormat,
        error_weights: ErrorWeights,
        x: int,
        reciprocals: int,
        rounding_bias: float,
        shared_errors: int,
    ) -> None:
        for index in range(first, end):
            tile = locate_tile(grid, scale_matrix_map, index)
            offset = tile.first_scale * _F32_BYTES
            tile_reciprocals, errors = reciprocals + offset, shared_errors + 2 * offset
            accumulate_errors(
                handle, grid, tile, code_format, error_weights, x, tile_reciprocals, rounding_bias, errors
            )

    return sum_errors


def make_dequantize_kernel(handle: int) -> Callable[..., None]:
    def dequantize_tiles(
        first: int,
        end: int,
        grid: TileGrid,
        scale_matrix_map: IndexArray,
        code_format: CodeFormat,
        scale_format: ScaleFormat,
        data: int,
        scales: int,
        global_scale: float,
        out: int,
    ) -> None:
        effective_scales = allocate_scratch(handle)
        for index in range(first, end):
            tile = locate_tile(grid, scale_matrix_map, index)
            stored = scales + tile.first_scale * scale_format.size
            decode_scales(handle, scale_format, tile.block_count, stored, global_scale, effective_scales)
            decode_tile(handle, grid, code_format, tile, data, effective_scales, out)

    return dequantize_tiles


def make_feedback_kernel(handle: int) -> Callable[..., None]:
    def round_tiles(
        first: int,
        end: int,
        formats: tuple[CodeFormat, ScaleFormat, SearchFormat],
        shape: FeedbackShape,
        addresses: FeedbackAddresses,
        diagonal: int,
        first_row_tile: int,
        tiles_per_group: int,
    ) -> None:
        for index in range(first, end):
            group, row_tile = index // tiles_per_group, first_row_tile + index % tiles_per_group
            first_row, first_col = row_tile * shape.tile_rows, (diagonal - row_tile) * shape.tile_cols
            round_tile(handle, formats, shape, addresses, group, first_row, first_col)

    return round_tiles


def make_copy_kernel(handle: int) -> Callable[..., None]:
    def copy_matrices(layout: CopyLayout, offsets: IndexArray, source: int, target: int) -> None:
        for index in range(len(offsets)):
            copy_matrix(handle, layout, source + offsets[index, 0], target + offsets[index, 1])

    return copy_matrices


def make_row_pack_kernel(handle: int) -> Callable[..., None]:
    return lambda vector_count, words, codes: pack_along_rows(handle, vector_count, words, codes)


def make_column_pack_kernel(handle: int) -> Callable[..., None]:
    return lambda matrix_count, rows, cols, words, codes: pack_across_rows(
        handle, matrix_count, rows, cols, words, codes
    )


def make_row_unpack_kernel(handle: int) -> Callable[..., None]:
    return lambda vector_count, words, codes: unpack_along_rows(handle, vector_count, words, codes)


def make_column_unpack_kernel(handle: int) -> Callable[..., None]:
    return lambda matrix_count, rows, cols, words, codes: unpack_across_rows(
        handle, matrix_count, rows, cols, words, codes
    )


def make_squared_sums_kernel(handle: int) -> Callable[..., tuple[float, float]]:
    def compute_squared_sums(element_count: int, x: int, dequantized: int) -> tuple[float, float]:
        return sum_squares(handle, element_count, x, dequantized), sum_squares(handle, element_count, x)

    return compute_squared_sums
