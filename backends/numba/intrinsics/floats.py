"""Conversions between a tensor's dtype and float32."""

from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.vectors import F16, F32, U16, U32, Value, clamp_max, clamp_min


def upcast_elements(config: KernelConfig, elements: Value) -> Value:
    if config.float_name == "bf16":
        return (elements.to(U32) << 16).view(F32)
    return elements.view(F16).to(F32) if config.float_name == "f16" else elements.view(F32)


def clear_sign_bits(elements: Value) -> Value:
    return elements & (1 << (elements.dtype.bits - 1)) - 1


def downcast_saturating(config: KernelConfig, values: Value) -> Value:
    max_value = config.float_type.max_value
    return downcast_values(config, clamp_min(clamp_max(values, max_value), -max_value))


def downcast_values(config: KernelConfig, values: Value) -> Value:
    """Rounds to nearest even. A NaN is preserved unless its payload is all ones."""
    if config.float_name == "bf16":
        # Uses integer arithmetic, because the hardware conversion flushes subnormals.
        bits = values.view(U32)
        return (bits + 0x7FFF + (bits >> 16 & 1)).view(U16).shuffle_lanes(range(1, 2 * LANES, 2))
    return values.to(F16) if config.float_name == "f16" else values
