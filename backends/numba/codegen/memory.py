"""Loads and stores of vectors, at byte addresses held in 64-bit integers."""

import itertools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from quantmill.backends.numba.codegen.control_flow import Variable, emit_if_else
from quantmill.backends.numba.codegen.vectors import (
    BUILDER,
    F64,
    I32,
    I64,
    U8,
    Operand,
    ScalarType,
    Value,
    call_llvm,
    clamp_max,
    make_constant,
    to_value,
)

CACHE_LINE = 64


def allocate_stack(size: int) -> Value:
    """Returns the address of `size` bytes that are valid until the calling Numba function returns."""
    builder = BUILDER.get()
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(U8.to_llvm(), size))
    memory.align = CACHE_LINE
    return Value(builder.ptrtoint(memory, I64.to_llvm()), I64)


def load_value(address: Operand, dtype: ScalarType, lanes: int | None = None, count: Value | None = None) -> Value:
    """With `count`, reads only that many lanes, and the others are zero."""
    if count is not None:
        assert lanes
        address = copy_with_padding(address, count * dtype.size, lanes * dtype.size)
    return Value(BUILDER.get().load(_to_pointer(address, dtype.to_llvm(lanes)), align=1), dtype)


def load_words(address: Value, size: int, available: Value) -> Value:
    """Loads `available` bytes and zero-pads them to `size`. A multiple of 4 bytes uses one masked load."""
    loaded, vector_type = Variable(make_constant([0] * size, U8)), I32.to_llvm(size // I32.size)
    for is_word_multiple in emit_if_else((available & 3).is_equal(0)):
        if is_word_multiple:
            mask = (make_constant(list(range(0, size, I32.size)), I32) < clamp_max(available, size)).ir
            name = f"masked.load.v{vector_type.count}i32.p0"
            loaded.value = Value(
                call_llvm(
                    name, vector_type, _to_pointer(address, vector_type), I32.to_llvm()(1), mask, vector_type(None)
                ),
                I32,
            ).view(U8)
        else:
            loaded.value = load_value(address, U8, size, clamp_max(available, size))
    return loaded.value


def store_value(address: Operand, value: Value, count: Value | None = None) -> None:
    """With `count`, writes only that many lanes."""
    if count is None:
        BUILDER.get().store(value.ir, _to_pointer(address, value.ir.type), align=1)
    else:
        assert value.lanes
        staging = allocate_stack(value.lanes * value.dtype.size)
        store_value(staging, value)
        copy_bytes(address, staging, count * value.dtype.size)


def update_atomic_max(address: Value, value: Value) -> None:
    """Atomically sets the unsigned integer at `address` to the maximum of itself and `value`."""
    BUILDER.get().atomic_rmw("umax", _to_pointer(address, value.ir.type), value.ir, "monotonic")


def fetch_and_add(address: Value, amount: Operand) -> Value:
    """Atomically adds `amount` to the int64 at `address`, and returns the previous value."""
    return Value(
        BUILDER.get().atomic_rmw("add", _to_pointer(address, I64.to_llvm()), to_value(amount).ir, "monotonic"), I64
    )


def spill_records(records: Sequence[Sequence[Value]]) -> Value:
    """Stores the records' 64-bit fields on the stack and returns their address, for `load_records`."""
    fields = [field for record in records for field in record]
    address = allocate_stack(I64.size * len(fields))
    for index, field in enumerate(fields):
        store_value(address + index * I64.size, field)
    return address


def load_records(address: Value, classes: Sequence[Any]) -> list[list[Value]]:
    offsets = itertools.count(0, I64.size)
    record_dtypes = (
        [F64 if dtype is float else I64 for dtype in record_class.__annotations__.values()] for record_class in classes
    )
    return [[load_value(address + next(offsets), dtype) for dtype in record] for record in record_dtypes]


def call_function(function: Value, *arguments: Value) -> None:
    """Calls the C function at address `function`, which takes integers or pointers and returns void."""
    signature = ir.FunctionType(ir.VoidType(), [I64.to_llvm()] * len(arguments))
    BUILDER.get().call(_to_pointer(function, signature), [argument.ir for argument in arguments])


def prefetch_range(address: Value, size: int, level: int = 2) -> None:
    """Prefetches `size` bytes into cache `level`. An unmapped address does not fault."""
    read, locality, data = (I32.to_llvm()(flag) for flag in (0, 4 - level, 1))
    for offset in range(0, size, CACHE_LINE):
        call_llvm("prefetch.p0", ir.VoidType(), _to_pointer(address + offset), read, locality, data)


def clear_bytes(address: Operand, size: Operand) -> None:
    cgutils.memset(BUILDER.get(), _to_pointer(address), to_value(size).ir, 0)


def copy_with_padding(address: Operand, size: Value, padded_size: int) -> Value:
    """Copies `size` bytes to a zero-padded stack buffer, so that full vectors can be loaded at the end of a tensor."""
    copy = allocate_stack(padded_size)
    clear_bytes(copy, padded_size)
    copy_bytes(copy, address, size)
    return copy


def copy_bytes(target: Operand, source: Operand, size: Value) -> None:
    cgutils.raw_memcpy(BUILDER.get(), _to_pointer(target), _to_pointer(source), size.ir, 1)


def _to_pointer(address: Operand, pointee: Any = None) -> Any:
    return BUILDER.get().inttoptr(to_value(address).ir, (pointee or U8.to_llvm()).as_pointer())
