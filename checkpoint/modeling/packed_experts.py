"""Keeps expert weights packed inside transformers' mixture-of-experts module."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quantmill.checkpoint.architectures.experts import find_separate_experts
from quantmill.checkpoint.architectures.families import get_expert_naming
from quantmill.checkpoint.architectures.introspection import find_model_structure
from quantmill.checkpoint.architectures.layers import get_experts_module
from quantmill.checkpoint.architectures.model_config import Config
from quantmill.formats.errors import CheckpointError


@dataclass(frozen=True)
class WeightPlaceholder:
    """A matrix that transformers does not load. `build_layer(bias, input_axis_first)` builds its linear layer."""

    shape: tuple[int, ...]
    build_layer: Callable[[Tensor | None, bool], nn.Module]


class _Expert(nn.ModuleList):
    """Intercepts transformers' product with `weights[expert]`, and returns its projections' concatenated outputs."""

    # The function that multiplies with the expert. It implies the axis order.
    matmul_function: Any = staticmethod(nn.functional.linear)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: tuple[Any, ...] = (), _options: Any = None
    ) -> Any:
        if function is not cls.matmul_function or len(arguments) != 2:
            return NotImplemented
        x, expert = arguments
        return torch.cat([projection(x) for projection in expert], dim=-1)


class _InputAxisFirstExpert(_Expert):
    matmul_function = staticmethod(Tensor.matmul)


class PackedExperts(nn.ModuleList):
    """Replaces a parameter of shape [experts, out_features, in_features], or its transpose with `input_axis_first`."""

    def __init__(self, weights: list[list[Tensor | WeightPlaceholder]], input_axis_first: bool = False) -> None:
        expert_class = _InputAxisFirstExpert if input_axis_first else _Expert
        super().__init__(expert_class(_build_projection(weight) for weight in expert) for expert in weights)
        matrix_shape = (sum(weight.shape[0] for weight in weights[0]), weights[0][0].shape[1])
        self.shape = (len(weights), *(matrix_shape[::-1] if input_axis_first else matrix_shape))

    def __getitem__(self, expert: Any) -> Any:
        return super().__getitem__(int(expert))


def pop_packed_experts(
    tensors: dict[str, Tensor | WeightPlaceholder], config: Config | None
) -> Iterator[tuple[str, PackedExperts]]:
    """Removes the projections of layers with a quantized expert, and yields them under transformers' fused names."""
    naming = get_expert_naming(config)
    if naming is None:
        yield from _pop_traced_experts(tensors, config)
        return
    for layer in find_separate_experts(tensors):
        if any(isinstance(tensors[name], WeightPlaceholder) for name in layer.names):
            if not naming.supports_packed_experts:
                raise CheckpointError(f"the experts of {layer.module!r} cannot stay packed; run `quantmill dequantize`")
            yield from ((name, PackedExperts(weights)) for name, weights in layer.pop_matrices(tensors, naming))


def _pop_traced_experts(
    tensors: dict[str, Tensor | WeightPlaceholder], config: Config | None
) -> Iterator[tuple[str, PackedExperts]]:
    for parameter_name, names in _trace_expert_names(tensors, config).items():
        if any(isinstance(tensors[name], WeightPlaceholder) for projections in names for name in projections):
            yield parameter_name, PackedExperts([[tensors.pop(name) for name in projections] for projections in names])


def list_packable_experts(tensors: Mapping[str, Tensor | WeightPlaceholder], config: Config | None) -> list[str]:
    """Returns the names of the separate projections that `pop_packed_experts` can remove."""
    if get_expert_naming(config):
        return [name for layer in find_separate_experts(tensors) for name in layer.names]
    return [name for names in _trace_expert_names(tensors, config).values() for expert in names for name in expert]


def _trace_expert_names(
    tensors: Mapping[str, Tensor | WeightPlaceholder], config: Config | None
) -> Mapping[str, Sequence[Sequence[str]]]:
    if config is None or not any(map(get_experts_module, tensors)):
        return {}
    structure = find_model_structure(config, {name: tuple(tensor.shape) for name, tensor in tensors.items()})
    return structure.expert_names if structure else {}


def _build_projection(weight: Tensor | WeightPlaceholder) -> nn.Module:
    if isinstance(weight, WeightPlaceholder):
        return weight.build_layer(None, False)
    return build_linear(weight)


def build_linear(weight: Tensor) -> nn.Module:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
