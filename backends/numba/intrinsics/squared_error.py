"""The squared error between a tensor and its dequantized values."""

from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.control_flow import Variable, emit_vector_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import load_value
from quantmill.backends.numba.codegen.vectors import F64, Value, make_constant
from quantmill.backends.numba.intrinsics.floats import upcast_elements


@define_intrinsic(returns=float)
def sum_squares(config: KernelConfig, element_count: Value, x: Value, subtrahend: Value | None = None) -> Value:
    """Returns the sum of (x - subtrahend)² in float64, where the square of a float32 cannot overflow or underflow."""
    dtype = config.element_type
    total = Variable(make_constant([0.0] * LANES, F64))
    for offset, count in emit_vector_loop(0, element_count, LANES):
        values = upcast_elements(config, load_value(x + offset * dtype.size, dtype, LANES, count))
        if subtrahend is not None:
            values -= upcast_elements(config, load_value(subtrahend + offset * dtype.size, dtype, LANES, count))
        total.value += values.to(F64) * values.to(F64)
    return total.value.reduce_sum()
