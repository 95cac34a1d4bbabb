"""Value types, scale types, block shapes and dtypes, compared with the nearest preset's time per byte."""

import torch

import quantmill as qm
from quantmill.formats.scales import SCALES
from quantmill.formats.values import VALUES

from benchmarks.conversions import build_conversion_pair, compare_pair_timings
from benchmarks.timing import allocate_like, create_random_weight

BLOCKS = ("7", "8", "16", "48", "100", "256", "row", "tensor", "32x32", "128x128", "-1x1")
SCHEMES = [
    *(f"{value},block=64,scale=bf16" for value in VALUES),
    *(f"q4s,block=32,scale={scale}" for scale in SCALES),
    *(f"q4s,block={block},scale=bf16" for block in BLOCKS),
    "q4s,block=32,scale=ue4m3,two_level=true",
]
OTHER_DTYPES = [(preset, dtype) for dtype in ("float16", "float32") for preset in ("int4", "int8", "fp8", "nvfp4")]


def get_nearest_preset(scheme):
    if scheme.value_type.minifloat is None:
        return "int8" if scheme.value_type.bits == 8 else "int4"
    return "fp8" if scheme.value_type.bits == 8 else "nvfp4" if scheme.two_level else "mxfp4"


def run_suite(options):
    weights = {
        name: create_random_weight(*options.shape, dtype=getattr(torch, name))
        for name in ("bfloat16", "float16", "float32")
    }
    outputs = {name: allocate_like(weight) for name, weight in weights.items()}
    cases = [(scheme_text, "bfloat16") for scheme_text in SCHEMES] + OTHER_DTYPES
    for scheme_text, dtype in cases[:: 4 if options.quick else 1]:
        preset = get_nearest_preset(qm.Scheme.parse(scheme_text))
        scheme_arguments = weights[dtype], scheme_text, outputs[dtype]
        preset_arguments = weights["bfloat16"], preset, outputs["bfloat16"]
        byte_ratio = _count_transferred_bytes(*scheme_arguments) / _count_transferred_bytes(*preset_arguments)
        case = f"`{scheme_text}`" + f", {dtype}" * (dtype != "bfloat16")
        limits = {f"`{preset}`": build_conversion_pair(*preset_arguments)}
        for result in compare_pair_timings(case, build_conversion_pair(*scheme_arguments), {}, limits):
            yield result._replace(limits={name: seconds * byte_ratio for name, seconds in result.limits.items()})


def _count_transferred_bytes(weight, scheme, _):
    return weight.nbytes + qm.quantize(weight, scheme).nbytes
