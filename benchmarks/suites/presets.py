"""Each preset and ggml's two integer formats, compared with torch or torchao and with the nearest ggml format."""

import quantmill as qm
from quantmill.formats.presets import PRESETS

from benchmarks.baselines.ggml_baseline import build_ggml_pairs
from benchmarks.baselines.torch_baselines import build_torch_pairs
from benchmarks.conversions import compare_with_baselines
from benchmarks.timing import allocate_like, create_random_weight


def run_suite(options):
    weight = create_random_weight(*options.shape)
    out = allocate_like(weight)
    for scheme_text in (*PRESETS, "q4f,block=32,scale=f16", "q8s,block=32,scale=f16"):
        scheme = qm.Scheme.parse(scheme_text)
        baselines = build_ggml_pairs(scheme, weight, out)
        baselines |= build_torch_pairs(scheme, weight, out, include_compiled=not options.quick)
        yield from compare_with_baselines(f"`{scheme_text}`", weight, scheme_text, out, baselines)
