"""Loads a quantized directory as a transformers model whose weights stay packed."""

from typing import Any, NoReturn

import torch

from quantmill.checkpoint.architectures.model_dtype import infer_model_dtype
from quantmill.checkpoint.modeling.packed_model import build_packed_model
from quantmill.checkpoint.sources.compressed_source import group_compressed_tensors
from quantmill.checkpoint.sources.source import Location, open_source
from quantmill.checkpoint.storage.stored_tensors import has_quantized_tensors
from quantmill.formats.errors import CheckpointError
from quantmill.registry.devices import find_device
from quantmill.registry.selection import parse_backend


def load_model(path: Location, device: torch.device | str = "cpu", backend: str | None = None) -> Any:
    """Loads a native or compressed-tensors directory or Hub id, without dequantizing its weights."""
    target_device, source = find_device(device, parse_backend(backend)), group_compressed_tensors(open_source(path))
    if not source.is_model or not has_quantized_tensors(source.tensors):
        raise CheckpointError(
            f"{source.label} is not a native or compressed-tensors model; quantize a model directory first"
        )
    model = build_packed_model(source, infer_model_dtype(source.config, source.tensors), backend).to(target_device)
    model.save_pretrained = _refuse_saving
    return model


def _refuse_saving(*_: Any, **_options: Any) -> NoReturn:
    """Pickles of a loaded model refer to this function, so its module and name must not change."""
    raise CheckpointError(
        "save_pretrained is unsupported, because transformers would reload the packed layers with random weights; "
        "copy the directory that the model was loaded from"
    )
