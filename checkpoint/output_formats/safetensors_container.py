"""Lays out an output as safetensors shards with an index, or as a single safetensors file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantmill.checkpoint.plan import Container, Shard, ShardLayout, TensorPlan, get_quantized_specs
from quantmill.checkpoint.storage.model_directory import build_shard_names, get_index_name
from quantmill.ops.files.native_format import build_native_metadata
from quantmill.ops.files.safetensors_header import TensorSpec, build_header


@dataclass(frozen=True)
class SafetensorsContainer(Container):
    # Whether each header describes its quantized tensors, as `load_file` requires.
    has_native_metadata: bool

    def split_into_shards(self, tensors: Sequence[TensorPlan], max_shard_bytes: int) -> list[Shard]:
        """All buffers of a tensor are in the same shard, even if they exceed `max_shard_bytes`."""
        groups: list[list[TensorPlan]] = [[]]
        shard_bytes = 0
        for tensor in tensors:
            tensor_bytes = tensor.get_output_bytes(self.encoding)
            if shard_bytes + tensor_bytes > max_shard_bytes and groups[-1] and self.is_directory:
                groups.append([])
                shard_bytes = 0
            groups[-1].append(tensor)
            shard_bytes += tensor_bytes
        return list(map(Shard, build_shard_names(self.weights_name, len(groups)), groups))

    def compute_layout(self, shard: Shard, metadata: Mapping[str, str]) -> ShardLayout:
        native_metadata = build_native_metadata(get_quantized_specs(shard.tensors)) if self.has_native_metadata else {}
        encoded, header = build_header(self._get_specs(shard), {"format": "pt", **metadata, **native_metadata})
        return ShardLayout(encoded, header.offsets, header.file_size)

    def build_index_files(self, shards: Sequence[Shard]) -> dict[str, Any]:
        if len(shards) == 1:
            return {}
        total_size = sum(tensor.get_output_bytes(self.encoding) for shard in shards for tensor in shard.tensors)
        weight_map = {name: shard.file_name for shard in shards for name in self._get_specs(shard)}
        return {get_index_name(self.weights_name): {"metadata": {"total_size": total_size}, "weight_map": weight_map}}

    def _get_specs(self, shard: Shard) -> dict[str, TensorSpec]:
        return dict(entry for tensor in shard.tensors for entry in tensor.get_buffer_specs(self.encoding).values())
