"""Maps a `Launch` to its Triton kernel function, arguments and compile options."""

from collections.abc import Sequence
from typing import Any

import torch
from triton.runtime.jit import MockTensor

from quantmill.backends.gpu.launch import Launch
from quantmill.backends.triton import feedback, gemm, gemv, reduce, strided, tiled, vector

_KERNEL_FUNCTIONS = vars(vector) | vars(strided) | vars(tiled) | vars(gemv) | vars(gemm) | vars(reduce) | vars(feedback)
_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _UnboundedMockTensor(MockTensor):  # type: ignore[misc]
    @staticmethod
    def ptr_range() -> int:
        """For a buffer under 2 GiB, Triton would compile AMD kernels with 32-bit byte offsets."""
        return 1 << 62


def get_pointer_dtypes(launch: Launch, item_sizes: Sequence[int | None]) -> list[torch.dtype]:
    """Returns integer dtypes. An absent buffer or a different bias dtype does not cause a recompilation."""
    sizes = zip(launch.buffer_names, item_sizes, strict=True)
    return [_INTEGER_DTYPES[1 if name == "bias" else size or 4] for name, size in sizes]


def get_constant_arguments(launch: Launch) -> list[Any]:
    """Returns the arguments that follow the buffers, in the order of the kernel's parameters."""
    names, buffer_count = _KERNEL_FUNCTIONS[launch.config.kernel_name].arg_names, len(launch.buffer_names)
    assert tuple(names[:buffer_count]) == launch.buffer_names
    return [launch.config if name == "CONFIG" else launch.constants[name] for name in names[buffer_count:]]


def run_kernel(launch: Launch, buffers: Sequence[Any], compile_only: bool) -> Any:
    """Returns the compiled kernel."""
    config = launch.config
    return _KERNEL_FUNCTIONS[config.kernel_name].run(
        *buffers,
        *get_constant_arguments(launch),
        grid=(launch.grid,),
        warmup=compile_only,
        num_warps=config.thread_count // 32,
        num_stages=config.stage_count,
        # FMA contraction would change the output bytes. Only the matmuls have an error tolerance.
        enable_fp_fusion=config.kernel_name in ("gemv", "gemm"),
    )


def compile_kernel(launch: Launch, item_sizes: Sequence[int | None]) -> Any:
    """Compiles for the current device. Assumes 16-byte alignment of the buffers that the kernel does not exempt."""
    return run_kernel(
        launch, [_UnboundedMockTensor(dtype) for dtype in get_pointer_dtypes(launch, item_sizes)], compile_only=True
    )
