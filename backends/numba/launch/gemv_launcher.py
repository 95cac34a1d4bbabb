"""Launches the GEMV kernels. Everything that depends only on the problem and token count is cached."""

import threading
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.constants import get_code_format, get_scale_format
from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.backends.numba import gemv_kernels
from quantmill.backends.numba.codegen.compilation import compile_callback, compile_kernel, get_cpu_features
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.intrinsics.gemv import GemvShape, UnpackLayout
from quantmill.backends.numba.launch.threads import get_gomp_parallel_address, get_thread_count
from quantmill.backends.numba.tiling import MAX_SCALES
from quantmill.backends.problem import QuantizationProblem
from quantmill.formats.geometry import ceil_div

# The activations of one K split fit in the L2 cache. Weights with few rows use smaller splits, for more parallelism.
SPLIT_K_SIZE, SMALL_SPLIT_K_SIZE, SMALL_SPLIT_ROW_LIMIT = 1 << 15, 1 << 11, 64
# Number of scales decoded per batch. They fit in the L1 cache together with the activations.
_SCALES_PER_BATCH = 1024
# With multiple tokens, a batch of weight rows is read repeatedly, so it must fit in the cache.
_MAX_BATCH_ROWS = 32
# Minimum work per thread. Dispatching to torch's spinning threads costs about a microsecond.
_MULTIPLY_ADDS_PER_THREAD = 1 << 17


class _Workspace(threading.local):
    capacity = address = 0

    def reserve_bytes(self, size: int) -> int:
        if size > self.capacity:
            self._memory = torch.empty(size, dtype=torch.uint8, device="cpu")
            self.capacity, self.address = size, self._memory.data_ptr()
        return self.address


_WORKSPACE = _Workspace()


class GemvLauncher:
    def __init__(self, problem: QuantizationProblem, token_count: int) -> None:
        (rows, cols), (block_rows, block_cols) = problem.shape, problem.geometry.extents
        config = _select_kernel_config(problem, token_count)
        layout = UnpackLayout(config)
        split_k_size = max(
            layout.codes_per_vector, SMALL_SPLIT_K_SIZE if rows < SMALL_SPLIT_ROW_LIMIT else SPLIT_K_SIZE
        )
        block_count = ceil_div(min(split_k_size, cols), block_cols) + 1
        batch_rows = min(
            _MAX_BATCH_ROWS, max(1, _SCALES_PER_BATCH // block_count // config.rows_per_group) * config.rows_per_group
        )
        assert batch_rows * block_count <= MAX_SCALES
        token_bytes = ceil_div(cols, layout.codes_per_vector) * layout.activation_bytes
        row_bytes = problem.geometry.data_shape[1] * problem.data_dtype.itemsize
        scale_cols, split_count = problem.geometry.scales_shape[1], ceil_div(cols, split_k_size)
        shape = GemvShape(
            rows,
            cols,
            row_bytes,
            block_rows,
            block_cols,
            scale_cols,
            split_k_size,
            split_count,
            token_bytes,
            batch_rows,
        )
        self._constants = (shape, get_code_format(problem.scheme), get_scale_format(problem.scheme))
        self._token_count = token_count
        self._padded_tokens = ceil_div(token_count, config.tokens_per_group) * config.tokens_per_group
        self._workspace_bytes = self._padded_tokens * (token_bytes + 4 * split_count * rows) + 4 * LANES
        self._max_threads = max(1, problem.element_count * token_count // _MULTIPLY_ADDS_PER_THREAD)
        self._strides = (cols * problem.dtype.itemsize, rows * problem.dtype.itemsize)
        # Fields that a kernel does not use are reset, so that fewer variants are compiled.
        self._worker = compile_callback(gemv_kernels.make_worker_kernel, replace(config, float_name="f32"))
        samples = (*self._constants, (0,) * 3, (0,) * 3, (0,) * 4, (0, 0), (0, 0), 0)
        driver_config = replace(config, small_block_cols=0, tokens_per_group=1, rows_per_group=1)
        self._driver = compile_kernel(gemv_kernels.make_driver_kernel, driver_config, *samples)

    def __call__(self, x: Tensor, weight: QuantizedBuffers, bias: Tensor | None, out: Tensor) -> None:
        data, scales, global_scale = weight
        self._driver(
            *self._constants,
            (get_gomp_parallel_address(), self._worker, min(self._max_threads, get_thread_count())),
            (data.data_ptr(), scales.data_ptr(), 0 if global_scale is None else global_scale.data_ptr()),
            (x.data_ptr(), self._strides[0], self._token_count, self._padded_tokens),
            (0, 0) if bias is None else (bias.data_ptr(), bias.element_size()),
            (out.data_ptr(), self._strides[1]),
            _WORKSPACE.reserve_bytes(self._workspace_bytes),
        )


get_gemv_launcher = lru_cache(maxsize=4096)(GemvLauncher)


def _select_kernel_config(problem: QuantizationProblem, token_count: int) -> KernelConfig:
    value_type, block_cols = problem.scheme.value_type, problem.geometry.extents[1]
    vector_bytes = 64 if "+avx512bw" in get_cpu_features() else 32
    config = KernelConfig(
        FLOAT_TYPES[problem.dtype].name,
        code_bits=value_type.bits,
        float_codes=value_type.minifloat is not None,
        vector_bytes=vector_bytes,
    )
    layout = UnpackLayout(config)
    # Each (weight row, token) pair needs two accumulators. Together they may use half of the vector registers.
    pair_count = (8 if vector_bytes == 64 else 4) * vector_bytes // layout.f32_vector_bytes
    tokens_per_group = min(token_count if token_count < 3 else 4, pair_count)
    small_block_cols = block_cols if block_cols <= layout.codes_per_vector and block_cols < problem.shape[1] else 0
    rows_per_group = min(4, pair_count // tokens_per_group)
    return replace(
        config, small_block_cols=small_block_cols, tokens_per_group=tokens_per_group, rows_per_group=rows_per_group
    )
