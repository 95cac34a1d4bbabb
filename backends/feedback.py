"""Rounding with error feedback along both axes: the kernel interface, and the wavefront that runs any kernel.

With E the weight minus its rounded values, the loss is a weighted sum of the squares of `L @ E @ U`, where L is unit
lower triangular and U unit upper triangular. An element therefore depends only on earlier rows and earlier columns, and
the tiles of one antidiagonal are independent. Matmuls compute the feedback between tiles, and a kernel the rest.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from quantmill.backends.kernel import Kernel
from quantmill.formats.geometry import ceil_div
from quantmill.formats.scheme import Scheme
from quantmill.formats.search import FEEDBACK_CANDIDATE_COUNT, MAX_FEEDBACK_TILE_EDGE


def has_searched_scales(scheme: Scheme) -> bool:
    """Returns whether the kernel chooses the scales, for which the columns of a block must be rounded consecutively.

    It cannot for blocks that span several rows or tiles. A power-of-two scale has too few candidates to gain as much as
    an unconstrained column order does.
    """
    block = scheme.block or ()
    return len(block) == 1 and 0 < block[0] <= MAX_FEEDBACK_TILE_EDGE and scheme.scale_type.mantissa_bits > 0


def get_block_cols(scheme: Scheme) -> int:
    """Returns the number of columns that a kernel rounds in one step."""
    return scheme.block[0] if scheme.block and has_searched_scales(scheme) else FEEDBACK_CANDIDATE_COUNT


@dataclass(frozen=True)
class FeedbackProblem:
    """Independent groups of `row_count` rows. `col_count` and `tile_cols` are multiples of `block_cols`."""

    scheme: Scheme
    group_count: int
    row_count: int
    col_count: int
    # At most MAX_FEEDBACK_TILE_EDGE. The last tile of an axis may be smaller.
    tile_rows: int
    tile_cols: int

    @property
    def block_cols(self) -> int:
        return get_block_cols(self.scheme)

    @property
    def diagonal_count(self) -> int:
        return ceil_div(self.row_count, self.tile_rows) + ceil_div(self.col_count, self.tile_cols) - 1

    def get_row_tiles(self, diagonal: int) -> range:
        """Returns the row index of each tile whose row and column indices add up to `diagonal`."""
        first = max(0, diagonal + 1 - ceil_div(self.col_count, self.tile_cols))
        return range(first, min(diagonal + 1, ceil_div(self.row_count, self.tile_rows)))

    def get_tiles(self, diagonal: int) -> list[tuple[slice, slice]]:
        """Returns the rows and the columns of each tile of `diagonal`."""
        starts = ((tile * self.tile_rows, (diagonal - tile) * self.tile_cols) for tile in self.get_row_tiles(diagonal))
        return [
            (
                slice(row, min(row + self.tile_rows, self.row_count)),
                slice(col, min(col + self.tile_cols, self.col_count)),
            )
            for row, col in starts
        ]


class FeedbackBuffers(NamedTuple):
    """Row-major float32 tensors. A kernel overwrites its tiles of the first three, which are [groups, rows, cols]."""

    # Before: the weight. After: E.
    errors: Tensor
    # Before: the weight plus the feedback from the tiles above. After: L @ E.
    mixed_errors: Tensor
    # Before: the feedback from the tiles to the left. After: each code's value times its effective scale.
    values: Tensor
    # If `has_searched_scales`, receives each block's stored scale. Otherwise holds each element's effective scale.
    scales: Tensor
    # One element, which is 1 for a single-level scheme.
    global_scale: Tensor
    # L of each group, as [groups, rows, rows]. Only the entries below the diagonal are read.
    row_factor: Tensor
    # U, in which the rows above each diagonal block are multiplied by that block's inverse. The feedback from earlier
    # blocks then gives the unquantized optimum of a block, whose amax determines the candidate scales.
    column_factor: Tensor
    # The weight of each column's squared error in the loss, in (0, 1].
    importance: Tensor


class FeedbackKernel(Kernel):
    operations = ("feedback",)

    @abstractmethod
    def round_tiles(self, problem: FeedbackProblem, buffers: FeedbackBuffers, diagonal: int) -> None:
        """Rounds the tiles of `diagonal` in every group, exactly as the reference does, except for the sign of zero."""


def run_wavefront(kernel: FeedbackKernel, problem: FeedbackProblem, buffers: FeedbackBuffers) -> None:
    """Rounds all tiles. `errors` and `mixed_errors` must hold the weight, and `values` zeros."""
    errors, mixed_errors, values = buffers[:3]
    column_factor = buffers.column_factor.expand(problem.group_count, -1, -1)
    for diagonal in range(problem.diagonal_count):
        for rows, cols in problem.get_tiles(diagonal):
            above, left = slice(rows.start), slice(cols.start)
            if rows.start:
                mixed_errors[:, rows, cols].baddbmm_(buffers.row_factor[:, rows, above], errors[:, above, cols])
            if cols.start:
                values[:, rows, cols].baddbmm_(mixed_errors[:, rows, left], column_factor[:, left, cols])
        kernel.round_tiles(problem, buffers, diagonal)
