"""Computes each block's amax by comparing raw bits, which also propagates NaN and infinity."""

from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.control_flow import emit_if, emit_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import load_value, update_atomic_max
from quantmill.backends.numba.codegen.vectors import U32, Value, clamp_min
from quantmill.backends.numba.intrinsics.floats import clear_sign_bits, upcast_elements
from quantmill.backends.numba.intrinsics.reduction import Reduction, reduce_blocks
from quantmill.backends.numba.intrinsics.row_codec import get_row_address
from quantmill.backends.numba.tiling import Tile, TileGrid


@define_intrinsic()
def compute_tile_amax(config: KernelConfig, grid: TileGrid, tile: Tile, x: Value, block_amax: Value) -> None:
    """Fills `block_amax` with raw bits of the tensor's dtype."""
    dtype = config.element_type

    def load_magnitudes(row: Value, col: Value, _: Value, count: Value | None) -> Value:
        address = get_row_address(config, grid, tile, x, row) + col * dtype.size
        return clear_sign_bits(load_value(address, dtype, LANES, count))

    reduce_blocks(config, grid, tile, Reduction(dtype, dtype, clamp_min, Value.reduce_max, load_magnitudes), block_amax)


@define_intrinsic()
def merge_block_amax(config: KernelConfig, block_count: Value, block_amax: Value, shared_amax: Value) -> None:
    """Atomically merges `block_amax` into the float32 array `shared_amax`, which other threads also update."""
    dtype = config.element_type
    for block in emit_loop(0, block_count):
        amax = upcast_elements(config, load_value(block_amax + block * dtype.size, dtype)).view(U32)
        with emit_if(amax > load_value(shared_amax + block * U32.size, U32)):
            update_atomic_max(shared_amax + block * U32.size, amax)
