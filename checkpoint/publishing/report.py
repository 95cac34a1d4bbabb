"""The report of a job: its plan, completed by the preflight checks and then by the results of its stages."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantmill.backends.dtypes import get_dtype_name
from quantmill.checkpoint.plan import Plan, TensorPlan
from quantmill.checkpoint.publishing.auxiliary_files import list_copied_file_notes
from quantmill.checkpoint.stages import StageResults
from quantmill.ops.files.native_format import QuantizedSpec


@dataclass
class JobReport:
    plan: Plan
    device: str
    kernels: list[str] = field(default_factory=list)
    redacted_keys: list[str] = field(default_factory=list)
    output: Path = Path()
    # The remaining fields keep their defaults in a dry run.
    notes: list[str] = field(default_factory=list)
    fallbacks: dict[str, str] = field(default_factory=dict)
    tensor_errors: dict[str, float] = field(default_factory=dict)
    relative_error: float | None = None
    resumed_shards: int | None = None
    seconds: float | None = None

    def add_results(self, results: StageResults, resumed_task_names: Collection[str], has_restarted: bool) -> None:
        shards, self.fallbacks = results.shards.values(), results.fallbacks
        self.kernels = sorted({kernel for shard in shards for kernel in shard.kernels})
        self.device = ", ".join(sorted({shard.device for shard in shards}))
        self.resumed_shards = sum(name in resumed_task_names for name in results.shards)
        if losses := {name: loss for shard in shards for name, loss in shard.losses.items()}:
            self.tensor_errors = {name: _compute_relative_error(*loss) for name, loss in losses.items()}
            self.relative_error = _compute_relative_error(*map(math.fsum, zip(*losses.values(), strict=True)))
        self.notes += results.notes
        names_by_reason = defaultdict(list)
        for name, reason in results.fallbacks.items():
            names_by_reason[reason].append(name)
        for reason, names in names_by_reason.items():
            self.notes.append(f"{len(names)} layers, such as {names[0]}, fell back to search: {reason}")
        if has_restarted:
            self.notes.append("the source or the options changed since an unfinished run, so this one started over")

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON document that the library, the command, the service and the manifest expose."""
        plan = self.plan
        tensors = {tensor.name: self._describe_tensor(tensor) for tensor in plan.tensors}
        group_sizes = Counter((tensor["stored_as"], tensor["note"]) for tensor in tensors.values())
        optional_entries = {
            "relative_error": self.relative_error,
            "worst_tensor": max(self.tensor_errors, key=self.tensor_errors.__getitem__, default=None),
            "resumed_shards": self.resumed_shards,
            "seconds": self.seconds,
        }
        return {
            "source": plan.source.label,
            "revision": plan.source.revision,
            "adapter": plan.source.adapter and plan.source.adapter.label,
            "adapter_revision": plan.source.adapter and plan.source.adapter.revision,
            **plan.options,
            "source_bytes": plan.source.nbytes,
            "output_bytes": sum(tensor["bytes"] for tensor in tensors.values()),
            "bits_per_weight": _compute_bits_per_weight(tensors.values()),
            "bits_per_quantized_weight": _compute_bits_per_weight(tensors[name] for name in plan.quantized),
            "runtimes": {name: support._asdict() for name, support in plan.runtimes.items()},
            "notes": [*plan.notes, *list_copied_file_notes(plan.source), *self.notes],
            "shards": [shard.file_name for shard in plan.shards],
            "groups": [
                {"stored_as": stored_as, "note": note, "tensors": tensor_count}
                for (stored_as, note), tensor_count in group_sizes.most_common()
            ],
            "tensors": tensors,
            "device": self.device,
            "kernels": self.kernels,
            "excluded_files": list(plan.source.excluded_files),
            "redacted_keys": self.redacted_keys,
            "output": str(self.output),
            **_omit_none(optional_entries),
        }

    def _describe_tensor(self, tensor: TensorPlan) -> dict[str, Any]:
        name, target = tensor.name, tensor.target
        return {
            "shape": list(tensor.source.shape),
            "quantized": tensor.is_quantized,
            "stored_as": str(target.scheme) if isinstance(target, QuantizedSpec) else get_dtype_name(target.dtype),
            "note": tensor.note,
            "bytes": tensor.get_output_bytes(self.plan.container.encoding),
            **_omit_none({"fell_back": self.fallbacks.get(name), "relative_error": self.tensor_errors.get(name)}),
        }


def _omit_none(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}


def _compute_bits_per_weight(tensors: Iterable[dict[str, Any]]) -> float | None:
    sizes = [(tensor["bytes"], math.prod(tensor["shape"])) for tensor in tensors]
    element_count = sum(count for _, count in sizes)
    return 8 * sum(byte_count for byte_count, _ in sizes) / element_count if element_count else None


def _compute_relative_error(squared_error: float, squared_norm: float) -> float:
    return math.sqrt(squared_error / squared_norm) if squared_norm else 0.0
