"""Describes the tensors of a model or a file from its headers."""

import math
import os
from pathlib import Path
from typing import Any

from quantmill.backends.dtypes import get_dtype_name
from quantmill.checkpoint.plan import sort_in_model_order
from quantmill.checkpoint.publishing.manifest import verify_files
from quantmill.checkpoint.sources.compressed_source import group_compressed_tensors
from quantmill.checkpoint.sources.quantized_source import get_quantization_method
from quantmill.checkpoint.sources.source import Location, open_source
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.ops.files.file_io import translate_file_errors
from quantmill.ops.files.path_checks import path_exists


def inspect_checkpoint(location: Location, *, verify: bool = False) -> dict[str, Any]:
    """With `verify`, reads every file of an output, and raises unless all match the checksums in its manifest."""
    path = Path(location).expanduser()
    # A local path is verified first: that reports all corrupted files, while opening checks only the weights.
    with translate_file_errors("read", path):
        verified = verify_files(path) if verify and os.fspath(location) and path_exists(path) else None
    source = group_compressed_tensors(open_source(location, with_manifest_files=verify))
    if verify and verified is None:
        verified = verify_files(source.path)
    declared = (source.config or {}).get("quantization_config")
    detected_method = get_quantization_method(source.config, source.tensors)
    method = declared.get("quant_method") if isinstance(declared, dict) else detected_method
    element_count = sum(math.prod(tensor.shape) for tensor in source.tensors.values())
    return {
        "source": source.label,
        "format": "native" if method == "quantmill" else method or "plain",
        "verified": verified,
        "bytes": source.nbytes,
        "weights": element_count,
        "bits_per_weight": 8 * source.nbytes / element_count if element_count else None,
        "tensors": {name: _describe_tensor(source.tensors[name]) for name in sort_in_model_order(source.tensors)},
    }


def _describe_tensor(tensor: TensorReader) -> dict[str, Any]:
    return {
        "shape": list(tensor.shape),
        "dtype": get_dtype_name(tensor.dtype),
        "scheme": str(tensor.spec.scheme) if isinstance(tensor, StoredQuantizedTensor) else None,
        "bytes": tensor.nbytes,
    }
