"""Run-time loops and branches for vector code. Each Python loop body runs once, to emit its instructions."""

from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import cgutils

from quantmill.backends.numba.codegen.vectors import BUILDER, I64, Operand, Value, to_value


class Variable:
    """A mutable value for use across loop iterations and branches. LLVM promotes it to registers."""

    def __init__(self, initial: Value) -> None:
        self._dtype = initial.dtype
        self._slot = cgutils.alloca_once(BUILDER.get(), initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(BUILDER.get().load(self._slot), self._dtype)

    @value.setter
    def value(self, value: Value) -> None:
        BUILDER.get().store(value.ir, self._slot)


@contextmanager
def emit_if(condition: Value) -> Iterator[None]:
    with BUILDER.get().if_then(condition.ir):
        yield


def emit_if_else(condition: Value) -> Iterator[bool]:
    """Yields True while emitting the branch for a true `condition`, then False while emitting the else branch."""
    with BUILDER.get().if_else(condition.ir) as (then, otherwise):
        with then:
            yield True
        with otherwise:
            yield False


def emit_loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    with cgutils.for_range_slice(BUILDER.get(), *(to_value(bound).ir for bound in (start, stop, step))) as (index, _):
        yield Value(index, I64)


def emit_vector_loop(start: Operand, stop: Operand, step: int) -> Iterator[tuple[Value, Value | None]]:
    """Yields (offset, None) in a loop over the full vectors, then (offset, count) for the remainder, if any."""
    end = to_value(stop)
    remainder_start = (end - start) // step * step + start
    for offset in emit_loop(start, remainder_start, step):
        yield offset, None
    with emit_if(remainder_start < end):
        yield remainder_start, end - remainder_start
