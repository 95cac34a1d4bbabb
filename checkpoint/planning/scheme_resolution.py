"""Resolves the requested scheme for one layer. Only the keys that the user did not specify can change."""

from dataclasses import replace
from typing import NamedTuple

import torch

from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.checkpoint.architectures.layers import PartitionAxis
from quantmill.checkpoint.output_formats.base import OutputFormat
from quantmill.checkpoint.plan import PartitionShape
from quantmill.formats.errors import SchemeError
from quantmill.formats.floats import FLOATS
from quantmill.formats.geometry import get_declared_extents
from quantmill.formats.scheme import Scheme
from quantmill.formats.scheme_text import format_block, parse_scheme_text

# The block sizes that the preset int4 can use, in order of preference. vLLM has kernels for all of them.
_INT4_BLOCK_SIZES = (128, 64, 32)


class ResolvedScheme(NamedTuple):
    # None if the layer must be kept.
    scheme: Scheme | None
    note: str = ""


class SchemeResolver:
    def __init__(self, requested: Scheme | str, load_dtype: torch.dtype, output_format: OutputFormat) -> None:
        scheme, self._format = Scheme.parse(requested), output_format
        text = parse_scheme_text(requested) if isinstance(requested, str) else None
        self._has_preset_block = bool(text and text.preset and "block" not in text.overridden)
        self.is_block_resizable = bool(self._has_preset_block and text and text.preset == "int4")
        uses_load_dtype = text and (text.preset or output_format.requires_model_dtype_scales)
        if text and uses_load_dtype and "scale" not in text.overridden and scheme.scale in FLOATS:
            scheme = replace(scheme, scale=FLOAT_TYPES[load_dtype].name)
        self._scheme = output_format.adapt_scheme(scheme, load_dtype)

    def resolve_scheme(self, partition: PartitionShape, input_axis_first: bool, ndim: int) -> ResolvedScheme:
        if input_axis_first and not self._format.supports_input_axis_first:
            raise SchemeError(f"{self._format.name} holds no calibrated Conv1D layer; use --format native")
        scheme, note = self._resolve_block(partition)
        return ResolvedScheme(_transpose_scheme(scheme, ndim) if scheme and input_axis_first else scheme, note)

    def _resolve_block(self, partition: PartitionShape) -> ResolvedScheme:
        block = self._scheme.block
        # A tile can be partial at the edge of a matrix, but not at a partition boundary.
        if block is None or (len(block) > 1 and partition.partition_axis is None):
            return ResolvedScheme(self._scheme)
        axis = partition.partition_axis if len(block) > 1 else PartitionAxis.INPUTS
        is_input_axis = axis is PartitionAxis.INPUTS
        size, extent = (partition.in_features, block[-1]) if is_input_axis else (partition.out_features, block[-2])
        if size % extent == 0:
            return ResolvedScheme(self._scheme)
        axis_label = f"{size} {axis}" + (" on each rank" if axis == partition.partition_axis else "")
        for block_size in _INT4_BLOCK_SIZES if self.is_block_resizable else ():
            if size % block_size == 0:
                note = f"block {block_size}, since {extent} does not divide {axis_label}"
                return ResolvedScheme(replace(self._scheme, block=(block_size,)), note)
        if self._format.supports_partial_blocks:
            return ResolvedScheme(self._scheme)
        if self._has_preset_block:
            return ResolvedScheme(None, f"no block that loaders take divides {axis_label}")
        raise SchemeError(
            f"block={format_block(block)} does not divide {axis_label}, as {self._format.name} requires; "
            "choose a divisor, use the preset's block, or keep these layers"
        )


def _transpose_scheme(scheme: Scheme, ndim: int) -> Scheme:
    """Swaps the last two axes."""
    *leading_extents, row_extent, column_extent = get_declared_extents(scheme, ndim)
    packed_dim = {0: 1, 1: 0}.get(scheme.packed_dim, scheme.packed_dim)
    return replace(scheme, block=scheme.block and (*leading_extents, column_extent, row_extent), packed_dim=packed_dim)
