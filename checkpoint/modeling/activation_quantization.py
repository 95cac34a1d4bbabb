"""Adds hooks that fake-quantize the activations that a model's compressed-tensors config declares."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantmill.checkpoint.architectures.transformers_access import import_transformers
from quantmill.checkpoint.modeling.weight_streaming import WeightStreamer
from quantmill.checkpoint.sources.quantized_source import get_quantization_method
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.stored_tensors import StoredTensor
from quantmill.checkpoint.storage.tensor_encodings import COMPRESSED_TENSORS
from quantmill.checkpoint.storage.tensor_io import read_tensor
from quantmill.formats.errors import CheckpointError

_SIDES = ("input", "output")


def add_activation_quantization(streamer: WeightStreamer, source: Source) -> int:
    """Adds hooks to the linear layers of `streamer.model`, and returns how many layers have one.

    `source` must still list its tensors as they are stored, with the static activation scales.
    """
    config = _parse_config(source)
    if config is None:
        return 0
    from compressed_tensors.utils.match import is_match, match_targets  # type: ignore[import-untyped]

    groups = {target: group for group in config.config_groups.values() for target in group.targets}
    quantized_names = {name.removesuffix(".weight_scale") for name in source.tensors if name.endswith(".weight_scale")}
    # A target can be a class name, which every layer here must match as `Linear`.
    linear, layer_count, layers = nn.Linear(1, 1, device="meta"), 0, list(_iter_linear_layers(streamer))
    for name in sorted(quantized_names - {name for _, name, _ in layers}):
        if any(groups[target].input_activations for target in match_targets(name, linear, groups)[:1]):
            raise CheckpointError(
                f"{source.label} quantizes the activations of {name}, which transformers does not build as a linear "
                "layer, so `evaluate` cannot measure their loss"
            )
    for module_name, name, layer in layers:
        targets = match_targets(name, linear, groups) or match_targets(module_name, linear, groups)
        if not targets:
            continue
        group = groups[targets[0]]
        # If the group quantizes weights, it covers the packed layers. Otherwise `config.ignore` decides.
        if name in quantized_names if group.weights else not is_match(name, linear, config.ignore or []):
            layer_count += _add_hooks(layer, name, group, source)
    return layer_count


def _iter_linear_layers(streamer: WeightStreamer) -> Iterator[tuple[str, str, nn.Module]]:
    """Yields each layer after its name in the model and its name in the source, which transformers may change."""
    embedding_weight = streamer.model.get_input_embeddings().weight
    for module_name, layer in streamer.model.named_modules():
        if isinstance(layer, nn.Linear | import_transformers().pytorch_utils.Conv1D):
            stored_name = None if layer.weight is embedding_weight else streamer.stored_names.get(layer.weight)
            yield module_name, (stored_name or module_name).removesuffix(".weight"), layer


def _parse_config(source: Source) -> Any:
    """Returns None if no activation is quantized, which needs no import of compressed-tensors."""
    declared = (source.config or {}).get("quantization_config")
    if get_quantization_method(source.config, source.tensors) != COMPRESSED_TENSORS.name or not declared:
        return None
    if declared.get("kv_cache_scheme"):
        raise CheckpointError(f"{source.label} has a kv_cache_scheme, whose loss `evaluate` cannot measure")
    if not any(group.get(f"{side}_activations") for group in declared["config_groups"].values() for side in _SIDES):
        return None
    try:
        from compressed_tensors.quantization import QuantizationConfig  # type: ignore[import-untyped]
    except ImportError:
        raise CheckpointError(
            f"{source.label} quantizes activations, which needs compressed-tensors; install quantmill's extra `models`"
        ) from None
    try:
        return QuantizationConfig(config_groups=declared["config_groups"], ignore=declared.get("ignore"))
    except ValueError as error:
        raise CheckpointError(f"{source.label} has an invalid quantization_config: {error}") from None


def _add_hooks(layer: nn.Module, stored_name: str, group: Any, source: Source) -> bool:
    if group.input_activations:
        quantize_input = _build_quantizer(stored_name, "input", group.input_activations, source)
        layer.register_forward_pre_hook(lambda _, inputs: quantize_input(inputs[0]))
    if group.output_activations:
        quantize_output = _build_quantizer(stored_name, "output", group.output_activations, source)
        layer.register_forward_hook(lambda _, _inputs, output: quantize_output(output))
    return bool(group.input_activations or group.output_activations)


def _build_quantizer(stored_name: str, side: str, arguments: Any, source: Source) -> Callable[[Tensor], Tensor]:
    from compressed_tensors.quantization import QuantizationStatus, forward_quantize

    # compressed-tensors reads the static parameters from the attributes of a module.
    parameters: Any = nn.Module()
    parameters.quantization_status = QuantizationStatus.FROZEN
    for kind in ("scale", "zero_point", "global_scale"):
        if isinstance(stored := source.tensors.get(f"{stored_name}.{side}_{kind}"), StoredTensor):
            parameters.register_buffer(f"{side}_{kind}", read_tensor(stored))
    required_name = {False: f"{side}_scale", "local": f"{side}_global_scale"}.get(arguments.dynamic)
    if required_name and not hasattr(parameters, required_name):
        raise CheckpointError(f"{source.label} lacks {stored_name}.{required_name}, which its config requires")

    def quantize_activations(activations: Tensor) -> Tensor:
        # Each sequence of a batch is a separate request, with its own dynamic scale for the whole tensor.
        sequences = torch.split(activations, 1) if activations.ndim > 2 else [activations]
        parameters.to(activations.device)
        return torch.cat([forward_quantize(parameters, sequence, side, arguments) for sequence in sequences])

    return quantize_activations
