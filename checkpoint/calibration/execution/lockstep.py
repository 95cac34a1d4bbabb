"""Runs all batches through the original and the quantized model in lockstep, in a single forward pass each.

Every pass is suspended at the first layer that is not quantized yet. When all of them wait, that layer's inputs are
complete, so it is quantized and the passes continue. Only the weights that are used between two such points are held.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantmill.checkpoint.calibration.execution.coroutine import Coroutine
from quantmill.checkpoint.calibration.execution.streamed_linear import StreamedLinear, list_layers
from quantmill.checkpoint.calibration.execution.streamed_model import BlockForward, StreamedModel
from quantmill.checkpoint.calibration.execution.wiring import LayerGroup, Wiring
from quantmill.checkpoint.modeling.packed_experts import PackedExperts
from quantmill.checkpoint.plan import sort_in_model_order
from quantmill.ops.quantization import dequantize
from quantmill.ops.tensor import QuantizedTensor

# An expert with fewer routed tokens than this for each input feature also receives tokens of other experts.
_MIN_EXPERT_TOKENS_PER_FEATURE = 4


class LayerInputs(NamedTuple):
    """The inputs of a layer for one batch. Each tensor is [tokens, features]."""

    activations: Tensor
    # The activations for the same tokens in the original model, if they are known.
    reference_activations: Tensor | None = None
    # The residual stream to which the layer's output is added, in the quantized and in the original model.
    residuals: tuple[Tensor, Tensor] | None = None


class ScaledWeight(NamedTuple):
    """`quantized` is [out_features, in_features], and approximates the weight times `column_scales`."""

    quantized: QuantizedTensor
    column_scales: Tensor | None = None


class _Request(NamedTuple):
    # A linear layer, or the module that owns a block's experts.
    module: nn.Module
    tensors: list[Tensor]


@dataclass
class _ForwardPass:
    is_reference: bool
    coroutine: Coroutine[_Request]
    residual: Tensor | None = None


class Lockstep:
    """`quantize_group` returns the weight that the quantized model uses for each layer of a group."""

    def __init__(
        self,
        model: StreamedModel,
        wiring: Wiring,
        quantize_group: Callable[[LayerGroup, list[LayerInputs]], list[ScaledWeight]],
    ) -> None:
        self._model, self._wiring, self._quantize_group = model, wiring, quantize_group
        # The dequantized weights since the latest suspension.
        self._weights: dict[nn.Module, Tensor] = {}
        self._ready: set[nn.Module] = set()
        # None while experts are being calibrated.
        self._current: _ForwardPass | None = None

    def run_batches(self, batches: list[Tensor]) -> None:
        with self._model.intercept_calls(self._multiply, self._enter_block), ExitStack() as stack:
            for module in self._model.module.modules():
                if any(isinstance(child, PackedExperts) for child in module.children()):
                    stack.enter_context(module.register_forward_pre_hook(self._enter_experts, with_kwargs=True))
            passes = [
                _ForwardPass(is_reference, stack.enter_context(closing(Coroutine(partial(self._run_model, batch)))))
                for batch in batches
                for is_reference in (False, True)
            ]
            runnable = passes
            while runnable:
                for self._current in runnable:
                    self._current.coroutine.resume()
                runnable = self._serve_next_request(passes)

    def _run_model(self, batch: Tensor) -> None:
        head_input = self._model.compute_head_input(batch)
        if isinstance(self._model.head, StreamedLinear):
            self._wait_until_ready(self._model.head, [head_input])

    def _enter_block(self, _block: nn.Module, forward: BlockForward, hidden_states: Tensor) -> Any:
        assert self._current
        self._current.residual = hidden_states
        return forward(hidden_states)

    def _enter_experts(self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # The hidden states, and each token's expert indices and routing weights.
        tensors = [*arguments, *options.values()]
        if len(tensors) == 3 and all(map(torch.is_tensor, tensors)) and not tensors[1].is_floating_point():
            self._wait_until_ready(module, tensors)

    def _wait_until_ready(self, module: nn.Module, tensors: list[Tensor]) -> None:
        if module in self._ready:
            return
        if self._current:
            self._current.coroutine.suspend(_Request(module, tensors))
        elif isinstance(module, StreamedLinear):
            self._prepare_group(module, [LayerInputs(_flatten_tokens(tensors[0]))])

    def _multiply(self, layer: StreamedLinear, x: Tensor) -> Tensor:
        self._wait_until_ready(layer, [x])
        current = self._current
        uses_original = (current and current.is_reference) or layer not in self._weights
        output = nn.functional.linear(x, layer.get_weight() if uses_original else self._weights[layer])
        if current and current.residual is not None and layer in self._wiring.residual_writers:
            current.residual = current.residual + output.view_as(current.residual)
        return output

    def _serve_next_request(self, passes: list[_ForwardPass]) -> list[_ForwardPass]:
        """Prepares the earliest module that a pass waits for, and returns the passes that can continue."""
        self._current = None
        self._weights.clear()
        self._ready.clear()
        self._model.release_weights()
        requests = [(waiting, request) for waiting in passes if (request := waiting.coroutine.request)]
        if not requests:
            return []
        # Passes wait for different modules only where tokens are routed, and experts run in the order of their names.
        modules = {list_layers(request.module)[0].tensor_name: request.module for _, request in requests}
        module = modules[sort_in_model_order(modules)[0]]
        requests = [(waiting, request) for waiting, request in requests if request.module is module]
        actual = [request.tensors for waiting, request in requests if not waiting.is_reference]
        if actual and isinstance(module, StreamedLinear):
            self._prepare_group(module, list(self._iter_inputs(module, requests, len(requests) == len(passes))))
        elif actual:
            self._prepare_experts(module, actual)
        self._ready.update([module, *list_layers(module)])
        return [waiting for waiting, _ in requests]

    def _iter_inputs(
        self, layer: StreamedLinear, requests: list[tuple[_ForwardPass, _Request]], has_all_passes: bool
    ) -> Iterator[LayerInputs]:
        inputs = [(waiting, _flatten_tokens(request.tensors[0])) for waiting, request in requests]
        # An expert receives different tokens in the two models.
        if not has_all_passes or ".experts." in layer.tensor_name:
            yield from (LayerInputs(x) for waiting, x in inputs if not waiting.is_reference)
            return
        for (actual, x), (reference, reference_x) in zip(inputs[::2], inputs[1::2], strict=True):
            residuals = None
            if layer in self._wiring.residual_writers and actual.residual is not None:
                assert reference.residual is not None
                residuals = _flatten_tokens(actual.residual), _flatten_tokens(reference.residual)
            yield LayerInputs(x, reference_x, residuals) if x.shape == reference_x.shape else LayerInputs(x)

    def _prepare_group(self, first_layer: StreamedLinear, inputs: list[LayerInputs]) -> None:
        group = self._wiring.get_group(first_layer)
        for layer, (quantized, column_scales) in zip(group, self._quantize_group(group, inputs), strict=True):
            weight = dequantize(quantized, torch.float32, backend=self._model.backend)
            # Dividing the scales out again is equivalent to folding them into the producer, which has already run.
            self._weights[layer] = (weight if column_scales is None else weight / column_scales).to(self._model.dtype)
        self._ready.update(group)

    def _prepare_experts(self, module: nn.Module, arguments: list[list[Tensor]]) -> None:
        """Calls each expert alone, on its routed tokens and on enough others to determine its statistics."""
        x, routes = (torch.cat([_flatten_tokens(tensors[index]) for tensors in arguments]) for index in (0, 1))
        min_count = _MIN_EXPERT_TOKENS_PER_FEATURE * max(layer.in_features for layer in list_layers(module))
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).to(x.device)
        experts = next(child for child in module.children() if isinstance(child, PackedExperts))
        for index in range(len(experts)):
            is_routed = (routes == index).any(dim=1)[order]
            rows = torch.cat([order[is_routed], order[~is_routed]])[: max(min_count, int(is_routed.sum()))]
            routing_weights = arguments[0][2].new_ones(len(rows), 1)
            module.forward(x[rows], routes.new_full((len(rows), 1), index), routing_weights)


def _flatten_tokens(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
