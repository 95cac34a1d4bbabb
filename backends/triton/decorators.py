"""Wrappers of `triton.jit` that preserve function types for mypy."""

from collections.abc import Callable
from typing import Any, cast

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    return cast("Function", triton.jit(function))


def create_kernel_decorator[Function: Callable[..., Any]](
    sizes: list[str], buffers: list[str]
) -> Callable[[Function], Function]:
    """Disables Triton's specialization on the divisibility of `sizes` and on the alignment of `buffers`."""
    return cast(
        "Callable[[Function], Function]", triton.jit(do_not_specialize=sizes, do_not_specialize_on_alignment=buffers)
    )


@jit
def _return_argument(value: tl.tensor) -> tl.tensor:
    return value


# Older interpreters fail on `range(n)` for a run-time `n`, and the compiler does not pipeline `while` loops.
get_loop_bound: Callable[[Any], Any] = (lambda bound: bound.handle.data.item()) if IS_INTERPRETED else _return_argument
