"""A language model with streamed linear layers, and the interception points that calibration's passes use."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from quantmill.checkpoint.calibration.execution.expert_stacks import split_expert_stacks
from quantmill.checkpoint.calibration.execution.streamed_linear import Matmul, StreamedLinear, list_layers
from quantmill.checkpoint.modeling.module_replacement import build_model
from quantmill.checkpoint.modeling.packed_experts import PackedExperts, WeightPlaceholder
from quantmill.checkpoint.plan import TensorPlan
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.checkpoint.streaming.copy_steps import read_finite_tensor
from quantmill.formats.errors import CheckpointError

# A decoder block's `forward` as a function of the hidden states, with its other arguments bound.
BlockForward = Callable[[Tensor], Any]
# Replaces the call of a decoder block. It receives the block, its `forward` and the hidden states.
BlockWrapper = Callable[[nn.Module, BlockForward, Tensor], Any]


class _HeadReached(BaseException):
    """Ends a forward pass before the logits, which are larger than all other activations."""


class StreamedModel:
    def __init__(self, source: Source, plans: list[TensorPlan], context: ReadContext, dtype: torch.dtype) -> None:
        def build_placeholder(plan: TensorPlan) -> WeightPlaceholder:
            return WeightPlaceholder(plan.source.shape, partial(StreamedLinear, plan, context, dtype))

        tensors: dict[str, Tensor | WeightPlaceholder | PackedExperts] = {}
        self.stacks, vector_names = split_expert_stacks(source.config, plans), {}
        for plan in plans:
            if stack := self.stacks.get(plan.name):
                tensors[plan.name] = PackedExperts(
                    [[build_placeholder(x)] for x in stack.matrices], stack.input_axis_first
                )
                continue
            if plan.is_quantized and len(plan.source.shape) == 2:
                tensors[plan.name] = build_placeholder(plan)
                continue
            tensors[plan.name] = tensor = read_finite_tensor(context, plan)
            if tensor.ndim == 1 and tensor.is_floating_point():
                # transformers renames tensors, but does not copy one that has the model's dtype.
                tensors[plan.name] = vector = tensor.to(dtype)
                vector_names[vector.data_ptr()] = plan.name
        self.module: Any = build_model(source, tensors, dtype)
        parameters = self.module.named_parameters()
        names = {name: vector_names[value.data_ptr()] for name, value in parameters if value.data_ptr() in vector_names}
        self.module.to(context.device)
        # The stored name of each one-dimensional parameter, such as a norm's weight.
        self.vector_names: dict[Tensor, str] = {self.module.get_parameter(key): name for key, name in names.items()}
        self.device, self.backend, self.dtype = context.device, context.backend, dtype
        self.layers, self.blocks = list_layers(self.module), list(_find_blocks(self.module))
        self.vocabulary_size: int = self.module.get_input_embeddings().num_embeddings
        self.head: nn.Module = self.module.get_output_embeddings()
        if self.head is None:
            raise CheckpointError(f"{source.label} has no language modeling head to calibrate with; use `search`")

    def release_weights(self) -> None:
        for layer in self.layers:
            layer.release_weight()

    @contextmanager
    def intercept_calls(self, matmul: Matmul, block_wrapper: BlockWrapper) -> Iterator[None]:
        """`compute_head_input` must be called inside this context, and `compute_logits` outside it."""

        def call_block(block: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            # The hidden states must not be bound, so that the wrapper controls their lifetime.
            hidden_states, others = arguments[0] if arguments else options.pop("hidden_states"), arguments[1:]
            return block_wrapper(block, lambda states: forward(states, *others, **options), hidden_states)

        def stop_at_head(x: Tensor) -> None:
            raise _HeadReached(x)

        with ExitStack() as stack:
            stack.callback(self.release_weights)
            stack.enter_context(patch.object(self.head, "forward", stop_at_head))
            for layer in self.layers:
                stack.enter_context(patch.object(layer, "matmul", matmul))
            for block in self.blocks:
                stack.enter_context(patch.object(block, "forward", partial(call_block, block, block.forward)))
            yield

    def compute_head_input(self, tokens: Tensor) -> Tensor:
        try:
            self.module(input_ids=tokens.to(self.device), use_cache=False)
        except _HeadReached as reached:
            head_input: Tensor = reached.args[0]
            return head_input
        raise CheckpointError("the model does not call its language modeling head; use the method `search`")

    def compute_logits(self, head_input: Tensor) -> Tensor:
        """Applies the head and the model's own scaling or capping of logits to `head_input`, [tokens, hidden_size]."""

        def skip_matmul(layer: StreamedLinear, x: Tensor) -> Tensor:
            is_head = layer is self.head
            return x @ layer.get_weight().T if is_head else x.new_zeros(*x.shape[:-1], layer.out_features)

        def skip_block(block: nn.Module, forward: BlockForward, hidden_states: Tensor) -> Any:
            with torch.no_grad():
                return forward(hidden_states)

        # That code is inside the model's `forward`, so it is run on a dummy token, without reading any weight.
        with (
            self.intercept_calls(skip_matmul, skip_block),
            patch.object(self.head, "forward", lambda _: type(self.head).forward(self.head, head_input[None])),
        ):
            dummy_token = torch.zeros(1, 1, dtype=torch.int64, device=self.device)
            logits: Tensor = self.module(input_ids=dummy_token, use_cache=False).logits[0]
        return logits


def get_hidden_states(block_output: Any) -> Tensor:
    hidden_states: Tensor = block_output if isinstance(block_output, Tensor) else block_output[0]
    return hidden_states


def _find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the elements of the outermost module lists that contain a streamed layer."""
    for child in module.children():
        if not isinstance(module, nn.ModuleList) or isinstance(child, nn.ModuleList):
            yield from _find_blocks(child)
        elif list_layers(child) and not isinstance(child, StreamedLinear):
            yield child
