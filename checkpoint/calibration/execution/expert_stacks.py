"""Presents a quantized tensor that holds all experts of a layer as one matrix for each expert, and reassembles it."""

from dataclasses import dataclass, replace

import torch

from quantmill.backends.problem import get_problem
from quantmill.checkpoint.architectures.expert_readers import ExpertMatrix
from quantmill.checkpoint.architectures.experts import find_fused_experts, get_fused_experts_module
from quantmill.checkpoint.architectures.families import get_model_family
from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.plan import TensorPlan
from quantmill.formats.scheme import Scheme
from quantmill.ops.files.native_format import QuantizedSpec
from quantmill.ops.tensor import QuantizedTensor


@dataclass(frozen=True)
class SplitStack:
    matrices: list[TensorPlan]
    # Permutes the stored tensor to [experts, out_features, in_features], and back.
    axis_order: tuple[int, ...]
    # The scheme of the permuted tensor.
    scheme: Scheme

    @property
    def input_axis_first(self) -> bool:
        return self.axis_order[1] == 2

    def merge_matrices(self, matrices: list[QuantizedTensor]) -> QuantizedTensor:
        data, scales = torch.stack([q.data for q in matrices]), torch.stack([q.scales for q in matrices])
        shape = (len(matrices), *matrices[0].shape)
        return replace(matrices[0], data=data, scales=scales, shape=shape, scheme=self.scheme).permute(self.axis_order)


def split_expert_stacks(config: Config | None, plans: list[TensorPlan]) -> dict[str, SplitStack]:
    """Omits a stack whose blocks or words span experts, or that transformers multiplies in one batched matmul."""
    plans_by_name, stacks = {plan.name: plan for plan in plans}, {}
    for name, experts in find_fused_experts({plan.name: plan.source for plan in plans}).items():
        spec, is_transposed = plans_by_name[name].target, experts.input_axis_first
        if not isinstance(spec, QuantizedSpec):
            continue
        axis_order = (0, 2, 1) if is_transposed else (0, 1, 2)
        problem = get_problem(spec.scheme, spec.shape, spec.dtype).permute_axes(axis_order)
        is_batched = is_transposed and not get_model_family(config).multiplies_experts_individually
        if is_batched or problem.scheme.packed_dim > 1 or problem.geometry.extents[0] > 1:
            continue
        shape, block = tuple(spec.shape[axis] for axis in axis_order[1:]), (problem.scheme.block or ())[-2:]
        matrix_spec = replace(spec, shape=shape, scheme=replace(problem.scheme, block=block or None))
        module, projection = get_fused_experts_module(name), "down_proj" if experts.is_down else "gate_up_proj"
        matrices = [
            TensorPlan(
                f"{module}.{index}.{projection}.weight",
                ExpertMatrix(experts.tensor, index, 0, shape, is_transposed),
                matrix_spec,
            )
            for index in range(spec.shape[0])
        ]
        stacks[name] = SplitStack(matrices, axis_order, problem.scheme)
    return stacks


def list_split_plans(config: Config | None, plans: list[TensorPlan]) -> list[TensorPlan]:
    stacks = split_expert_stacks(config, plans)
    return [part for plan in plans for part in (stacks[plan.name].matrices if plan.name in stacks else [plan])]
