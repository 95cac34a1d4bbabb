"""Groups the buffers of a compressed-tensors checkpoint into quantized tensors."""

from dataclasses import replace
from typing import Any

import torch

from quantmill.checkpoint.architectures.model_dtype import infer_model_dtype
from quantmill.checkpoint.sources.quantized_source import ACTIVATION_SCALES, SCALE_NAMES, get_quantization_method
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor, StoredTensor
from quantmill.checkpoint.storage.tensor_encodings import COMPRESSED_TENSORS, UNPACKED_INTEGERS
from quantmill.checkpoint.storage.tensor_io import read_tensor
from quantmill.formats.errors import CheckpointError, SchemeError
from quantmill.formats.geometry import compute_geometry
from quantmill.formats.scheme import Scheme
from quantmill.formats.scheme_text import FULL_AXIS
from quantmill.ops.files.native_format import QuantizedSpec

_VALUE_TYPES = {("int", 8): "q8f", ("int", 4): "q4f", ("int", 2): "q2f", ("float", 8): "e4m3", ("float", 4): "e2m1"}
_UNSUPPORTED_SUFFIXES = (".weight_zero_point", ".weight_g_idx", ".weight_packed")


def group_compressed_tensors(source: Source) -> Source:
    """Returns `source` with one entry for each quantized weight. A source in another format is returned unchanged."""
    if get_quantization_method(source.config, source.tensors) != COMPRESSED_TENSORS.name:
        return source
    tensors = {name: stored for name, stored in source.tensors.items() if isinstance(stored, StoredTensor)}
    groups, dtype = _get_weight_groups(source), infer_model_dtype(source.config, source.tensors)
    quantized = {}
    for name in [name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")]:
        quantized[name] = tensor = _group_buffers(name, tensors, groups, dtype)
        for stored_name, _ in tensor.encoding.get_buffer_specs(name, tensor.spec).values():
            del tensors[stored_name]
    for name in tensors:
        if name.endswith(_UNSUPPORTED_SUFFIXES):
            raise CheckpointError(
                f"{source.label} has {name!r}; zero points, reordered groups and codes without scales are unsupported"
            )
    unquantized = {name: stored for name, stored in tensors.items() if not name.endswith(ACTIVATION_SCALES)}
    return replace(source, tensors={**unquantized, **quantized})


def _get_weight_groups(source: Source) -> list[dict[str, Any]]:
    try:
        config = (source.config or {})["quantization_config"]
        groups = [group["weights"] for group in config["config_groups"].values() if group.get("weights")]
        is_symmetric = all(group.get("symmetric", True) for group in groups)
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{source.label} has a quantization_config without valid config_groups") from None
    if not is_symmetric or config.get("transform_config"):
        raise CheckpointError(f"{source.label} has symmetric=false or a transform_config, which are unsupported")
    return groups


def _group_buffers(
    name: str, tensors: dict[str, StoredTensor], groups: list[dict[str, Any]], dtype: torch.dtype
) -> StoredQuantizedTensor:
    """Selects the config group by the buffers' dtypes and sizes, because loaders may rename the module."""
    matches = {}
    is_unpacked = name in tensors and tensors[name].dtype == torch.int8
    encoding = UNPACKED_INTEGERS if is_unpacked else COMPRESSED_TENSORS
    for group in groups:
        try:
            spec = _infer_spec(name, tensors, group, dtype, is_unpacked)
            pairs = {
                field: (tensors[key], expected)
                for field, (key, expected) in encoding.get_buffer_specs(name, spec).items()
            }
        except (KeyError, TypeError, ValueError, SchemeError):
            continue
        if all(
            (actual.dtype, actual.element_count) == (expected.dtype, expected.element_count)
            for actual, expected in pairs.values()
        ):
            buffers = {
                field: replace(pairs[field][0], dtype=native.dtype, shape=native.shape)
                for field, native in spec.get_buffer_specs().items()
            }
            matches[spec.scheme.value, compute_geometry(spec.scheme, spec.shape)] = spec, buffers
    if len(matches) != 1:
        raise CheckpointError(f"the buffers of {name!r} match {len(matches)} of the config's schemes, expected 1")
    return StoredQuantizedTensor(*matches.popitem()[1], encoding)


def _infer_spec(
    name: str, tensors: dict[str, StoredTensor], group: dict[str, Any], dtype: torch.dtype, is_unpacked: bool
) -> QuantizedSpec:
    value, strategy = _VALUE_TYPES[group["type"], group["num_bits"]], group["strategy"]
    has_packed_integers = group["type"] == "int" and not is_unpacked
    if has_packed_integers:
        stored = tensors[f"{name}_shape"]
        rows, columns = map(int, read_tensor(stored).tolist() if stored.shape == (2,) else ())
    elif value == "e2m1":
        rows, row_bytes = tensors[f"{name}_packed"].shape
        columns = 2 * row_bytes
    else:
        rows, columns = tensors[name].shape
    blocks: dict[str, Any] = {"tensor": None, "channel": (FULL_AXIS,), "block": group.get("block_structure")}
    scheme = Scheme(
        "q8f" if is_unpacked and group["type"] == "int" else value,
        block=(group["group_size"],) if strategy in ("group", "tensor_group") else blocks[strategy],
        scale=SCALE_NAMES[tensors[f"{name}_scale"].dtype],
        two_level=strategy == "tensor_group",
        store="u32" if has_packed_integers else "native",
    )
    return QuantizedSpec(scheme, (rows, columns), dtype)
