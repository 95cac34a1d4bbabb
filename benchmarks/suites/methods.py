"""Time of the `search` method, compared with `absmax`."""

from quantmill.formats.presets import PRESETS

from benchmarks.conversions import build_conversion_pair
from benchmarks.timing import allocate_like, compare_timings, create_random_weight


def run_suite(options):
    weight = create_random_weight(*options.shape)
    out = allocate_like(weight)
    for scheme in ("int4,block=32", *PRESETS):
        search, absmax = (build_conversion_pair(weight, scheme, out, method)[0] for method in ("search", "absmax"))
        yield compare_timings(f"search `{scheme}`", search, {}, {"`absmax`": absmax})
