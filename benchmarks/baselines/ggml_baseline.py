"""ggml's row kernels with bf16 input and output, called from compiled loops on quantmill's thread pool."""

import ctypes
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numba
import numpy as np
import torch

from quantmill.backends.memory import allocate_tensor
from quantmill.backends.numba.launch.threads import run_in_parallel

from benchmarks.timing import measure_min_times

_LIBRARY_DIRECTORY = Path(find_spec("ggml").origin).parent / "lib"
_BASE_LIBRARY = ctypes.CDLL(next(_LIBRARY_DIRECTORY.glob("libggml-base.*")), ctypes.RTLD_GLOBAL)
_CPU_LIBRARY = ctypes.CDLL(next(_LIBRARY_DIRECTORY.glob("libggml-cpu.*")))
_CPU_LIBRARY.ggml_cpu_init()
if not _CPU_LIBRARY.ggml_cpu_has_avx2() and not _CPU_LIBRARY.ggml_cpu_has_neon():
    raise SystemExit("ggml was built without AVX2 or NEON; rebuild ggml-python from source")
# (element count, byte count) of one block.
_BLOCK_SIZES = {"q4_0": (32, 18), "q8_0": (32, 34), "mxfp4": (32, 17), "nvfp4": (64, 36)}
_FORMATS = {"q4f": "q4_0", "q8s": "q8_0", "e2m1": "mxfp4"}
# Elements in the intermediate float32 buffer.
_CHUNK_SIZE = 2048


def _load_row_function(library, name):
    return ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int64)((name, library))


@cache
def _compile_chunk_loop(first_kernel, second_kernel):
    """ggml's kernels read and write float32, so each chunk passes through a buffer that fits the CPU cache."""
    run_first_kernel, run_second_kernel = _load_row_function(*first_kernel), _load_row_function(*second_kernel)

    @numba.njit(nogil=True)
    def convert_chunks(start, end, source, source_stride, target, target_stride):
        buffer = np.empty(_CHUNK_SIZE, np.float32)
        for chunk_index in range(start, end):
            run_first_kernel(source + chunk_index * source_stride, buffer.ctypes.data, _CHUNK_SIZE)
            run_second_kernel(buffer.ctypes.data, target + chunk_index * target_stride, _CHUNK_SIZE)
        return buffer[0]

    return convert_chunks


def _build_conversion(first_kernel, second_kernel, source, target, element_count):
    convert_chunks, chunk_count = _compile_chunk_loop(first_kernel, second_kernel), element_count // _CHUNK_SIZE
    buffers = source.data_ptr(), source.nbytes // chunk_count, target.data_ptr(), target.nbytes // chunk_count
    # The default argument keeps both tensors alive.
    return lambda _=(source, target): run_in_parallel(
        lambda start, end: convert_chunks(start, end, *buffers), chunk_count, element_count
    )


def _select_fastest(conversions):
    """ggml has two bf16 conversions in each direction. The first timing round includes JIT compilation."""
    times = measure_min_times(*conversions, round_count=2)
    return conversions[times.index(min(times))]


def build_ggml_pairs(scheme, weight, out):
    """Returns functions that quantize `weight` and dequantize into `out`, in the nearest ggml format if any."""
    if scheme.value not in _FORMATS:
        return {}
    name, element_count = "nvfp4" if scheme.two_level else _FORMATS[scheme.value], weight.numel()
    block_size, block_bytes = _BLOCK_SIZES[name]
    packed = allocate_tensor((element_count // block_size * block_bytes,), torch.uint8, weight.device)
    encode, decode = (_CPU_LIBRARY, f"quantize_row_{name}"), (_BASE_LIBRARY, f"dequantize_row_{name}")
    upcasts = [(_CPU_LIBRARY, "ggml_cpu_bf16_to_fp32"), (_BASE_LIBRARY, "ggml_bf16_to_fp32_row")]
    downcasts = [(_CPU_LIBRARY, "ggml_cpu_fp32_to_bf16"), (_BASE_LIBRARY, "ggml_fp32_to_bf16_row")]
    quantize = _select_fastest([_build_conversion(step, encode, weight, packed, element_count) for step in upcasts])
    dequantize = _select_fastest([_build_conversion(decode, step, packed, out, element_count) for step in downcasts])
    return {f"ggml {name.upper()}": (quantize, dequantize)}


def build_ggml_matmul_factory(weight, x):
    """Returns a factory of matmul calls, each with a separate Q4_0 copy of `weight`. ggml rounds `x` to Q8_0."""
    out_features, in_features = weight.shape
    packed = allocate_tensor((out_features, in_features // 32 * _BLOCK_SIZES["q4_0"][1]), torch.uint8, weight.device)
    _build_conversion(
        (_CPU_LIBRARY, "ggml_cpu_bf16_to_fp32"), (_CPU_LIBRARY, "quantize_row_q4_0"), weight, packed, weight.numel()
    )()
    compute_dot = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_size_t] * 6, ctypes.c_int)(
        ("ggml_vec_dot_q4_0_q8_0", _CPU_LIBRARY)
    )
    quantize_activations = _load_row_function(_CPU_LIBRARY, "quantize_row_q8_0")
    x, quantized_x = x.float(), torch.empty(2 * in_features, dtype=torch.uint8)

    @numba.njit(nogil=True)
    def compute_dots(start, end, out, words, row_stride, activations):
        for row in range(start, end):
            compute_dot(in_features, out + 4 * row, 0, words + row * row_stride, 0, activations, 0, 1)

    def create_call():
        words, out = allocate_tensor(packed.shape, packed.dtype, packed.device).copy_(packed), torch.empty(out_features)

        def run_matmul():
            quantize_activations(x.data_ptr(), quantized_x.data_ptr(), in_features)
            addresses = (out.data_ptr(), words.data_ptr(), words.shape[1], quantized_x.data_ptr())
            run_in_parallel(
                lambda start, end: compute_dots(start, end, *addresses), out_features, out_features * in_features
            )
            return out

        return run_matmul

    return create_call
