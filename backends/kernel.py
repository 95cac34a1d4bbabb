"""The kernel interfaces that backends implement."""

from abc import abstractmethod
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.dtypes import view_as_integers
from quantmill.backends.layout import Layout
from quantmill.backends.problem import QuantizationProblem
from quantmill.backends.scale_search import find_best_scales
from quantmill.formats.geometry import Shape
from quantmill.formats.scheme import Scheme

Operation = Literal["amax", "quantize", "search", "dequantize", "repack", "linear", "feedback"]
MAX_GEMV_TOKENS = 16
# All larger token counts select the same kernel.
MAX_GEMM_TOKENS = 256


class KernelRequest(NamedTuple):
    operation: Operation
    scheme: Scheme
    device: torch.device
    dtype: torch.dtype
    layout: Layout = Layout.CONTIGUOUS
    # Powers of two that bound the block width and the token count. GPU kernels are compiled for each bucket.
    block_width_bucket: int = 0
    token_bucket: int = 0


# Not an ABC, because its `isinstance` would add 2% to a small call. mypy enforces the abstract methods.
class Kernel:
    """A registry entry. It receives validated, non-empty buffers on one device, in a layout that it supports."""

    backend: str
    name: str
    # The registry requests only these operations.
    operations: tuple[Operation, ...]
    # An emulated kernel is selected only if the caller names its backend.
    emulated = False
    # The layout flags that select different compiled code. The self-check runs once for each combination.
    checked_layout = Layout.CONTIGUOUS
    # Shapes that the self-check tries before its default shapes.
    self_check_shapes: tuple[Shape, ...] = ()

    @abstractmethod
    def get_unsupported_reason(self, request: KernelRequest, properties: DeviceProperties) -> str | None:
        """Returns why the kernel cannot run `request`, or None if it can."""


class MatmulKernel(Kernel):
    operations = ("linear",)

    @abstractmethod
    def compute_matmul(
        self, problem: QuantizationProblem, x: Tensor, weight: QuantizedBuffers, bias: Tensor | None, out: Tensor
    ) -> None:
        """Writes `x @ weight.T + bias` to `out`. `x`, `bias` and `out` are row-major; `bias` may be float32."""


class QuantizationKernel(Kernel):
    """Converts between unquantized tensors and QuantizedBuffers. A subclass implements only its `operations`."""

    operations: tuple[Operation, ...] = ("amax", "quantize", "search", "dequantize", "repack")

    def compute_block_amax(self, problem: QuantizationProblem, x: Tensor) -> Tensor:
        """Returns each block's amax as float32, in the shape of the scales. NaN propagates."""
        raise NotImplementedError(f"{self.name} does not implement compute_block_amax")

    def quantize(
        self, problem: QuantizationProblem, x: Tensor, precomputed_scales: Tensor | None, out: QuantizedBuffers
    ) -> float:
        """Fills `out`, whose `global_scale` is already set, and returns the amax of `x` for the caller to validate.

        `precomputed_scales` is row-major float32, not yet floored or rounded up, and replaces the computed scales.
        """
        raise NotImplementedError(f"{self.name} does not implement quantize")

    def dequantize(self, problem: QuantizationProblem, buffers: QuantizedBuffers, out: Tensor) -> None:
        raise NotImplementedError(f"{self.name} does not implement dequantize")

    def compute_block_errors(
        self,
        problem: QuantizationProblem,
        x: Tensor,
        importance: Tensor | None,
        reciprocals: Tensor,
        rounding_bias: float,
    ) -> Tensor:
        """Returns each block's fixed-point error sum as int64. `reciprocals` holds 1 / scale for each block."""
        raise NotImplementedError(f"{self.name} does not implement compute_block_errors")

    def quantize_with_search(
        self, problem: QuantizationProblem, x: Tensor, importance: Tensor | None, out: QuantizedBuffers
    ) -> float:
        """Like `quantize`, with each block's best candidate scale. `importance` has one entry for each column."""
        block_amax, global_scale = self.compute_block_amax(problem, x), out.read_global_scale()
        compute_errors = partial(self.compute_block_errors, problem, x, importance)
        best_scales = find_best_scales(block_amax, problem.scheme, global_scale, compute_errors, importance is not None)
        return self.quantize(problem, x, best_scales, out)

    def repack_codes(self, problem: QuantizationProblem, data: Tensor, out: Tensor) -> None:
        """Writes the codes of `data` to the row-major `out`, packed along the last axis."""
        raise NotImplementedError(f"{self.name} does not implement repack_codes")

    def copy_tensor(self, source: Tensor, target: Tensor) -> None:
        view_as_integers(target).copy_(view_as_integers(source))

    def compute_squared_sums(self, x: Tensor, dequantized: Tensor) -> tuple[float, float] | Tensor:
        """Returns the sums of (x - dequantized)² and of x², for two row-major tensors of one dtype.

        A tensor result stays on the device of `x`, so that the host does not have to synchronize.
        """
        # The difference between a value and its dequantized value is exact in their dtype.
        norms = [torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in (x - dequantized, x)]
        return torch.stack(norms).square_()


def get_method_operation(method: str) -> Operation:
    """Returns the kernel operation that implements the quantization method `method`."""
    return "quantize" if method == "absmax" else "search"


def get_gemv_unsupported_reason(request: KernelRequest) -> str | None:
    """Checks the requirements that the gemv kernels of all backends share."""
    if request.token_bucket > MAX_GEMV_TOKENS:
        return f"the gemv supports at most {MAX_GEMV_TOKENS} tokens, got token_bucket={request.token_bucket}"
    if Layout.GEMV_BLOCKS not in request.layout:
        return "the block width is neither the row length nor a power of two of at least 16"
    return None
