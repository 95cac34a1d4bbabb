"""`linear`: the matmul with a quantized weight, and its torch custom operator."""

from typing import Any

import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.dtypes import get_dtype_name
from quantmill.backends.kernel import MAX_GEMM_TOKENS
from quantmill.backends.layout import get_matmul_layout, round_up_to_power_of_two
from quantmill.backends.problem import get_problem
from quantmill.formats.errors import TensorError
from quantmill.formats.scheme import Scheme
from quantmill.ops.inputs import get_kernel_dtype, is_quantizable, to_float_tensor, to_tensor
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.selection import select_matmul_kernel


def linear(x: Any, q: QuantizedTensor, bias: Any = None, backend: str | None = None) -> Tensor:
    """Returns `x @ dequantize(q, float32).T + bias`, rounded once into x's dtype. `x` may have any leading axes."""
    if not isinstance(q, QuantizedTensor) or len(q.shape) != 2:
        raise TensorError(f"q must be a QuantizedTensor of shape [out_features, in_features], not {q!r:.80}")
    needs_gradient = getattr(x, "requires_grad", False) or getattr(bias, "requires_grad", False)
    if (needs_gradient and torch.is_grad_enabled()) or is_traced():
        x = x if isinstance(x, Tensor) else to_tensor(x, "x")
        bias = bias if bias is None or isinstance(bias, Tensor) else to_tensor(bias, "bias")
        result: Tensor = run_linear_operator(
            x, q.data, q.scales, q.global_scale, bias, list(q.shape), str(q.scheme), backend
        )
        return result
    return _run_matmul(to_float_tensor(x), q, bias, backend)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def _run_matmul(x: Tensor, q: QuantizedTensor, bias: Any, backend: str | None) -> Tensor:
    shape, device, (out_features, in_features) = x.shape, x.device, q.shape
    if not shape or shape[-1] != in_features or device != q.device:
        raise TensorError(f"x is {list(shape)} on {device}, but the weight requires [..., {in_features}] on {q.device}")
    problem = get_problem(q.scheme, q.shape, x.dtype)
    q.validate_buffers(problem)
    if bias is not None:
        bias = _validate_bias(to_tensor(bias, "bias"), x, out_features)
    x, weight, out = x.contiguous(), q.buffers, x.new_empty(*shape[:-1], out_features)
    token_bucket = round_up_to_power_of_two(min(x.numel() // (in_features or 1) or 1, MAX_GEMM_TOKENS + 1))
    kernel = select_matmul_kernel(problem, device, get_matmul_layout(problem, x, weight), backend, token_bucket)
    if not in_features:
        return out.zero_() if bias is None else out.copy_(bias)
    if out.numel():
        kernel.compute_matmul(problem, x, weight, bias, out)
    return out


def _validate_bias(bias: Tensor, x: Tensor, out_features: int) -> Tensor:
    if bias.shape != (out_features,) or bias.device != x.device or not is_quantizable(bias.dtype):
        raise TensorError(
            f"bias is {get_dtype_name(bias.dtype)} {list(bias.shape)} on {bias.device}, "
            f"but must be {out_features} floats on {x.device}"
        )
    return (bias if bias.dtype == x.dtype else bias.float()).contiguous()


@torch.library.custom_op("quantmill::linear", mutates_args=())
def run_linear_operator(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    bias: Tensor | None,
    shape: list[int],
    scheme: str,
    backend: str | None,
) -> Tensor:
    """`linear` for autograd and torch.compile. Eager calls bypass it: its dispatch takes longer than a small layer."""
    buffers = QuantizedBuffers(data, scales, global_scale)
    weight = QuantizedTensor.from_integer_buffers(buffers, tuple(shape), Scheme.parse(scheme), torch.float32)
    return _run_matmul(to_float_tensor(x), weight, bias, backend)


@run_linear_operator.register_fake
def _create_fake_result(
    x: Tensor, _data: Any, _scales: Any, _global: Any, _bias: Any, shape: list[int], *_: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], shape[0]), dtype=get_kernel_dtype(x.dtype))


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, scales, global_scale, _, ctx.shape, ctx.scheme, ctx.backend = inputs
    ctx.save_for_backward(data, scales, global_scale)


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is frozen. The gradient of `x` is the matmul with the transposed weight."""
    data, scales, global_scale = ctx.saved_tensors
    transposed = get_problem(Scheme.parse(ctx.scheme), tuple(ctx.shape), torch.float32).permute_axes((1, 0))
    x_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        x_gradient = run_linear_operator(
            gradient, data.T, scales.T, global_scale, None, list(transposed.shape), str(transposed.scheme), ctx.backend
        )
    if ctx.needs_input_grad[4]:
        bias_gradient = gradient.reshape(-1, ctx.shape[0]).sum(0)
    return x_gradient, None, None, None, bias_gradient, None, None, None


run_linear_operator.register_autograd(_compute_gradients, setup_context=_save_context)
