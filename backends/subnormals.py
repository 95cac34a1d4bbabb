"""Prevents the processor's flush-to-zero mode from changing results."""

import sys
from collections.abc import Callable
from functools import wraps

import torch


def preserve_subnormals[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Suspends `torch.set_flush_denormal(True)`, which would change the bytes of every CPU kernel."""

    @wraps(function)
    def call_without_flushing(*args: P.args, **kwargs: P.kwargs) -> R:
        if sys.float_info.min / 2:
            return function(*args, **kwargs)
        torch.set_flush_denormal(False)
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_flush_denormal(True)

    return call_without_flushing
