"""Scalars and vectors whose operators emit LLVM instructions.

Numba's auto-vectorized loops are about three times slower, so the inner loops use these types. LLVM lowers them to
AVX2, AVX-512 or NEON. No instruction has a fast-math flag, so the results are identical on all of them.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from llvmlite import ir
from numba.core import cgutils

BUILDER: ContextVar[Any] = ContextVar("builder")


class ScalarType(NamedTuple):
    """The type of one lane. `category` is "f" (float), "i" (signed integer) or "u" (unsigned integer)."""

    category: str
    bits: int

    @property
    def size(self) -> int:
        return self.bits // 8

    def to_llvm(self, lanes: int | None = None) -> Any:
        float_types = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
        lane_type = float_types[self.bits]() if self.category == "f" else ir.IntType(self.bits)
        return ir.VectorType(lane_type, lanes) if lanes else lane_type


BOOL, U8, U16, U32 = (ScalarType("u", bits) for bits in (1, 8, 16, 32))
I8, I16, I32, I64 = (ScalarType("i", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (ScalarType("f", bits) for bits in (16, 32, 64))


def _make_arithmetic_operator(**instructions: str) -> Callable[["Value", "Operand"], "Value"]:
    def emit_instruction(self: "Value", other: "Operand") -> "Value":
        a, b = _broadcast_operands(self, other)
        return Value(getattr(BUILDER.get(), instructions[a.dtype.category])(a.ir, b.ir), a.dtype)

    return emit_instruction


def _make_comparison_operator(symbol: str) -> Callable[["Value", "Operand"], "Value"]:
    def emit_comparison(self: "Value", other: "Operand") -> "Value":
        a, b = _broadcast_operands(self, other)
        method = {"f": "fcmp_ordered", "i": "icmp_signed", "u": "icmp_unsigned"}[a.dtype.category]
        return Value(getattr(BUILDER.get(), method)(symbol, a.ir, b.ir), BOOL)

    return emit_comparison


class Value:
    """A scalar or a vector. A scalar operand of a vector operation is converted to its dtype and broadcast."""

    def __init__(self, value: Any, dtype: ScalarType) -> None:
        self.ir = value
        self.dtype = dtype
        self.lanes: int | None = getattr(value.type, "count", None)

    __add__ = __radd__ = _make_arithmetic_operator(f="fadd", i="add", u="add")
    __sub__ = _make_arithmetic_operator(f="fsub", i="sub", u="sub")
    __mul__ = __rmul__ = _make_arithmetic_operator(f="fmul", i="mul", u="mul")
    __truediv__ = _make_arithmetic_operator(f="fdiv")
    # Only sizes and offsets are divided, and unsigned division by a constant is cheaper.
    __floordiv__ = _make_arithmetic_operator(i="udiv", u="udiv")
    __and__ = _make_arithmetic_operator(i="and_", u="and_")
    __or__ = _make_arithmetic_operator(i="or_", u="or_")
    __xor__ = _make_arithmetic_operator(i="xor", u="xor")
    __lshift__ = _make_arithmetic_operator(i="shl", u="shl")
    __rshift__ = _make_arithmetic_operator(i="ashr", u="lshr")
    __lt__ = _make_comparison_operator("<")
    __le__ = _make_comparison_operator("<=")
    __gt__ = _make_comparison_operator(">")
    is_equal = _make_comparison_operator("==")

    def __bool__(self) -> bool:
        raise TypeError("a run-time Value cannot be converted to bool; use `emit_if` or `select_where`")

    def to(self, dtype: ScalarType) -> "Value":
        """Converts the value of each lane to `dtype`."""
        source, is_upcast = self.dtype, dtype.bits > self.dtype.bits
        if source.category == "f":
            method = ("fpext" if is_upcast else "fptrunc") if dtype.category == "f" else "fptosi"
        elif dtype.category == "f":
            method = "sitofp"
        else:
            method = ("sext" if source.category == "i" else "zext") if is_upcast else "trunc"
        return Value(getattr(BUILDER.get(), method)(self.ir, dtype.to_llvm(self.lanes)), dtype)

    def view(self, dtype: ScalarType) -> "Value":
        """Reinterprets the bits as lanes of `dtype`."""
        lanes = self.lanes and self.lanes * self.dtype.bits // dtype.bits
        return Value(BUILDER.get().bitcast(self.ir, dtype.to_llvm(lanes)), dtype)

    def splat_lanes(self, lanes: int) -> "Value":
        single = BUILDER.get().insert_element(ir.Constant(self.dtype.to_llvm(1), None), self.ir, I32.to_llvm()(0))
        return Value(single, self.dtype).shuffle_lanes([0] * lanes)

    def shuffle_lanes(self, indices: Iterable[int], second: "Value | None" = None) -> "Value":
        """Returns the lanes at `indices` of this vector concatenated with `second`."""
        other = self if second is None else second
        return Value(BUILDER.get().shuffle_vector(self.ir, other.ir, make_constant(list(indices), I32).ir), self.dtype)

    def repeat_lanes(self, times: int) -> "Value":
        """Repeats each lane `times` times consecutively."""
        assert self.lanes
        return self.shuffle_lanes(lane // times for lane in range(self.lanes * times))

    def reduce_max(self) -> "Value":
        """Returns the maximum of the lanes, which must be unsigned."""
        return Value(call_llvm(f"vector.reduce.umax.{self.suffix}", self.dtype.to_llvm(), self.ir), self.dtype)

    def reduce_sum(self) -> "Value":
        """Returns the sum of the lanes, by a pairwise reduction in a fixed order."""
        assert self.lanes
        if self.lanes == 1:
            return Value(BUILDER.get().extract_element(self.ir, I32.to_llvm()(0)), self.dtype)
        halved: Value = self.shuffle_lanes(range(self.lanes // 2)) + self.shuffle_lanes(
            range(self.lanes // 2, self.lanes)
        )
        return halved.reduce_sum()

    def round_lanes(self, rounding_mode: Literal["ceil", "rint"]) -> "Value":
        return Value(call_llvm(f"{rounding_mode}.{self.suffix}", self.ir.type, self.ir), self.dtype)

    @property
    def suffix(self) -> str:
        return f"v{self.lanes}{'f' if self.dtype.category == 'f' else 'i'}{self.dtype.bits}"


Operand = Value | int | float


def make_constant(number: float | Sequence[float], dtype: ScalarType) -> Value:
    lanes = len(number) if isinstance(number, Sequence) else None
    return Value(ir.Constant(dtype.to_llvm(lanes), number), dtype)


def to_value(operand: Operand, dtype: ScalarType = I64) -> Value:
    return operand.to(dtype) if isinstance(operand, Value) else make_constant(operand, dtype)


def select_where(condition: Value, a: Operand, b: Operand) -> Value:
    a, b = _broadcast_operands(a, b)
    return Value(BUILDER.get().select(condition.ir, a.ir, b.ir), a.dtype)


def clamp_max(x: Value, limit: Operand) -> Value:
    """Propagates a NaN in `x`."""
    return select_where(x > limit, limit, x)


def clamp_min(x: Value, limit: Operand) -> Value:
    """Propagates a NaN in `x`."""
    return select_where(x < limit, limit, x)


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Returns `a * b + c`. For GEMV only, because the result differs on a CPU without FMA."""
    return Value(call_llvm(f"fmuladd.{a.suffix}", a.ir.type, a.ir, b.ir, c.ir), a.dtype)


def call_llvm(name: str, result_type: Any, *arguments: Any) -> Any:
    builder = BUILDER.get()
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def _broadcast_operands(a: Operand, b: Operand) -> tuple[Value, Value]:
    values = [operand for operand in (a, b) if isinstance(operand, Value)]
    template = next((value for value in values if value.lanes), values[0])

    def broadcast_operand(operand: Operand) -> Value:
        if isinstance(operand, Value) and operand.lanes:
            return operand
        scalar = to_value(operand, template.dtype)
        return scalar.splat_lanes(template.lanes) if template.lanes else scalar

    return broadcast_operand(a), broadcast_operand(b)
