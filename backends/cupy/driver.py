"""Launches a kernel that CuPy has loaded, with a single CUDA driver call.

CuPy's launch converts every argument and wraps the stream on each call, which takes longer than a small kernel runs.
"""

import ctypes
import struct
from functools import cache

import torch
from torch import Tensor

from quantmill.backends.cupy.source import get_argument_packer
from quantmill.backends.gpu.launch import Launch
from quantmill.backends.gpu.runner import Launcher
from quantmill.formats.errors import BackendError

# CUlaunchConfig: the grid's and the thread block's sizes, dynamic shared memory, the stream, and no attributes.
_LAUNCH_CONFIG = struct.Struct("7IP16x")


@cache
def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def create_launcher(function_address: int, launch: Launch, device_index: int) -> Launcher:
    launch_kernel, function = load_driver().cuLaunchKernelEx, ctypes.c_void_p(function_address)
    (pack_arguments, constants), pack_config = get_argument_packer(launch), _LAUNCH_CONFIG.pack
    grid, thread_count = launch.grid, launch.config.thread_count
    get_device, get_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    to_pointer, by_reference = ctypes.c_char_p, ctypes.byref

    def launch_function(*buffers: Tensor | None) -> None:
        # `config` and `arguments` are created per call, so that threads can share a launcher.
        config = pack_config(grid, 1, 1, thread_count, 1, 1, 0, get_stream(device_index))
        addresses = [0 if buffer is None else buffer.data_ptr() for buffer in buffers]
        arguments = by_reference(to_pointer(pack_arguments(*addresses, constants)))
        if get_device() == device_index and not launch_kernel(config, function, arguments, None):
            return
        # Another device is current, or this thread has no context because it has made no CUDA call yet.
        import cupy

        with torch.cuda.device(device_index):
            cupy.cuda.runtime.setDevice(device_index)
            status = launch_kernel(config, function, arguments, None)
        if status:
            message = ctypes.c_char_p()
            load_driver().cuGetErrorString(status, ctypes.byref(message))
            reason = (message.value or b"").decode()
            raise BackendError(
                f"launching {launch.config.kernel_name} on cuda:{device_index} failed: {reason} ({status})"
            )

    return launch_function
