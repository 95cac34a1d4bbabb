"""Limit checks that reject a request before it consumes memory or compute time."""

import math
import threading
from collections.abc import Iterable

import numpy as np
import torch
from fastapi import HTTPException

from quantmill.backends.problem import QuantizationProblem
from quantmill.formats.geometry import Shape
from quantmill.formats.scheme import Scheme
from quantmill.ops.parity.cases import DEFAULT_SCHEMES
from quantmill.service.settings import Settings, get_variable_name

# Applies to every list in a request's options.
MAX_LIST_LENGTH = 256
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
# These do not count against the kernel quota, so they still work after a client exhausts it.
_EXEMPT_SCHEMES = frozenset(map(Scheme.parse, DEFAULT_SCHEMES))


def check_limit(settings: Settings, setting_name: str, amount: int, message_template: str) -> None:
    """Raises 413 if `amount` exceeds the setting. `message_template` has one `{}` placeholder for `amount`."""
    limit = int(getattr(settings, setting_name))
    if amount > limit:
        variable_name = get_variable_name(setting_name)
        raise HTTPException(413, f"{message_template.format(amount)}, over the limit of {limit} ({variable_name})")


def check_json_depth(settings: Settings, json_bytes: bytes) -> None:
    """Computes the nesting depth from the brackets outside strings, without parsing the JSON."""
    if json_bytes.count(b"[") + json_bytes.count(b"{") <= settings.max_json_depth:
        return
    without_escapes = json_bytes.replace(b"\\\\", b"").replace(b'\\"', b"")
    delimiters = np.frombuffer(without_escapes.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
    is_quote = delimiters == ord('"')
    brackets = delimiters[~(is_quote | np.logical_xor.accumulate(is_quote))]
    depth_changes = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    depth = int(depth_changes.cumsum(dtype=np.int32).max(initial=0))
    check_limit(settings, "max_json_depth", depth, "the JSON has depth {}")


def check_ranks(settings: Settings, shapes: Iterable[Shape]) -> None:
    check_limit(settings, "max_rank", max(map(len, shapes), default=0), "a tensor has {} axes")


def count_padded_elements(shape: Iterable[int]) -> int:
    """Counts an axis of size 0 as size 1, because the other axes still need scales or nested lists."""
    return math.prod(filter(None, shape))


class KernelQuota:
    """Each new scheme, dtype and layout may compile kernels, which stay in memory for the life of the process."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self.kernel_keys: set[tuple[Scheme, torch.dtype, int]] = set()

    def reserve_kernels(self, problems: Iterable[QuantizationProblem]) -> None:
        """Atomically reserves a quota entry for each new kernel of `problems`, or raises 422 and reserves none."""
        requested_keys = {
            (problem.scheme, problem.dtype, problem.layout)
            for problem in problems
            if problem.scheme not in _EXEMPT_SCHEMES
        }
        with self._lock:
            new_keys = requested_keys - self.kernel_keys
            if len(self.kernel_keys) + len(new_keys) > self._limit:
                raise HTTPException(
                    422,
                    f"the request needs {len(new_keys)} new kernels, but {len(self.kernel_keys)} of the {self._limit} "
                    "that QUANTMILL_MAX_KERNELS allows are in use; use a preset, or restart the service",
                )
            self.kernel_keys |= new_keys
