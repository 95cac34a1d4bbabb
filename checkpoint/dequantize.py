"""Dequantizes a model or a safetensors file."""

from typing import Any

import torch

from quantmill.backends.dtypes import get_dtype_name
from quantmill.checkpoint.architectures.experts import fuse_separate_experts
from quantmill.checkpoint.architectures.model_config import remove_quantization_config, replace_all_config_dtypes
from quantmill.checkpoint.output_formats.safetensors_container import SafetensorsContainer
from quantmill.checkpoint.pipeline import run_plan
from quantmill.checkpoint.plan import Plan, TensorPlan, sort_in_model_order
from quantmill.checkpoint.planning.options import OutputOptions, QuantizeOptions, RunOptions
from quantmill.checkpoint.sources.compressed_source import group_compressed_tensors
from quantmill.checkpoint.sources.fp8_source import group_fp8_tensors
from quantmill.checkpoint.sources.quantized_source import get_quantization_method
from quantmill.checkpoint.sources.source import Location
from quantmill.checkpoint.storage.model_directory import WEIGHTS_FILE
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor, StoredTensor
from quantmill.checkpoint.storage.tensor_encodings import NATIVE
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.checkpoint.streaming.progress import ProgressCallback
from quantmill.checkpoint.streaming.shard_stage import ShardStage
from quantmill.formats.errors import CheckpointError
from quantmill.ops.files.paths import check_output_path
from quantmill.ops.files.safetensors_header import TensorSpec
from quantmill.ops.inputs import parse_float_dtype


def dequantize_checkpoint(
    source: Location,
    output: Location,
    *,
    dtype: torch.dtype | str | None = None,
    overwrite: bool = OutputOptions.overwrite,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Reads native, compressed-tensors or FP8, and returns a report. `options` are the fields of `RunOptions`.

    Quantized tensors are dequantized to `dtype`, which the config then declares. Other tensors are copied.
    """
    check_output_path(output)
    requested_dtype = None if dtype is None else parse_float_dtype(dtype)
    run_options = RunOptions.from_keywords(**options)
    opened_source = group_compressed_tensors(group_fp8_tensors(run_options.open_source(source)))
    if not any(isinstance(tensor, StoredQuantizedTensor) for tensor in opened_source.tensors.values()):
        method = get_quantization_method(opened_source.config, opened_source.tensors)
        state = f"is quantized with {method}" if method else "holds no quantized tensor"
        raise CheckpointError(
            f"source {opened_source.label} {state}; expected the native, compressed-tensors or FP8 format"
        )
    tensors = fuse_separate_experts(opened_source.config, opened_source.tensors)
    config = opened_source.config and remove_quantization_config(opened_source.config)
    if config and requested_dtype:
        config = replace_all_config_dtypes(config, get_dtype_name(requested_dtype))
    container = SafetensorsContainer(NATIVE, WEIGHTS_FILE, opened_source.is_model, has_native_metadata=True)
    tensor_plans = [_plan_tensor(name, tensors[name], requested_dtype) for name in sort_in_model_order(tensors)]
    shards = container.split_into_shards(tensor_plans, QuantizeOptions.shard_bytes)
    plan = Plan(
        source=opened_source,
        container=container,
        shards=shards,
        stages=[ShardStage(container, shards)],
        config=config,
        options={"format": "plain", "dtype": requested_dtype and get_dtype_name(requested_dtype)},
    )
    return run_plan(plan, output, run_options, overwrite, progress).to_dict()


def _plan_tensor(name: str, source: TensorReader, dtype: torch.dtype | None) -> TensorPlan:
    if isinstance(source, StoredTensor):
        return TensorPlan(name, source, TensorSpec(source.dtype, source.shape), "copied", must_be_finite=False)
    origin = source.spec.scheme if isinstance(source, StoredQuantizedTensor) else "separate experts"
    return TensorPlan(name, source, TensorSpec(dtype or source.dtype, source.shape), f"from {origin}")
