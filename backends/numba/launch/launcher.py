"""Launches the quantization kernels. Everything that depends only on the problem is computed once and cached."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from quantmill.backends.constants import get_code_format, get_scale_format
from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.backends.numba import kernel_functions
from quantmill.backends.numba.codegen.compilation import compile_kernel
from quantmill.backends.numba.codegen.kernel_config import KernelConfig
from quantmill.backends.numba.intrinsics.search import ErrorWeights
from quantmill.backends.numba.launch.threads import run_in_parallel
from quantmill.backends.numba.tiling import TilingPlan, plan_tiling
from quantmill.backends.problem import QuantizationProblem
from quantmill.backends.scale_search import find_best_scales
from quantmill.backends.scaling import compute_raw_scales
from quantmill.formats.search import get_search_format

_SAMPLE_ADDRESS = 0
# Cost per element of the search relative to quantize. It lowers the size threshold for multithreading.
_SEARCH_COST_FACTOR = 4


class Launcher:
    """If the packed axis is not the last, `data` has one byte per code, and the caller packs or unpacks it."""

    def __init__(self, problem: QuantizationProblem, weighted: bool = False) -> None:
        scheme, value_type, byte_per_code = problem.scheme, problem.scheme.value_type, problem.scheme.packed_dim > 0
        self._problem, stored_problem = problem, problem.unpacked_problem if byte_per_code else problem
        # Importance is indexed by column, so a weighted search cannot join rows.
        self._tiling, self._decode_tiling = (
            plan_tiling(stored_problem, reads_twice, join_rows=not weighted) for reads_twice in (True, False)
        )
        self._code_format = get_code_format(scheme)._replace(word_bytes=stored_problem.data_dtype.itemsize)
        self._formats = (self._code_format, get_scale_format(scheme))
        self._config = replace(
            self._tiling.config,
            code_bits=value_type.bits,
            float_codes=value_type.minifloat is not None,
            byte_per_code=byte_per_code and value_type.bits < 8,
            weighted=weighted,
        )
        self._kernel_functions: dict[Any, Callable[..., Any]] = {}

    def compute_block_amax(self, x: Tensor) -> Tensor:
        block_amax = torch.zeros(self._problem.geometry.scales_shape, dtype=torch.float32, device=x.device)
        self._run_kernel(
            kernel_functions.make_amax_kernel, self._tiling.config, self._tiling, x.data_ptr(), block_amax.data_ptr()
        )
        return block_amax

    def quantize_tensor(
        self, x: Tensor, precomputed_scales: Tensor | None, global_scale: float, data: Tensor, scales: Tensor
    ) -> float:
        if precomputed_scales is None and not self._tiling.blocks_fit_tile:
            precomputed_scales = compute_raw_scales(self.compute_block_amax(x), self._problem.scheme, global_scale)
        raw_scales = 0 if precomputed_scales is None else precomputed_scales.data_ptr()
        arguments = (*self._formats, x.data_ptr(), raw_scales, global_scale, data.data_ptr(), scales.data_ptr())
        amax_values = self._run_kernel(kernel_functions.make_quantize_kernel, self._config, self._tiling, *arguments)
        return float(max(amax_values))

    def search_scales(
        self, x: Tensor, importance: Tensor | None, global_scale: float, data: Tensor, scales: Tensor
    ) -> float:
        """`importance` is either one row shared by all rows, or a row-major tensor with the shape of `x`."""
        scheme, weighted = self._problem.scheme, importance is not None
        if not self._tiling.blocks_fit_tile:
            compute_errors = partial(self.compute_block_errors, x, importance)
            best_scales = find_best_scales(self.compute_block_amax(x), scheme, global_scale, compute_errors, weighted)
            return self.quantize_tensor(x, best_scales, global_scale, data, scales)
        formats, outputs = (*self._formats, get_search_format(scheme, weighted)), (data.data_ptr(), scales.data_ptr())
        arguments = (formats, self._get_error_weights(importance), x.data_ptr(), global_scale, *outputs)
        amax_values = self._run_kernel(
            kernel_functions.make_search_kernel, self._config, self._tiling, *arguments, cost_factor=_SEARCH_COST_FACTOR
        )
        return float(max(amax_values))

    def compute_block_errors(
        self, x: Tensor, importance: Tensor | None, reciprocals: Tensor, rounding_bias: float
    ) -> Tensor:
        errors = torch.zeros(reciprocals.shape, dtype=torch.int64, device=x.device)
        inputs = (self._code_format, self._get_error_weights(importance), x.data_ptr(), reciprocals.data_ptr())
        arguments = (*inputs, rounding_bias, errors.data_ptr())
        self._run_kernel(kernel_functions.make_error_sum_kernel, self._config, self._tiling, *arguments)
        return errors

    def dequantize_tensor(self, data: Tensor, scales: Tensor, global_scale: float, out: Tensor) -> None:
        arguments = (*self._formats, data.data_ptr(), scales.data_ptr(), global_scale, out.data_ptr())
        self._run_kernel(kernel_functions.make_dequantize_kernel, self._config, self._decode_tiling, *arguments)

    def _get_error_weights(self, importance: Tensor | None) -> ErrorWeights:
        fixed_point_scale = get_search_format(self._problem.scheme, weighted=False).fixed_point_scale
        if importance is None:
            return ErrorWeights(fixed_point_scale, 0, 0)
        row_bytes = importance.shape[-1] * importance.element_size() if importance.ndim > 1 else 0
        return ErrorWeights(fixed_point_scale, importance.data_ptr(), row_bytes)

    def _run_kernel(
        self,
        make_kernel: Callable[[int], Any],
        config: KernelConfig,
        tiling: TilingPlan,
        *arguments: Any,
        cost_factor: int = 1,
    ) -> list[Any]:
        arguments = (tiling.grid, tiling.scale_matrix_map, *arguments)
        if make_kernel not in self._kernel_functions:
            self._kernel_functions[make_kernel] = compile_kernel(make_kernel, config, 0, 0, *arguments)
        kernel_function, cost = self._kernel_functions[make_kernel], self._problem.element_count * cost_factor
        return run_in_parallel(lambda first, end: kernel_function(first, end, *arguments), tiling.tile_count, cost)


get_launcher = lru_cache(maxsize=4096)(Launcher)


def compute_squared_sums(x: Tensor, dequantized: Tensor) -> tuple[float, float]:
    return _compile_squared_sums_kernel(x.dtype)(x.numel(), x.data_ptr(), dequantized.data_ptr())


@cache
def _compile_squared_sums_kernel(dtype: torch.dtype) -> Callable[..., tuple[float, float]]:
    return compile_kernel(
        kernel_functions.make_squared_sums_kernel,
        KernelConfig(FLOAT_TYPES[dtype].name),
        0,
        _SAMPLE_ADDRESS,
        _SAMPLE_ADDRESS,
    )
