"""Lists and classifies the tensors of an output."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from quantmill.checkpoint.architectures.classification import TensorClassifier
from quantmill.checkpoint.architectures.experts import FusedExperts, find_fused_experts
from quantmill.checkpoint.architectures.families import ExpertNaming, get_expert_naming
from quantmill.checkpoint.architectures.layers import KeepReason, NameClassifier, PartitionAxis, TensorClassification
from quantmill.checkpoint.plan import ModelInfo
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.ops.name_patterns import matches_pattern


@dataclass(frozen=True)
class Candidate:
    name: str
    # Differs from `name` if the tensor is split from fused experts, or renamed with them.
    source_name: str
    tensor: TensorReader
    classification: TensorClassification

    def matches_pattern(self, pattern: str) -> bool:
        return matches_pattern(self.name, pattern) or (
            self.source_name != self.name and matches_pattern(self.source_name, pattern)
        )

    def find_matching_pattern(self, patterns: Iterable[str]) -> str | None:
        return next(filter(self.matches_pattern, patterns), None)


def discover_tensors(model: ModelInfo, dropped_names: Collection[str], split_experts: bool) -> Iterator[Candidate]:
    """With `split_experts`, fused experts become one matrix for each projection, and get the names that loaders use."""
    config, tensors = model.config, model.tensors
    classifier = TensorClassifier(config, model.structure, tensors)
    fused, naming = find_fused_experts(tensors), get_expert_naming(config)
    for name, tensor in tensors.items():
        classification = classifier.classify_tensor(name, tensor)
        if name in fused and classification.keep_reason in (None, KeepReason.UNRECOGNIZED, KeepReason.NOT_LINEAR):
            if split_experts:
                yield from _split_experts(fused[name], naming, NameClassifier(config))
                continue
            partition_axis = PartitionAxis.INPUTS if fused[name].is_down else PartitionAxis.OUTPUTS
            classification = TensorClassification(None, fused[name].input_axis_first, partition_axis)
        if name not in dropped_names:
            output_name = naming.apply_renames(name) if naming and fused and split_experts else name
            yield Candidate(output_name, name, tensor, classification)


def _split_experts(experts: FusedExperts, naming: ExpertNaming | None, classifier: NameClassifier) -> list[Candidate]:
    if naming is None:
        reason = KeepReason.UNSUPPORTED_FUSED_EXPERTS
        return [Candidate(experts.name, experts.name, experts.tensor, TensorClassification(reason))]
    return [
        Candidate(name, experts.name, matrix, classifier.classify_tensor(name, matrix))
        for name, matrix in experts.split_matrices(naming)
    ]
