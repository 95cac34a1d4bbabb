"""A linear layer that reads its weight on demand, so that a model of any size fits in memory during calibration."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.checkpoint.plan import TensorPlan
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.checkpoint.streaming.copy_steps import read_finite_tensor
from quantmill.ops.files.native_format import QuantizedSpec

# Returns `x @ weight.T` for a layer and its input `x`.
Matmul = Callable[["StreamedLinear", Tensor], Tensor]


def multiply_by_original(layer: "StreamedLinear", x: Tensor) -> Tensor:
    return nn.functional.linear(x, layer.get_weight())


class StreamedLinear(nn.Module):
    def __init__(
        self,
        tensor_plan: TensorPlan,
        context: ReadContext,
        dtype: torch.dtype,
        bias: Tensor | None,
        input_axis_first: bool,
    ) -> None:
        super().__init__()
        spec = tensor_plan.target
        assert isinstance(spec, QuantizedSpec)
        self.tensor_plan, self.spec, self.tensor_name, self.bias = tensor_plan, spec, tensor_plan.name, bias
        self.matmul: Matmul = multiply_by_original
        self._context, self._dtype = context, dtype
        self._cached_weight: Tensor | None = None
        # Permutes the stored weight to [out_features, in_features], and back.
        self.axis_order = (1, 0) if input_axis_first else (0, 1)
        self.out_features, self.in_features = (spec.shape[axis] for axis in self.axis_order)
        # The scheme and the block geometry for [out_features, in_features].
        self.problem: QuantizationProblem = get_problem(spec.scheme, spec.shape, spec.dtype).permute_axes(
            self.axis_order
        )

    @property
    def weight(self) -> Tensor:
        """For modules that access the weight of a linear layer instead of calling it, such as Mamba's mixer."""
        return self.get_weight().permute(self.axis_order)

    def read_weight(self) -> Tensor:
        """Returns the original weight in its stored dtype, as [out_features, in_features]."""
        return read_finite_tensor(self._context, self.tensor_plan).to(self._context.device).permute(self.axis_order)

    def get_weight(self) -> Tensor:
        """Returns `read_weight()` in the compute dtype, and caches it until `release_weight` is called."""
        if self._cached_weight is None:
            self._cached_weight = self.read_weight().to(self._dtype)
        return self._cached_weight

    def release_weight(self) -> None:
        self._cached_weight = None

    def forward(self, x: Tensor) -> Tensor:
        output = self.matmul(self, x)
        return output if self.bias is None else output + self.bias


def list_layers(module: nn.Module) -> list[StreamedLinear]:
    return [layer for layer in module.modules() if isinstance(layer, StreamedLinear)]


def release_weights(module: nn.Module) -> None:
    for layer in list_layers(module):
        layer.release_weight()
