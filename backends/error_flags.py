"""Flags through which GPU kernels report invalid input without a synchronization after each launch."""

import ctypes
from collections import defaultdict
from typing import NamedTuple, Self

import torch
from torch import Tensor


class _Flag(NamedTuple):
    tensor: Tensor
    host_value: ctypes.c_int32


# Flags are reused and never freed: a kernel that outlives an interrupted call may still write to one.
_IDLE_FLAGS: dict[torch.device, list[_Flag]] = defaultdict(list)


class ErrorFlags:
    """One flag for each device, in host memory that the device writes directly, and only on an error.

    A raised flag means that an input may contain a NaN or an infinity, or may clip. The caller then checks each input.
    """

    __slots__ = ("_flags",)

    def __enter__(self) -> Self:
        self._flags: dict[torch.device, _Flag] = {}
        return self

    def __exit__(self, *_: object) -> None:
        for device, flag in self._flags.items():
            flag.host_value.value = 0
            _IDLE_FLAGS[device].append(flag)

    def get_flag(self, device: torch.device) -> Tensor:
        if (flag := self._flags.get(device)) is None:
            try:
                flag = _IDLE_FLAGS[device].pop()
            except IndexError:
                tensor = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
                flag = _Flag(tensor, ctypes.c_int32.from_address(tensor.data_ptr()))
            self._flags[device] = flag
        return flag.tensor

    def synchronize(self) -> None:
        for device in self._flags:
            synchronize_stream(device)

    def is_raised(self) -> bool:
        """Valid only after the kernels have finished: after `synchronize`, or a later blocking copy on their stream."""
        for flag in self._flags.values():  # noqa: SIM110 (a generator would add 5% to a small call)
            if flag.host_value.value:
                return True
        return False


def synchronize_stream(device: torch.device) -> None:
    """Waits for torch's current stream of `device`."""
    if device.index is not None:
        torch.accelerator.current_stream(device.index).synchronize()
