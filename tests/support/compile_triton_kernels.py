"""Compiles every Triton kernel, in configs that cover its branches, with the Triton version on `sys.path`."""

import torch
import triton

from quantmill.backends.triton import feedback, gemm, gemv, reduce, strided, tiled, vector

from benchmarks.gpu.compiled_code import compile_launch, record_feedback_launch, record_launches

TRANSPOSED_SCHEME = "q4f,block=128x1,packed_dim=1"
CASES = [
    ("quantize", "nvfp4", {}),
    ("quantize", "mxfp8", {"kind": "hardware"}),
    ("search", "int4", {}),
    ("dequantize", "nvfp4", {"kind": "hardware"}),
    ("quantize", "q8s,block=-1x1", {"kind": "tiled"}),
    ("quantize", "mxfp4,packed_dim=1", {"kind": "tiled"}),
    ("dequantize", TRANSPOSED_SCHEME, {"kind": "tiled", "transposed": ["data"]}),
    ("repack", TRANSPOSED_SCHEME, {"kind": "tiled", "transposed": ["data"]}),
    *(
        (operation, "e5m2,block=3x5,packed_dim=1", {"kind": "strided"})
        for operation in ("quantize", "errors", "dequantize", "repack")
    ),
    ("linear", "int4", {"shape": (256, 16384), "token_count": 2}),
    ("linear", "int4", {"kind": "gemm"}),
    ("linear", "q2s,block=32", {"kind": "gemm"}),
    ("linear", "fp8", {"kind": "gemm", "dtype": torch.float16}),
]

launches = [record_feedback_launch("triton", scheme) for scheme in ("nvfp4", "int8")]
for operation, scheme, options in CASES:
    launches += record_launches("triton", operation, scheme, **options)
for recorded in launches:
    assert compile_launch("triton", recorded, 90).spilled_bytes == 0, recorded.launch.config
compiled_names = {recorded.launch.config.kernel_name for recorded in launches}
modules = (feedback, gemm, gemv, reduce, strided, tiled, vector)
kernel_names = {
    name for module in modules for name, value in vars(module).items() if getattr(value, "do_not_specialize", ())
}
assert compiled_names == kernel_names, compiled_names ^ kernel_names
print(f"Triton {triton.__version__} compiles {len(compiled_names)} kernels")
