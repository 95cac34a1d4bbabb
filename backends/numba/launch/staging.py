"""Supports arbitrary layouts by running the vector kernels on contiguous copies, one region at a time.

The axes are permuted into the memory order of the unquantized tensor, so that only the smaller, packed tensor is
transposed. If the packed axis is then not the last, codes are staged with one byte per code.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache

import torch
from torch import Tensor

from quantmill.backends.memory import allocate_tensor
from quantmill.backends.numba import kernel_functions
from quantmill.backends.numba.codegen.compilation import compile_kernel
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.launch.copy_launcher import copy_tensor
from quantmill.backends.numba.launch.launcher import get_launcher
from quantmill.backends.numba.launch.regions import MAX_REGION_SIZE, Subproblem, split_problem
from quantmill.backends.numba.launch.threads import run_in_parallel
from quantmill.backends.problem import QuantizationProblem
from quantmill.formats.geometry import Shape, ceil_div

_CPU = torch.device("cpu")


class _StagingBuffers:
    """One thread's row-major staging buffers. Each has LANES elements of padding at the end."""

    def __init__(self) -> None:
        self._memory: dict[str, Tensor] = {}
        self._get_cached_view = lru_cache(maxsize=64)(self._create_view)

    def get_buffer(self, buffer_name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape)
        if size * dtype.itemsize <= MAX_REGION_SIZE:
            return self._get_cached_view(buffer_name, shape, dtype)
        return allocate_tensor((size + LANES,), dtype, _CPU)[:size].view(shape)

    def stage_input(self, buffer_name: str, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        staged = self.get_buffer(buffer_name, tensor.shape, tensor.dtype)
        copy_tensor(tensor, staged)
        return staged

    @contextmanager
    def stage_output(self, buffer_name: str, tensor: Tensor) -> Iterator[Tensor]:
        staged = tensor if tensor.is_contiguous() else self.get_buffer(buffer_name, tensor.shape, tensor.dtype)
        yield staged
        if staged is not tensor:
            copy_tensor(staged, tensor)

    def _create_view(self, buffer_name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        if buffer_name not in self._memory:
            self._memory[buffer_name] = allocate_tensor((MAX_REGION_SIZE + LANES,), torch.uint8, _CPU)
        return self._memory[buffer_name][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


# Not thread-local: Python destroys an OpenMP thread's state after each call, and freeing tensors then is unsafe.
_IDLE_BUFFERS: list[_StagingBuffers] = []


def compute_block_amax(problem: QuantizationProblem, x: Tensor) -> Tensor:
    result, order = torch.empty(problem.geometry.scales_shape, dtype=torch.float32, device=_CPU), _get_memory_order(x)
    x, permuted_result = x.permute(order), result.permute(order)

    def compute_region_amax(region: Subproblem, buffers: _StagingBuffers) -> None:
        elements = buffers.stage_input("tensor", x[region.elements])
        copy_tensor(get_launcher(region.problem).compute_block_amax(elements), permuted_result[region.blocks])

    _map_regions(problem.unpacked_problem.permute_axes(order), x, compute_region_amax)
    return result


def quantize_tensor(
    problem: QuantizationProblem,
    x: Tensor,
    scales_or_importance: Tensor | None,
    global_scale: float,
    data: Tensor,
    scales: Tensor,
    search: bool = False,
) -> float:
    """`scales_or_importance` holds the importance if `search` is true, and otherwise precomputed scales."""
    order = _get_memory_order(x)
    if scales_or_importance is not None:
        scales_or_importance = (scales_or_importance.expand(x.shape) if search else scales_or_importance).permute(order)
    x, data, scales = (tensor.permute(order) for tensor in (x, data, scales))

    def quantize_region(region: Subproblem, buffers: _StagingBuffers) -> float:
        elements, region_input = buffers.stage_input("tensor", x[region.elements]), None
        if scales_or_importance is not None:
            region_input = scales_or_importance[region.elements if search else region.blocks]
            region_input = buffers.stage_input("scales_or_importance", region_input)
        launcher = get_launcher(region.problem, search and region_input is not None)
        quantize = launcher.search_scales if search else launcher.quantize_tensor
        with (
            buffers.stage_output("data", data[region.words]) as words,
            buffers.stage_output("scales", scales[region.blocks]) as stored,
        ):
            codes = (
                buffers.get_buffer("codes", elements.shape, torch.uint8) if region.problem.scheme.packed_dim else words
            )
            amax = quantize(elements, region_input, global_scale, codes, stored)
            if codes is not words:
                axis = region.problem.geometry.packed_axis
                _run_column_kernel(kernel_functions.make_column_pack_kernel, problem, axis, words, codes)
        return amax

    return max(_map_regions(problem.permute_axes(order), data, quantize_region))


def dequantize_tensor(
    problem: QuantizationProblem, data: Tensor, scales: Tensor, global_scale: float, out: Tensor
) -> None:
    order = _get_memory_order(out)
    data, scales, out = (tensor.permute(order) for tensor in (data, scales, out))

    def dequantize_region(region: Subproblem, buffers: _StagingBuffers) -> None:
        codes = words = buffers.stage_input("data", data[region.words])
        if region.problem.scheme.packed_dim:
            codes = buffers.get_buffer("codes", region.problem.shape, torch.uint8)
            axis = region.problem.geometry.packed_axis
            _run_column_kernel(kernel_functions.make_column_unpack_kernel, problem, axis, words, codes)
        with buffers.stage_output("tensor", out[region.elements]) as elements:
            get_launcher(region.problem).dequantize_tensor(
                codes, buffers.stage_input("scales", scales[region.blocks]), global_scale, elements
            )

    _map_regions(problem.permute_axes(order), data, dequantize_region)


def repack_codes(problem: QuantizationProblem, data: Tensor, out: Tensor) -> None:
    """The problem gets one block per output word, so that `region.blocks` indexes `out`."""
    old_axis, codes_per_word = problem.geometry.packed_axis, problem.scheme.codes_per_word
    order = (*(axis for axis in _get_memory_order(data) if axis != old_axis), old_axis)
    data, out, new_axis = data.permute(order), out.permute(order), order.index(len(order) - 1)

    def repack_region(region: Subproblem, buffers: _StagingBuffers) -> None:
        old, new, length = data[region.words], out[region.blocks], region.problem.shape[-1]
        words = buffers.get_buffer("data", old.shape, old.dtype)
        copy_tensor(old, words)
        codes = buffers.get_buffer("codes", (*old.shape[:-1], old.shape[-1] * codes_per_word), torch.uint8)
        _run_row_kernel(kernel_functions.make_row_unpack_kernel, problem, words, codes)
        if problem.scheme.packed_dim:
            words = buffers.get_buffer("tensor", (*new.shape[:-1], codes.shape[-1]), old.dtype)
            _run_column_kernel(kernel_functions.make_column_pack_kernel, problem, new_axis, words, codes)
        else:
            codes.numpy()[..., length:] = 0
            _run_row_kernel(kernel_functions.make_row_pack_kernel, problem, words, codes)
        copy_tensor(words[..., : new.shape[-1]], new)

    _map_regions(problem.replace_block((codes_per_word,)).permute_axes(order), out, repack_region)


def _get_memory_order(tensor: Tensor) -> Shape:
    """Returns the axes by decreasing stride. Expanded and size-1 axes come first: their strides are arbitrary."""
    strides = [
        stride if size > 1 and stride else math.inf for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))


def _map_regions[Result](
    problem: QuantizationProblem, data: Tensor, process_region: Callable[[Subproblem, _StagingBuffers], Result]
) -> list[Result]:
    regions = split_problem(problem, _get_memory_order(data)[-1])

    def process_range(first: int, end: int) -> list[Result]:
        try:
            buffers = _IDLE_BUFFERS.pop()
        except IndexError:
            buffers = _StagingBuffers()
        results = [process_region(region, buffers) for region in regions[first:end]]
        _IDLE_BUFFERS.append(buffers)
        return results

    return [
        result for results in run_in_parallel(process_range, len(regions), problem.element_count) for result in results
    ]


def _run_row_kernel(
    make_kernel: kernel_functions.KernelFactory, problem: QuantizationProblem, words: Tensor, codes: Tensor
) -> None:
    kernel_function = _compile_packing_kernel(make_kernel, KernelConfig(code_bits=problem.scheme.value_type.bits), 3)
    kernel_function(ceil_div(codes.numel(), LANES), words.data_ptr(), codes.data_ptr())


def _run_column_kernel(
    make_kernel: kernel_functions.KernelFactory, problem: QuantizationProblem, axis: int, words: Tensor, codes: Tensor
) -> None:
    config = KernelConfig(code_bits=problem.scheme.value_type.bits, item_bytes=words.element_size())
    kernel_function = _compile_packing_kernel(make_kernel, config, 5)
    matrix_count, rows, cols = math.prod(codes.shape[:axis]), codes.shape[axis], math.prod(codes.shape[axis + 1 :])
    kernel_function(matrix_count, rows, cols, words.data_ptr(), codes.data_ptr())


@cache
def _compile_packing_kernel(
    make_kernel: kernel_functions.KernelFactory, config: KernelConfig, argument_count: int
) -> Callable[..., None]:
    return compile_kernel(make_kernel, config, *[0] * argument_count)
