"""The emulation worker that runs the Triton kernels in Triton's interpreter."""

from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from quantmill.backends.gpu.emulation_worker import Storages, serve_launches
from quantmill.backends.gpu.launch import BufferDescriptor, Launch
from quantmill.backends.triton.launcher import get_pointer_dtypes, run_kernel


def emulate_launch(launch: Launch, buffers: list[BufferDescriptor | None], storages: Storages) -> None:
    def get_first_item(buffer: BufferDescriptor | None, dtype: torch.dtype) -> torch.Tensor:
        if buffer is None:
            return torch.empty(0, dtype=dtype)
        return torch.frombuffer(storages[buffer.storage_address], dtype=dtype, count=1, offset=buffer.offset)

    dtypes = get_pointer_dtypes(launch, [buffer and buffer.item_size for buffer in buffers])
    with np.errstate(all="ignore"):
        run_kernel(launch, list(map(get_first_item, buffers, dtypes)), compile_only=False)


def _create_fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return interpreter.TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


if __name__ == "__main__":
    # Older interpreters round an FMA's intermediate product. torch pins the Triton version, so users cannot upgrade.
    if not hasattr(interpreter._interpreter, "fma_fp32"):
        interpreter.InterpreterBuilder.create_fma = _create_fma
    serve_launches(emulate_launch)
