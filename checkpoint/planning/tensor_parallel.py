"""Computes the partition of a linear layer that each tensor-parallel rank holds."""

from quantmill.checkpoint.architectures.layers import PartitionAxis, TensorClassification, get_leaf_name
from quantmill.checkpoint.architectures.model_config import Config, get_config_size
from quantmill.checkpoint.plan import PartitionShape
from quantmill.formats.errors import CheckpointError
from quantmill.formats.geometry import Shape


class TensorParallelConfig:
    def __init__(self, rank_count: int, config: Config | None) -> None:
        self.rank_count = rank_count
        self._head_count = get_config_size(config, "num_attention_heads", "n_head", "num_heads")
        # With more ranks than key-value heads, each rank holds a copy of one head.
        self._key_value_rank_count = min(rank_count, get_config_size(config, "num_key_value_heads") or rank_count)

    @property
    def problems(self) -> list[str]:
        if self._head_count and self._head_count % self.rank_count:
            return [f"tensor_parallel={self.rank_count} does not divide {self._head_count} attention heads"]
        return []

    def get_partition_shape(self, name: str, shape: Shape, classification: TensorClassification) -> PartitionShape:
        out_features, in_features = reversed(shape[-2:]) if classification.input_axis_first else shape[-2:]
        rank_count = self._key_value_rank_count if get_leaf_name(name) in ("k_proj", "v_proj") else self.rank_count
        axis = classification.partition_axis
        if rank_count == 1 or axis is None:
            return PartitionShape(out_features, in_features)
        size = in_features if axis is PartitionAxis.INPUTS else out_features
        if size % rank_count:
            raise CheckpointError(f"{size} {axis} cannot be partitioned over {rank_count} tensor-parallel ranks")
        if axis is PartitionAxis.INPUTS:
            return PartitionShape(out_features, in_features // rank_count, axis)
        return PartitionShape(out_features // rank_count, in_features, axis)
