"""Times `quantize` and `dequantize` on one tensor, with preallocated outputs. A pair holds one call of each."""

from functools import partial

import quantmill as qm

from benchmarks.timing import ERROR_BOUNDS, check_relative_error, compare_timings

OPERATIONS = ("quantize", "dequantize")


def build_conversion_pair(weight, scheme, out, method="absmax"):
    q = qm.quantize(weight, scheme, method)
    pair = partial(qm.quantize, weight, scheme, method, out=q), partial(qm.dequantize, q, out=out)
    check_conversion_pair(scheme, pair, weight, scheme, out)
    return pair


def check_conversion_pair(name, pair, weight, scheme, out):
    out.zero_()
    for step in pair:
        step()
    check_relative_error(name, out, weight, ERROR_BOUNDS[qm.Scheme.parse(scheme).value_type.bits])


def compare_pair_timings(case, quantmill_pair, baselines, limits, repeat_count=1):
    for index, operation in enumerate(OPERATIONS):
        comparisons = ({name: pair[index] for name, pair in pairs.items()} for pairs in (baselines, limits))
        yield compare_timings(f"{operation} {case}", quantmill_pair[index], *comparisons, repeat_count)


def compare_with_baselines(case, weight, scheme, out, baselines, repeat_count=1):
    for name, pair in baselines.items():
        check_conversion_pair(name, pair, weight, scheme, out)
    copy = partial(out.copy_, weight)
    return compare_pair_timings(
        case, build_conversion_pair(weight, scheme, out), baselines, {"copy": (copy, copy)}, repeat_count
    )
