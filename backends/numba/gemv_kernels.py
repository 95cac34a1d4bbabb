"""The GEMV kernel functions: a worker that runs on each thread, and a driver that starts the workers."""

from collections.abc import Callable
from typing import NamedTuple

from quantmill.backends.constants import CodeFormat, ScaleFormat
from quantmill.backends.numba.codegen.compilation import define_intrinsic
from quantmill.backends.numba.codegen.memory import (
    call_function,
    fetch_and_add,
    load_records,
    load_value,
    spill_records,
    store_value,
)
from quantmill.backends.numba.codegen.vectors import F32, I64, make_constant
from quantmill.backends.numba.intrinsics.gemv import GemvShape, multiply_rows, permute_activations, write_output_row
from quantmill.backends.numba.intrinsics.row_codec import allocate_scratch
from quantmill.backends.numba.intrinsics.scales import decode_scales

_F32_BYTES = 4


class GemvArguments(NamedTuple):
    """The per-call arguments that the driver passes to the workers."""

    # Atomic counter of claimed work ranges. It is the first field, so that its address is the record's address.
    next_range: int
    range_count: int
    padded_tokens: int
    data: int
    scales: int
    # An address, or null for a one-level scheme.
    global_scale: int
    activations: int
    partial_sums: int


def make_worker_kernel(handle: int) -> Callable[[int], None]:
    def run_worker(address: int) -> None:
        arguments, shape, code_format, scale_format = _load_arguments(handle, address)
        effective_scales, tokens_per_group = allocate_scratch(handle), _get_tokens_per_group(handle)
        global_scale = _load_float(handle, arguments.global_scale) if arguments.global_scale else 1.0
        batch_count = (shape.out_features - 1) // shape.batch_rows + 1
        while True:
            range_index = _claim_work_range(handle, address)
            if range_index >= arguments.range_count:
                return
            task_count = batch_count * shape.split_count
            for task in range(
                task_count * range_index // arguments.range_count,
                task_count * (range_index + 1) // arguments.range_count,
            ):
                split, batch = divmod(task, batch_count)
                rows = (batch * shape.batch_rows, min((batch + 1) * shape.batch_rows, shape.out_features))
                cols = (split * shape.split_k_size, min((split + 1) * shape.split_k_size, shape.in_features))
                block_row, block = rows[0] // shape.block_rows, cols[0] // shape.block_cols
                scale_rows, scale_cols = (
                    (rows[1] - 1) // shape.block_rows + 1 - block_row,
                    (cols[1] - 1) // shape.block_cols + 1 - block,
                )
                # Full rows of scales are contiguous, so they are decoded in one call.
                run_count, length = (
                    (1, scale_rows * scale_cols) if scale_cols == shape.scale_cols else (scale_rows, scale_cols)
                )
                for run in range(run_count):
                    stored = arguments.scales + ((block_row + run) * shape.scale_cols + block) * scale_format.size
                    decode_scales(
                        handle, scale_format, length, stored, global_scale, effective_scales + run * length * _F32_BYTES
                    )
                for token in range(0, arguments.padded_tokens, tokens_per_group):
                    partial_sums = (
                        arguments.partial_sums
                        + (split * arguments.padded_tokens + token) * shape.out_features * _F32_BYTES
                    )
                    activations = arguments.activations + token * shape.token_bytes
                    multiply_rows(
                        handle,
                        shape,
                        code_format,
                        rows,
                        cols,
                        arguments.data,
                        (effective_scales, scale_cols * _F32_BYTES),
                        activations,
                        partial_sums,
                    )

    return run_worker


def make_driver_kernel(handle: int) -> Callable[..., None]:
    def run_gemv(
        shape: GemvShape,
        code_format: CodeFormat,
        scale_format: ScaleFormat,
        team: tuple[int, int, int],
        weight: tuple[int, int, int],
        x: tuple[int, int, int, int],
        bias: tuple[int, int],
        out: tuple[int, int],
        workspace: int,
    ) -> None:
        """`team` is (address of GOMP_parallel, address of the worker, thread count)."""
        gomp_parallel, worker, thread_count = team
        (x_address, x_stride, token_count, padded_tokens), (out_address, out_stride) = x, out
        factors = allocate_scratch(handle)
        for token in range(padded_tokens):
            # The last token group is padded by repeating the last token.
            source = x_address + min(token, token_count - 1) * x_stride
            _store_float(
                handle,
                factors + token * _F32_BYTES,
                permute_activations(
                    handle, code_format, shape.in_features, source, workspace + token * shape.token_bytes
                ),
            )
        partial_sums, token_sum_bytes = workspace + padded_tokens * shape.token_bytes, shape.out_features * _F32_BYTES
        arguments = GemvArguments(
            0,
            1 if thread_count == 1 else 8 * thread_count,
            padded_tokens,
            weight[0],
            weight[1],
            weight[2],
            workspace,
            partial_sums,
        )
        address = _spill_records(handle, (arguments, shape, code_format, scale_format))
        if thread_count == 1:
            _call_function(handle, worker, address)
        else:
            _call_function(handle, gomp_parallel, worker, address, thread_count, 0)
        for token in range(token_count):
            factor = _load_float(handle, factors + token * _F32_BYTES)
            write_output_row(
                handle,
                shape,
                (partial_sums + token * token_sum_bytes, padded_tokens * token_sum_bytes),
                factor,
                bias,
                out_address + token * out_stride,
            )

    return run_gemv


_RECORD_TYPES = (GemvArguments, GemvShape, CodeFormat, ScaleFormat)
_load_arguments = define_intrinsic(returns=_RECORD_TYPES)(lambda _, address: load_records(address, _RECORD_TYPES))
_spill_records = define_intrinsic(returns=int)(lambda _, records: spill_records(records))
_claim_work_range = define_intrinsic(returns=int)(lambda _, address: fetch_and_add(address, 1))
_call_function = define_intrinsic()(lambda _, function, *arguments: call_function(function, *arguments))
_load_float = define_intrinsic(returns=float)(lambda _, address: load_value(address, F32))
_store_float = define_intrinsic()(lambda _, address, value: store_value(address, value.to(F32)))
_get_tokens_per_group = define_intrinsic(returns=int)(lambda config: make_constant(config.tokens_per_group, I64))
