"""Builds a transformers model that reads each block's weights when the block is called, and releases them afterwards.

Between calls, a weight is a zero-stride NaN, so an access from outside its block cannot give a plausible result.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from quantmill.backends.memory import allocate_tensor
from quantmill.checkpoint.architectures.experts import fuse_separate_experts
from quantmill.checkpoint.architectures.families import get_expert_naming
from quantmill.checkpoint.modeling.module_replacement import build_model
from quantmill.checkpoint.modeling.packed_experts import (
    PackedExperts,
    WeightPlaceholder,
    build_linear,
    list_packable_experts,
)
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.stored_tensors import has_quantized_tensors
from quantmill.checkpoint.storage.tensor_reader import ReadContext, TensorReader
from quantmill.registry.devices import CPU


class WeightStreamer:
    """Quantized weights are dequantized to `dtype`. `context` must be on the CPU, and stay open while `model` runs."""

    def __init__(self, source: Source, context: ReadContext, dtype: torch.dtype, device: torch.device) -> None:
        self._source, self._context, self._dtype, self._device = source, context, dtype, device
        self._readers: Mapping[str, TensorReader] = source.tensors
        if (naming := get_expert_naming(source.config)) and not naming.supports_packed_experts:
            self._readers = fuse_separate_experts(source.config, source.tensors)
        self._is_quantized = has_quantized_tensors(source.tensors)
        matrices = (name for name, reader in self._readers.items() if len(reader.shape) > 1 and all(reader.shape))
        # `stored_names` has the name in the source of each streamed parameter.
        self.model, self.stored_names = self._build_model(
            {name for name in matrices if self._readers[name].dtype.is_floating_point}
        )
        others = chain(self.model.parameters(), self.model.buffers())
        if any(tensor.isnan().any() for tensor in others if tensor not in self.stored_names):
            # transformers split, merged or cast some placeholders, so those weights must stay in memory.
            streamed_names = set(self.stored_names.values())
            del self.model, self.stored_names, others
            self.model, self.stored_names = self._build_model(streamed_names)
        # RWKV would rescale its weights in place, which only avoids an overflow in float16.
        if hasattr(self.model.config, "rescale_every"):
            self.model.config.rescale_every = 0
        self._loaded: set[Tensor] = set()
        self._move_to_device()
        self._wrap_modules()

    @contextmanager
    def load_parameters(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Keeps the streamed ones of `parameters` in memory during the context. Contexts can be nested."""
        placeholders = {
            parameter: parameter.data
            for parameter in parameters
            if parameter in self.stored_names and parameter not in self._loaded
        }
        self._loaded.update(placeholders)
        try:
            for parameter in placeholders:
                parameter.data = self._read_tensor(self.stored_names[parameter], parameter.dtype, self._device)
            yield
        finally:
            for parameter, placeholder in placeholders.items():
                parameter.data = placeholder
            self._loaded.difference_update(placeholders)

    def _read_tensor(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        reader = self._readers[name]
        tensor, read_dtype = allocate_tensor(reader.shape, dtype, device), dtype if self._is_quantized else reader.dtype
        for chunk in reader.iter_chunks(self._context, reader.is_transposed):
            tensor[chunk.get_slices()] = self._context.read_values(reader, chunk, read_dtype)
        return tensor

    def _build_model(self, streamed_names: set[str]) -> tuple[Any, dict[Tensor, str]]:
        placeholders = {
            name: torch.full((), torch.nan, dtype=self._dtype).expand(self._readers[name].shape)
            for name in streamed_names
        }
        tensors: dict[str, Tensor | WeightPlaceholder] = dict(placeholders)
        for name in self._readers.keys() - streamed_names:
            # A quantized tensor is not rounded to the source's dtype.
            stored_dtype = self._readers[name].dtype
            is_matrix = stored_dtype.is_floating_point and len(self._readers[name].shape) > 1
            tensors[name] = self._read_tensor(name, self._dtype if is_matrix else stored_dtype, CPU)
        # transformers would merge separate experts into one tensor.
        for name in streamed_names.intersection(list_packable_experts(tensors, self._source.config)):
            tensors[name] = WeightPlaceholder(self._readers[name].shape, partial(_build_expert, placeholders[name]))
        model = build_model(self._source, tensors, self._dtype)
        names = {(placeholder.data_ptr(), placeholder.shape): name for name, placeholder in placeholders.items()}
        keys = ((parameter, (parameter.data_ptr(), parameter.shape)) for parameter in model.parameters())
        return model, {parameter: names[key] for parameter, key in keys if key in names}

    def _move_to_device(self) -> None:
        """`to` would allocate each placeholder at its full size."""
        for parameter in self.stored_names:
            parameter.data = parameter.new_full((), torch.nan)
        self.model.to(self._device)
        for parameter, name in self.stored_names.items():
            parameter.data = parameter.data.expand(self._readers[name].shape)

    def _wrap_modules(self) -> None:
        """Loads a whole block at once, because a module may use the weight of a child without calling it."""
        blocks, head = set(find_blocks(self.model)), self.model.get_output_embeddings()
        # These are large, and only their own `forward` uses them. An expert is read only if it receives a token.
        separate = [module for module in self.model.modules() if isinstance(module, nn.Embedding | PackedExperts)]
        separate_parameters = {
            value for module in (*separate, head) if module is not None for value in module.parameters()
        }
        block_parameters = {parameter for block in blocks for parameter in block.parameters()}
        for module in self.model.modules():
            parameters = set(module.parameters(recurse=False))
            if module is self.model:
                parameters = set(module.parameters()) - block_parameters - separate_parameters
            elif module in blocks:
                parameters |= set(module.parameters()) - separate_parameters
            if streamed := [parameter for parameter in parameters if parameter in self.stored_names]:
                module.forward = partial(self._call_with_parameters, streamed, module.forward)

    def _call_with_parameters(
        self, parameters: list[Tensor], forward: Callable[..., Any], /, *arguments: Any, **options: Any
    ) -> Any:
        with self.load_parameters(parameters):
            return forward(*arguments, **options)


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the elements of the outermost module lists."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from find_blocks(child)


def _build_expert(weight: Tensor, _bias: Tensor | None, _input_axis_first: bool) -> nn.Module:
    return build_linear(weight)
