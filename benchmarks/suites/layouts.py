"""Non-default layouts of an `int4` tensor, compared with a contiguous tensor of the same size."""

from functools import partial

import torch

import quantmill as qm

from benchmarks.conversions import build_conversion_pair, compare_pair_timings
from benchmarks.timing import allocate_like, compare_timings, create_random_weight


def run_suite(options):
    weight, (row_count, column_count) = create_random_weight(*options.shape), options.shape
    contiguous_pairs = {"contiguous": build_conversion_pair(weight, "int4", allocate_like(weight))}
    for case, x, scheme in [
        ("a transposed tensor", create_random_weight(column_count, row_count).T, "int4"),
        ("with `packed_dim=1`", weight, "int4,packed_dim=1"),
        ("with per-column scales", weight, "int4,block=-1x1"),
        ("a ragged last axis", create_random_weight(row_count, column_count - 3), "int4"),
    ]:
        yield from compare_pair_timings(case, build_conversion_pair(x, scheme, allocate_like(x)), {}, contiguous_pairs)
    view = qm.quantize(weight, "int4").transpose(0, 1)
    if not torch.equal(view.contiguous().codes(), view.codes()):
        raise SystemExit("contiguous() changes the codes")
    yield compare_timings(
        "`contiguous()` of a transposed view", view.contiguous, {}, {"quantize": partial(qm.quantize, weight, "int4")}
    )
