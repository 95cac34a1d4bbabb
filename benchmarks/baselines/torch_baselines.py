"""Quantization and dequantization with torch and torchao, eager and compiled, and torch's int4 matmul."""

from functools import partial

import torch

from benchmarks.timing import allocate_like

_E2M1_THRESHOLDS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def _view_as_blocks(x, scheme):
    block_rows, block_cols = (1, *scheme.block)[-2:]
    return x.view(len(x) // block_rows, block_rows, -1, x.shape[1] if block_cols == -1 else block_cols)


def _quantize_with_torch(x, scheme):
    """quantmill's arithmetic in torch operators, except that scales are not rounded up."""
    value_type, blocks = scheme.value_type, _view_as_blocks(x.float(), scheme)
    scales = (blocks.abs().amax(dim=(1, 3), keepdim=True) / value_type.half_range).clamp_min(2.0**-126)
    if scheme.two_level:
        global_scale = scales.amax() / 448
        scales = (scales / global_scale).clamp_min(2.0**-6) * global_scale
    quotients = (blocks / scales).clamp(value_type.quant_min, value_type.quant_max).view(x.shape)
    if value_type.name == "e4m3":
        return quotients.to(torch.float8_e4m3fn), scales
    if value_type.name == "e2m1":
        codes = (
            sum((quotients.abs() > threshold).byte() for threshold in _E2M1_THRESHOLDS) | (quotients < 0).byte() << 3
        )
    else:
        codes = quotients.round().char()
    return codes if value_type.bits == 8 else codes[:, ::2] & 15 | codes[:, 1::2] << 4, scales


def _dequantize_with_torch(codes, scales, scheme):
    """Supports integer and fp8 codes."""
    if scheme.value_type.bits == 4:
        codes = torch.stack([codes << 4 >> 4, codes >> 4], dim=-1).flatten(1)
    return (_view_as_blocks(codes.float(), scheme) * scales).view(codes.shape)


def _get_conversions(scheme):
    """Returns (library name, encode, decode). Uses torchao for MX and NVFP4, and torch operators otherwise."""
    from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    def to_nvfp4(x):
        global_scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().amax())
        return *nvfp4_tensor.nvfp4_quantize(x, 16, global_scale), global_scale

    def from_nvfp4(scales, codes, global_scale):
        return nvfp4_tensor.NVFP4Tensor(codes, scales, 16, torch.bfloat16, global_scale).dequantize()

    if scheme.two_level:
        return "torchao", to_nvfp4, from_nvfp4
    if scheme.scale != "ue8m0":
        return "torch", partial(_quantize_with_torch, scheme=scheme), partial(_dequantize_with_torch, scheme=scheme)
    element_dtype = getattr(torch, {"e4m3": "float8_e4m3fn", "e2m1": "float4_e2m1fn_x2"}[scheme.value])
    # Inductor's CPU backend has no C++ type for e8m0. torchao uses only the raw bits of these scales.
    DTYPE_TO_CPP.setdefault(torch.float8_e8m0fnu, "uint8_t")

    def to_mx(x):
        scales, codes = mx_tensor.to_mx(x, element_dtype, 32)
        return scales.view(torch.uint8), codes

    return "torchao", to_mx, lambda scales, codes: mx_tensor.to_dtype(codes, scales, element_dtype, 32, torch.bfloat16)


def build_torch_pairs(scheme, weight, out, include_compiled):
    """Returns, by name, functions that quantize `weight` and dequantize into `out`. torch.compile fuses the copies."""
    library, encode, decode = _get_conversions(scheme)
    buffers = [allocate_like(buffer) for buffer in encode(weight)]

    def quantize():
        for buffer, result in zip(buffers, encode(weight), strict=True):
            buffer.copy_(result)

    def dequantize():
        out.copy_(decode(*buffers))

    pairs = {f"{library}, eager": (quantize, dequantize)}
    if include_compiled:
        torch.compiler.reset()
        pairs[f"{library}, compiled"] = tuple(
            torch.compile(function, dynamic=False) for function in (quantize, dequantize)
        )
    return pairs


def build_torch_int4_factory(q, x):
    codes = (q.codes() ^ 8).int()
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = torch.stack([q.scales.T, torch.zeros_like(q.scales.T)], dim=-1).contiguous()
    return lambda: partial(torch._weight_int4pack_mm_for_cpu, x, packed.clone(), 128, scales)
