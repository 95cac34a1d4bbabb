"""Determines how each decoder block connects its layers, by running it on a few tokens. No module name is used."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from quantmill.checkpoint.calibration.execution.streamed_linear import (
    StreamedLinear,
    list_layers,
    multiply_by_original,
    release_weights,
)
from quantmill.checkpoint.calibration.execution.streamed_model import BlockForward, StreamedModel, get_hidden_states
from quantmill.checkpoint.modeling.packed_experts import PackedExperts

# Powers of two cause no rounding error, and the extreme ones expose clamping.
_MAX_TEST_EXPONENT = 8
_RESIDUAL_TOLERANCE = 0.01

# Layers that are called with the same input tensor, such as the q, k and v projections.
LayerGroup = tuple[StreamedLinear, ...]


@dataclass(frozen=True)
class ScaleFold:
    """Multiplying a group's columns by scales and dividing the outputs of `producer` by them changes nothing."""

    # A norm or an earlier linear layer.
    producer: nn.Module
    # The one-dimensional parameters of `producer`, which are divided too.
    vectors: list[Tensor]
    # For each of the group's columns, the index of its scale. Grouped-query attention repeats the heads of v.
    scale_indices: Tensor
    scale_count: int


@dataclass
class Wiring:
    groups: dict[StreamedLinear, LayerGroup] = field(default_factory=dict)
    # The layers whose output is added unchanged to the residual stream.
    residual_writers: set[StreamedLinear] = field(default_factory=set)
    folds: dict[LayerGroup, ScaleFold] = field(default_factory=dict)

    def get_group(self, layer: StreamedLinear) -> LayerGroup:
        return self.groups.get(layer, (layer,))


def trace_wiring(model: StreamedModel, tokens: Tensor, may_fold: Callable[[LayerGroup, nn.Module], bool]) -> Wiring:
    """Tests the folds for which `may_fold(group, producer)` is true. `tokens` is a small batch."""
    tracer = _Tracer(model, may_fold)
    with model.intercept_calls(tracer.multiply_with_test_scales, tracer.trace_block):
        expected = model.compute_head_input(tokens)
    if tracer.wiring.folds:
        # A block can also pass values to later blocks outside the residual stream, as shared KV caches do.
        with model.intercept_calls(tracer.multiply_with_test_scales, _run_block), ExitStack() as stack:
            for group, fold in tracer.wiring.folds.items():
                stack.enter_context(tracer.apply_test_scales(group, fold))
            if not torch.equal(model.compute_head_input(tokens), expected):
                tracer.wiring.folds.clear()
    return tracer.wiring


def _run_block(block: nn.Module, forward: BlockForward, hidden_states: Tensor) -> Any:
    output = forward(hidden_states)
    release_weights(block)
    return output


class _Tracer:
    def __init__(self, model: StreamedModel, may_fold: Callable[[LayerGroup, nn.Module], bool]) -> None:
        self.wiring, self._model, self._may_fold = Wiring(), model, may_fold
        self._column_scales: dict[nn.Module, Tensor] = {}
        self._row_scales: dict[nn.Module, Tensor] = {}

    def multiply_with_test_scales(self, layer: StreamedLinear, x: Tensor) -> Tensor:
        return multiply_by_original(layer, x * self._column_scales.get(layer, 1)) / self._row_scales.get(layer, 1)

    @contextmanager
    def apply_test_scales(self, group: LayerGroup, fold: ScaleFold) -> Iterator[None]:
        generator, limit = torch.Generator().manual_seed(0), _MAX_TEST_EXPONENT
        exponents = torch.randint(-limit, limit + 1, (fold.scale_count,), generator=generator)
        scales = exponents.exp2().to(self._model.device, self._model.dtype)
        with (
            patch.dict(self._column_scales, dict.fromkeys(group, scales[fold.scale_indices])),
            patch.dict(self._row_scales, {fold.producer: scales}),
        ):
            for vector in fold.vectors:
                vector.div_(scales)
            try:
                yield
            finally:
                for vector in fold.vectors:
                    vector.mul_(scales)

    def trace_block(self, block: nn.Module, forward: BlockForward, hidden_states: Tensor) -> Any:
        # In the order in which the calls return.
        inputs: dict[nn.Module, Any] = {}
        outputs: dict[nn.Module, Any] = {}

        def record_call(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
            inputs[module], outputs[module] = arguments[0] if arguments else None, output

        with ExitStack() as stack:
            for module in list(block.modules())[1:]:
                stack.enter_context(module.register_forward_hook(record_call))
            output = forward(hidden_states.clone())
        expected = get_hidden_states(output)

        def is_invariant(group: LayerGroup, fold: ScaleFold) -> bool:
            with self.apply_test_scales(group, fold):
                return torch.equal(get_hidden_states(forward(hidden_states.clone())), expected)

        stacks = [module for module in block.modules() if isinstance(module, PackedExperts)]
        expert_modules = {module for experts in stacks for module in experts.modules()}
        layers = [layer for layer in inputs if isinstance(layer, StreamedLinear) and layer not in expert_modules]
        groups = list(dict.fromkeys(tuple(other for other in layers if inputs[other] is inputs[x]) for x in layers))
        expert_groups = [tuple(list_layers(expert)) for experts in stacks for expert in experts.children()]
        self.wiring.groups |= {layer: group for group in groups + expert_groups for layer in group}
        # The experts' combined output is a term of the residual stream too.
        mixtures = [child for child in block.children() if not expert_modules.isdisjoint(child.modules())]
        terms = {module: get_hidden_states(outputs[module]) for module in (*layers, *mixtures) if module in outputs}
        self.wiring.residual_writers.update(_find_residual_writers(hidden_states, expected, terms))
        # A module that text does not reach, such as an expert for image tokens, could depend on the same producer.
        if all(module in outputs or module in expert_modules or not _has_weights(module) for module in block.modules()):
            for group in groups:
                candidates = self._iter_folds(block, group, inputs[group[0]], outputs)
                if fold := next(filter(partial(is_invariant, group), candidates), None):
                    self.wiring.folds[group] = fold
        release_weights(block)
        return output

    def _iter_folds(
        self, block: nn.Module, group: LayerGroup, x: Tensor, outputs: dict[nn.Module, Any]
    ) -> Iterator[ScaleFold]:
        """Yields the hypotheses to test, starting with the most recently called producer."""
        called, column_count = list(outputs), group[0].in_features
        indices = torch.arange(column_count, device=x.device)
        head_sizes = {size for module in block.modules() if type(size := getattr(module, "head_dim", None)) is int}
        for producer in reversed(called[: called.index(group[0])]):
            vectors: list[Tensor] = list(producer.parameters())
            size = producer.out_features if isinstance(producer, StreamedLinear) else column_count
            is_norm = outputs[producer] is x and bool(vectors) and not list_layers(producer)
            is_scalable = all(vector in self._model.vector_names and len(vector) == size for vector in vectors)
            if not ((is_norm or isinstance(producer, StreamedLinear)) and is_scalable):
                continue
            if not self._may_fold(group, producer) or any(f.producer is producer for f in self.wiring.folds.values()):
                continue
            if size == column_count:
                yield ScaleFold(producer, vectors, indices, size)
            elif column_count % size == 0:
                for head_size in sorted(head_size for head_size in head_sizes if size % head_size == 0):
                    repeated = indices[:size].view(-1, head_size).repeat_interleave(column_count // size, dim=0)
                    yield ScaleFold(producer, vectors, repeated.flatten(), size)


def _has_weights(module: nn.Module) -> bool:
    return isinstance(module, StreamedLinear) or next(module.parameters(recurse=False), None) is not None


def _find_residual_writers(before: Tensor, after: Tensor, terms: dict[nn.Module, Tensor]) -> list[StreamedLinear]:
    """Returns the layers in a subset of `terms` whose sum is `after - before`, if there is such a subset."""
    terms = {key: term for key, term in terms.items() if term.numel() == before.numel() == after.numel()}
    if not terms:
        return []
    columns = torch.stack([term.flatten() for term in terms.values()], dim=1).cpu().double()
    update = (after.flatten().cpu().double() - before.flatten().cpu().double())[:, None]
    if not (columns.isfinite().all() and update.isfinite().all()):
        return []
    is_writer = torch.linalg.lstsq(columns, update, driver="gelsd").solution[:, 0].round() == 1
    tolerance = _RESIDUAL_TOLERANCE * update.norm() + torch.finfo(after.dtype).eps * after.norm().item()
    if (columns[:, is_writer].sum(dim=1, keepdim=True) - update).norm() > tolerance:
        return []
    writers = (module for module, selected in zip(terms, is_writer, strict=True) if selected)
    return [layer for layer in writers if isinstance(layer, StreamedLinear)]
