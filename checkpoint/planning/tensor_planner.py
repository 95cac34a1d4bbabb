"""Decides for each tensor whether it is quantized, and with which scheme."""

from collections import defaultdict
from dataclasses import replace

import torch

from quantmill.checkpoint.output_formats.base import OutputFormat
from quantmill.checkpoint.plan import ModelInfo, TensorPlan
from quantmill.checkpoint.planning.options import QuantizeOptions
from quantmill.checkpoint.planning.scheme_resolution import SchemeResolver
from quantmill.checkpoint.planning.tensor_discovery import Candidate
from quantmill.checkpoint.planning.tensor_parallel import TensorParallelConfig
from quantmill.checkpoint.storage.chunking import get_chunk_layout
from quantmill.formats.errors import QuantmillError
from quantmill.formats.scheme import Scheme
from quantmill.ops.files.native_format import QuantizedSpec
from quantmill.ops.files.safetensors_header import TensorSpec
from quantmill.ops.inputs import get_kernel_dtype
from quantmill.ops.name_patterns import matches_pattern


class TensorPlanner:
    """`tensors` is in the order of `candidates`, and omits the tensors that cannot be planned because of `problems`."""

    def __init__(
        self,
        candidates: list[Candidate],
        options: QuantizeOptions,
        output_format: OutputFormat,
        load_dtype: torch.dtype,
        model: ModelInfo,
    ) -> None:
        self._options, self._is_model = options, model.config is not None
        self._tensor_parallel = TensorParallelConfig(options.tensor_parallel, model.config)
        # transformers dequantizes any matrix as it is stored, so the blocks of a Conv1D can run along its outputs.
        self._quantizes_as_stored = not output_format.supports_input_axis_first and options.method != "calibrated"
        self._resolvers: dict[Scheme | str, SchemeResolver] = {}
        self._overrides = _match_overrides(candidates, options)
        self.problems = [
            *self._tensor_parallel.problems,
            *_list_unmatched_patterns(candidates, options, self._overrides),
        ]
        for scheme in dict.fromkeys((options.scheme, *options.overrides.values())):
            try:
                self._resolvers[scheme] = SchemeResolver(scheme, load_dtype, output_format)
            except QuantmillError as error:
                self.problems.append(str(error))
        self.tensors: list[TensorPlan] = []
        # The layers whose block size the user did not specify.
        self.resizable_names: set[str] = set()
        names_by_error = defaultdict(list)
        for candidate in candidates:
            try:
                if tensor := self._plan_kept_tensor(candidate) or self._plan_layer(candidate):
                    self.tensors.append(tensor)
            except QuantmillError as error:
                names_by_error[str(error)].append(candidate.name)
        self.problems += [f"{message}: {', '.join(names)}" for message, names in names_by_error.items()]

    def _plan_kept_tensor(self, candidate: Candidate) -> TensorPlan | None:
        name, source, keep_reason = candidate.name, candidate.tensor, candidate.classification.keep_reason
        if pattern := candidate.find_matching_pattern(self._options.keep):
            is_parameter = not keep_reason or name.endswith((".weight", ".bias"))
            note, must_be_finite = f"matches {pattern}", self._is_model and is_parameter
        elif keep_reason and name not in self._overrides:
            # Attention masks contain infinities.
            note, must_be_finite = keep_reason.value, "mask" not in name.rpartition(".")[2]
        else:
            return None
        target = TensorSpec(source.dtype, source.shape)
        return TensorPlan(name, source, target, note, must_be_finite, keep_reason, is_kept_on_request=bool(pattern))

    def _plan_layer(self, candidate: Candidate) -> TensorPlan | None:
        """Returns None if the layer's scheme is invalid, which `problems` already reports."""
        name, source, classification = candidate.name, candidate.tensor, candidate.classification
        if classification.input_axis_first and self._quantizes_as_stored:
            classification = replace(classification, input_axis_first=False, partition_axis=None)
        partition = self._tensor_parallel.get_partition_shape(name, source.shape, classification)
        pattern = self._overrides.get(name)
        resolver = self._resolvers.get(self._options.scheme if pattern is None else self._options.overrides[pattern])
        if resolver is None:
            return None
        scheme, note = resolver.resolve_scheme(partition, classification.input_axis_first, len(source.shape))
        if scheme is None:
            return TensorPlan(name, source, TensorSpec(source.dtype, source.shape), note)
        # Raises if the blocks are too large to stream.
        get_chunk_layout(scheme, source.shape)
        if resolver.is_block_resizable:
            self.resizable_names.add(name)
        note = "; ".join(filter(None, (pattern and f"matches {pattern}", note)))
        target = QuantizedSpec(scheme, source.shape, get_kernel_dtype(source.dtype))
        return TensorPlan(name, source, target, note, keep_reason=classification.keep_reason, partition=partition)


def _match_overrides(candidates: list[Candidate], options: QuantizeOptions) -> dict[str, str]:
    """Returns the override pattern for each tensor that has one.

    A pattern forces layers that are kept by default only if it matches no other layer. So `model.layers.0.*` leaves
    that layer's router unquantized, and `*.mlp.gate` quantizes it.
    """
    layers = [candidate for candidate in candidates if not candidate.classification.keep_reason]
    forcing_patterns = [
        pattern for pattern in options.overrides if not any(layer.matches_pattern(pattern) for layer in layers)
    ]
    patterns = {
        candidate.name: candidate.find_matching_pattern(
            forcing_patterns if candidate.classification.keep_reason else options.overrides
        )
        for candidate in candidates
        if not candidate.classification.keep_reason or candidate.classification.can_be_forced
        if not candidate.find_matching_pattern(options.keep)
    }
    return {name: pattern for name, pattern in patterns.items() if pattern is not None}


def _list_unmatched_patterns(
    candidates: list[Candidate], options: QuantizeOptions, overrides: dict[str, str]
) -> list[str]:
    layers = [candidate for candidate in candidates if not candidate.classification.keep_reason]
    hint = f"names look like {next((candidate.name for candidate in layers or candidates), '')!r}"
    problems = [
        f"the keep pattern {pattern!r} matches no tensor; {hint}"
        for pattern in options.keep
        if not any(candidate.matches_pattern(pattern) for candidate in candidates)
        # A tied output head has no tensor, and is never quantized.
        and not matches_pattern("lm_head.weight", pattern)
    ]
    used_overrides = set(overrides.values())
    return problems + [
        f"the override pattern {pattern!r} matches no linear layer that is not kept, tied or already overridden; {hint}"
        for pattern in options.overrides
        if pattern not in used_overrides
    ]
