"""Rounds one tile with feedback along both axes. Within a block, each vector lane evaluates one candidate scale."""

from typing import NamedTuple

from quantmill.backends.constants import CodeFormat, ScaleFormat
from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.control_flow import Variable, emit_if, emit_loop
from quantmill.backends.numba.codegen.kernel_config import LANES, KernelConfig
from quantmill.backends.numba.codegen.memory import allocate_stack, clear_bytes, copy_bytes, load_value, store_value
from quantmill.backends.numba.codegen.vectors import (
    F32,
    I64,
    U32,
    Operand,
    Value,
    clamp_max,
    clamp_min,
    make_constant,
    select_where,
    to_value,
)
from quantmill.backends.numba.intrinsics.codes import round_quotients
from quantmill.backends.numba.intrinsics.floats import clear_sign_bits
from quantmill.backends.numba.intrinsics.scales import round_up_scales
from quantmill.formats.floats import F32_MAX
from quantmill.formats.search import FEEDBACK_CANDIDATE_COUNT, MAX_FEEDBACK_TILE_EDGE, SearchFormat

assert LANES == FEEDBACK_CANDIDATE_COUNT
# A vector may start at any column of a row on the stack. The padding also prevents cache set conflicts.
_STACK_ROW_LENGTH = MAX_FEEDBACK_TILE_EDGE + LANES
# Columns whose feedback is accumulated in one loop. With a single one, the latency of the additions would be the limit.
_COLUMNS_PER_STEP = 2


class FeedbackAddresses(NamedTuple):
    """The addresses of the FeedbackBuffers."""

    errors: int
    mixed_errors: int
    values: int
    scales: int
    global_scale: int
    row_factor: int
    column_factor: int
    importance: int


class FeedbackShape(NamedTuple):
    row_count: int
    col_count: int
    tile_rows: int
    tile_cols: int
    block_cols: int


class _Floats:
    """A float32 array at a run-time address."""

    def __init__(self, address: Operand, offset: Operand = 0) -> None:
        self.address = to_value(address) + to_value(offset) * F32.size

    @classmethod
    def allocate_rows(cls, row_count: int = 1, row_length: int = _STACK_ROW_LENGTH) -> "_Floats":
        """The zeros keep subnormal garbage, which is slow, out of the lanes past the end of a row."""
        size = row_count * row_length * F32.size
        array = cls(allocate_stack(size))
        clear_bytes(array.address, size)
        return array

    def slice_from(self, offset: Operand) -> "_Floats":
        return _Floats(self.address, offset)

    def load_at(self, index: Operand, lanes: int | None = None) -> Value:
        return load_value(self.slice_from(index).address, F32, lanes)

    def store_at(self, index: Operand, value: Value) -> None:
        store_value(self.slice_from(index).address, value)

    def copy_from(self, source: "_Floats", count: Value) -> None:
        copy_bytes(self.address, source.address, count * F32.size)


@define_intrinsic()
def round_tile(
    config: KernelConfig,
    formats: tuple[CodeFormat, ScaleFormat, SearchFormat],
    shape: FeedbackShape,
    addresses: FeedbackAddresses,
    group: Value,
    first_row: Value,
    first_col: Value,
) -> None:
    row_count = clamp_max(to_value(shape.row_count) - first_row, shape.tile_rows)
    col_count = clamp_max(to_value(shape.col_count) - first_col, shape.tile_cols)
    errors, factor, transposed_factor = (_Floats.allocate_rows(MAX_FEEDBACK_TILE_EDGE + 1) for _ in range(3))
    mixed_errors, values, optimum = (_Floats.allocate_rows() for _ in range(3))
    for col in emit_loop(0, col_count):
        source = _Floats(addresses.column_factor, (first_col + col) * shape.col_count + first_col)
        factor.slice_from(col * _STACK_ROW_LENGTH).copy_from(source, col_count)
        for later_col in emit_loop(col + 1, (col // shape.block_cols + 1) * shape.block_cols):
            transposed_factor.store_at(later_col * _STACK_ROW_LENGTH + col, source.load_at(later_col))
    rounder = _BlockRounder(config, formats, to_value(shape.block_cols), _Floats(addresses.global_scale).load_at(0))
    for row in emit_loop(0, row_count):
        matrix_row = group * shape.row_count + first_row + row
        offset, row_errors = matrix_row * shape.col_count + first_col, errors.slice_from(row * _STACK_ROW_LENGTH)
        copies = list(zip((row_errors, mixed_errors, values), addresses[:3], strict=True))
        for copy, address in copies:
            copy.copy_from(_Floats(address, offset), col_count)
        coefficients = _Floats(addresses.row_factor, matrix_row * shape.row_count + first_row)
        for col in emit_loop(0, col_count, 2 * LANES):
            initial = mixed_errors.load_at(col, 2 * LANES)
            mixed_errors.store_at(col, _add_rows(initial, coefficients, errors.slice_from(col), row))
        for start in emit_loop(0, col_count, shape.block_cols):
            for index in emit_loop(0, shape.block_cols, LANES):
                col = start + index
                initial = mixed_errors.load_at(col, LANES) + values.load_at(col, LANES)
                optimum.store_at(index, _add_rows(initial, mixed_errors, factor.slice_from(col), start))
            scale_offset = offset + start if config.precomputed_scales else (offset + start) // shape.block_cols
            rounded = rounder.round_block(
                optimum,
                row_errors.slice_from(start),
                transposed_factor.slice_from(start * (_STACK_ROW_LENGTH + 1)),
                _Floats(addresses.importance, first_col + start),
                _Floats(addresses.scales, scale_offset),
            )
            for index in emit_loop(0, shape.block_cols):
                col, value = start + index, rounded.load_at(index * rounder.lanes)
                values.store_at(col, value)
                row_errors.store_at(col, row_errors.load_at(col) - value)
                mixed_errors.store_at(col, mixed_errors.load_at(col) - value)
        for copy, address in copies:
            _Floats(address, offset).copy_from(copy, col_count)


def _add_rows(initial: Value, coefficients: _Floats, matrix: _Floats, row_count: Value) -> Value:
    """Returns `initial` plus the first `row_count` rows of `matrix`, each multiplied by its coefficient."""
    total = Variable(initial)
    for row in emit_loop(0, row_count):
        total.value += matrix.load_at(row * _STACK_ROW_LENGTH, initial.lanes) * coefficients.load_at(row)
    return total.value


class _BlockRounder:
    def __init__(
        self,
        config: KernelConfig,
        formats: tuple[CodeFormat, ScaleFormat, SearchFormat],
        block_cols: Value,
        global_scale: Value,
    ) -> None:
        self._config, self._block_cols, self._global_scale = config, block_cols, global_scale
        self._code_format, self._scale_format, search_format = formats
        self.lanes = 1 if config.precomputed_scales else LANES
        # Both are [columns, candidates].
        self._rounded, self._errors = (_Floats.allocate_rows(MAX_FEEDBACK_TILE_EDGE, self.lanes) for _ in range(2))
        self._stored_scales = _Floats.allocate_rows(1, LANES)
        index = make_constant([float(lane - 1) for lane in range(LANES)], F32)
        targets = index * search_format.target_step + search_format.first_target
        self._targets = select_where(
            index < 0.0, to_value(self._code_format.half_range, F32).splat_lanes(LANES), targets
        )

    def round_block(
        self, optimum: _Floats, weights: _Floats, transposed_factor: _Floats, importance: _Floats, scales: _Floats
    ) -> _Floats:
        """Returns the rounded values, which have a stride of `self.lanes`."""
        if self._config.precomputed_scales:
            self._round_columns(optimum, weights, transposed_factor, importance, scales)
            return self._rounded
        amax = self._compute_amax(optimum, weights)
        stored, _ = round_up_scales(self._scale_format, amax / self._targets / self._global_scale)
        self._stored_scales.store_at(0, stored)
        effective = clamp_max(stored * self._global_scale, F32_MAX)
        ratios = effective / effective.shuffle_lanes([0] * LANES)
        costs = self._round_columns(optimum, weights, transposed_factor, importance, effective)
        best = _find_first_minimum(costs * (ratios * ratios))
        scales.store_at(0, self._stored_scales.load_at(best))
        return self._rounded.slice_from(best)

    def _compute_amax(self, optimum: _Floats, weights: _Floats) -> Value:
        amax, lane = Variable(make_constant([0] * LANES, U32)), make_constant(list(range(LANES)), U32)
        for col in emit_loop(0, self._block_cols, LANES):
            magnitudes = clear_sign_bits(optimum.load_at(col, LANES).view(U32))
            magnitudes = select_where(weights.load_at(col, LANES).is_equal(0.0), 0, magnitudes)
            amax.value = clamp_min(amax.value, select_where(lane < self._block_cols - col, magnitudes, 0))
        return amax.value.reduce_max().view(F32)

    def _round_columns(
        self,
        optimum: _Floats,
        weights: _Floats,
        transposed_factor: _Floats,
        importance: _Floats,
        scales: _Floats | Value,
    ) -> Value:
        """Returns each candidate's cost. `scales` has one entry for each column, or one lane for each candidate."""
        lanes, one = self.lanes, make_constant(1.0, F32)
        costs = Variable(make_constant([0.0] * lanes, F32))
        for first in emit_loop(0, self._block_cols, _COLUMNS_PER_STEP):
            cols = [first + index for index in range(_COLUMNS_PER_STEP)]
            targets = [Variable(optimum.load_at(col).splat_lanes(lanes)) for col in cols]
            for earlier_col in emit_loop(0, first):
                error = self._errors.load_at(earlier_col * lanes, lanes)
                for col, target in zip(cols, targets, strict=True):
                    target.value += error * transposed_factor.load_at(col * _STACK_ROW_LENGTH + earlier_col)
            for index, col in enumerate(cols):
                with emit_if(col < self._block_cols):
                    scale = scales.load_at(col, 1) if isinstance(scales, _Floats) else scales
                    quotients = targets[index].value * clamp_max(one / scale, F32_MAX)
                    nearest = Variable(round_quotients(self._config, self._code_format, quotients))
                    with emit_if(weights.load_at(col).is_equal(0.0)):
                        nearest.value = make_constant([0.0] * lanes, F32)
                    residual, rounded = quotients - nearest.value, nearest.value * scale
                    error = optimum.load_at(col) - rounded
                    costs.value += residual * residual * importance.load_at(col)
                    self._rounded.store_at(col * lanes, rounded)
                    self._errors.store_at(col * lanes, error)
                    for later_col, target in zip(cols[index + 1 :], targets[index + 1 :], strict=True):
                        target.value += error * transposed_factor.load_at(later_col * _STACK_ROW_LENGTH + col)
        return costs.value


def _find_first_minimum(costs: Value) -> Value:
    """Returns the lowest lane that has the minimum of the non-negative `costs`."""
    inverted = costs.view(U32) ^ 0xFFFFFFFF
    inverted_lanes = make_constant(list(reversed(range(LANES))), U32)
    return select_where(inverted.is_equal(inverted.reduce_max()), inverted_lanes, 0).reduce_max().to(I64) ^ LANES - 1
