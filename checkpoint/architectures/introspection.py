"""Finds a model's structure: from its family's layout, from the disk cache, or from transformers."""

import json
import re
from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from quantmill.backends.disk_cache import get_cached_file
from quantmill.checkpoint.architectures.decoder_layouts import build_decoder_structure
from quantmill.checkpoint.architectures.loader_trace import trace_loader
from quantmill.checkpoint.architectures.meta_model import build_meta_model
from quantmill.checkpoint.architectures.model_config import Config, remove_quantization_config
from quantmill.checkpoint.architectures.structure import ModelStructure
from quantmill.checkpoint.architectures.transformers_access import lock_transformers
from quantmill.formats.errors import CheckpointError
from quantmill.formats.geometry import Shape

_TRACING_MODULES = ("introspection", "loader_trace", "meta_model", "structure")
# Building a model takes time and memory for each module that these keys count.
_MODULE_COUNT_KEY = re.compile(r"(?:num|n)_(?:\w+_)?(?:layers?|blocks|experts)|(?:en|de)coder_layers|depth")
_MAX_MODULE_COUNT = 1 << 14


def find_model_structure(config: Config, shapes: Mapping[str, Shape]) -> ModelStructure | None:
    """Returns None if transformers is not installed or lacks the architecture. Name rules then apply."""
    _validate_module_counts(config)
    structure = build_decoder_structure(config, shapes)
    if structure and structure.matches_source:
        return structure
    return _get_traced_structure(config, shapes) or (None if "auto_map" in config else structure)


def _get_traced_structure(config: Config, shapes: Mapping[str, Shape]) -> ModelStructure | None:
    if not find_spec("transformers"):
        return None
    config = remove_quantization_config(config)
    sources = [Path(__file__).with_stem(module).read_text() for module in _TRACING_MODULES]
    key = json.dumps([version("transformers"), sources, config, sorted(shapes.items())])
    trace_model = cache(partial(_trace_model, config, shapes))
    try:
        try:
            text = get_cached_file("structure", key, lambda path: path.write_text(trace_model())).read_text()
        # A full cache directory must not change which layers are quantized.
        except OSError:
            text = trace_model()
    # The config is the user's, so transformers can raise any type. It lacks an optional package, or the config is that
    # of remote code or of another version. Loading the source would fail in the same way.
    except Exception:
        return None
    if not text:
        return None
    structure = ModelStructure.from_json(text)
    return structure if structure.matches_source or _is_authoritative(structure, config) else None


def _is_authoritative(structure: ModelStructure, config: Config) -> bool:
    """Returns whether a mismatch is an error of the source. Remote code or another class can have other parameters."""
    if "auto_map" in config:
        return False
    architectures = config.get("architectures")
    if architectures == [structure.class_name]:
        return True
    # Another library's class can add modules to the layers.
    if architectures and structure.surplus_names:
        return False
    # A source that lacks a whole submodel can be that of another class, such as an encoder.
    loaded_submodels = {tensor.parameter_name.partition(".")[0] for tensor in structure.tensors.values()}
    return all(name.partition(".")[0] in loaded_submodels for name in structure.missing_names)


@lock_transformers()
def _trace_model(config: Config, shapes: Mapping[str, Shape]) -> str:
    model = build_meta_model(config)
    return "" if model is None else trace_loader(model, shapes).to_json()


def _validate_module_counts(config: Config) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _validate_module_counts(value)
        elif type(value) is int and value > _MAX_MODULE_COUNT and _MODULE_COUNT_KEY.fullmatch(key):
            raise CheckpointError(f"config.json has {key}={value}; at most {_MAX_MODULE_COUNT} is supported")
