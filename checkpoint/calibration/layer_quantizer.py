"""Applies steps 3 to 6 to each group of layers, and stores the result so that a resumed run can load it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from quantmill.checkpoint.calibration import equalization
from quantmill.checkpoint.calibration.execution.lockstep import LayerInputs, Lockstep, ScaledWeight
from quantmill.checkpoint.calibration.execution.streamed_linear import StreamedLinear
from quantmill.checkpoint.calibration.execution.streamed_model import StreamedModel
from quantmill.checkpoint.calibration.execution.wiring import LayerGroup, ScaleFold, Wiring
from quantmill.checkpoint.calibration.fisher import load_gradient_covariance
from quantmill.checkpoint.calibration.hessian import HessianStatistics, UnusableInputsError
from quantmill.checkpoint.calibration.qep import PropagatedError
from quantmill.checkpoint.calibration.requirements import is_low_precision
from quantmill.checkpoint.calibration.source_structure import is_already_quantized, mask_correction
from quantmill.checkpoint.calibration.store import CalibrationStore
from quantmill.checkpoint.calibration.yaqa import FactoredHessian, quantize_with_feedback
from quantmill.checkpoint.plan import TensorPlan
from quantmill.checkpoint.storage.scaled_tensor import ScaledTensor
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.formats.errors import add_tensor_name_to_errors
from quantmill.formats.floats import F32_MAX
from quantmill.ops.quantization import quantize
from quantmill.ops.tensor import QuantizedTensor

# Leaves a margin for rounding a scale to a norm's dtype.
_SCALE_LIMIT_FRACTION = 0.99


@dataclass(frozen=True)
class CalibrationResult:
    # For each tensor that falls back to the method `search`, the reason.
    fallbacks: dict[str, str]
    # For each calibrated tensor, a native file that holds it under the name "weight".
    files: dict[str, Path] = field(default_factory=dict)
    # The unquantized values of the tensors that equalization has rescaled.
    rescaled: dict[str, TensorReader] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class LayerQuantizer:
    def __init__(
        self, model: StreamedModel, store: CalibrationStore, plans: list[TensorPlan], global_scales: dict[str, float]
    ) -> None:
        self._model, self._store, self._global_scales = model, store, dict(global_scales)
        for name in model.stacks.keys() & global_scales.keys():
            self._global_scales |= {matrix.name: global_scales[name] for matrix in model.stacks[name].matrices}
        self._sources = {plan.name: plan.source for plan in plans}
        # The entry of each layer that is calibrated is removed.
        fallbacks = {plan.name: "it is a stack of matrices" for plan in plans if plan.is_quantized}
        self.result = CalibrationResult(fallbacks | {layer.tensor_name: "it saw no token" for layer in model.layers})
        self._is_preserved: dict[StreamedLinear, bool] = {}
        self._fold_scales: dict[LayerGroup, Tensor] = {}

    def may_fold(self, group: LayerGroup, producer: nn.Module) -> bool:
        if not all(is_low_precision(layer.spec) and not self._must_preserve(layer) for layer in group):
            return False
        if isinstance(producer, StreamedLinear):
            return equalization.can_absorb_row_scales(producer) and not self._must_preserve(producer)
        return True

    def quantize_layers(self, wiring: Wiring, batches: list[Tensor], report_progress: Callable[[float], None]) -> None:
        element_count = sum(layer.tensor_plan.element_count for layer in self._model.layers)
        unreported = set(self._model.layers)

        def quantize_group(group: LayerGroup, inputs: list[LayerInputs]) -> list[ScaledWeight]:
            weights = self._quantize_group(group, inputs, wiring.folds.get(group))
            # A block that is shared between depths reaches this point several times.
            report_progress(sum(x.tensor_plan.element_count for x in group if x in unreported) / element_count)
            unreported.difference_update(group)
            return weights

        Lockstep(self._model, wiring, quantize_group).run_batches(batches)
        for group, scales in self._fold_scales.items():
            self._apply_fold(group, wiring.folds[group], scales)
        for name in self._model.stacks:
            self._merge_stack(name)
        if self.result.rescaled:
            self.result.notes.append(
                f"equalization rescaled the channels of {len(self.result.rescaled)} tensors, including norms, so an "
                "adapter for the original model does not fit this output; merge it with --adapter instead"
            )

    def _must_preserve(self, layer: StreamedLinear) -> bool:
        if layer not in self._is_preserved:
            arguments = layer.problem.scheme, self._global_scales.get(layer.tensor_name), self._model.backend
            with add_tensor_name_to_errors(layer.tensor_name):
                self._is_preserved[layer] = is_already_quantized(layer.get_weight(), *arguments)
        if self._is_preserved[layer]:
            self.result.fallbacks[layer.tensor_name] = "the scheme already represents its weights"
        return self._is_preserved[layer]

    def _quantize_group(
        self, group: LayerGroup, inputs: list[LayerInputs], fold: ScaleFold | None
    ) -> list[ScaledWeight]:
        layers = [layer for layer in group if not self._must_preserve(layer)]
        stored = {layer: tensors for layer in layers if (tensors := self._store.load_tensors(_get_key(layer)))}
        quantized = {layer: tensors["weight"].permute(layer.axis_order) for layer, tensors in stored.items()}
        # Each file has a copy of the group's scales, so that they cannot differ from those of a stored weight.
        scales = next((tensors.get("fold_scales") for tensors in stored.values()), None)
        if missing := [layer for layer in layers if layer not in stored]:
            try:
                statistics = HessianStatistics.from_activations([batch.activations for batch in inputs])
            except UnusableInputsError as error:
                self.result.fallbacks.update({layer.tensor_name: str(error) for layer in missing})
            else:
                covariances = {layer: load_gradient_covariance(self._store, layer) for layer in missing}
                if fold and not stored:
                    scales = self._compute_fold_scales(covariances, statistics, fold)
                column_scales = scales[fold.scale_indices] if fold and scales is not None else None
                propagated = PropagatedError.from_inputs(
                    statistics, inputs, group[0].get_weight() if len(group) == 1 else None
                )
                divisors = 1 if column_scales is None else column_scales.outer(column_scales)
                hessian = FactoredHessian(statistics.hessian / divisors)
                for layer, covariance in covariances.items():
                    with add_tensor_name_to_errors(layer.tensor_name):
                        quantized[layer] = self._round_weight(layer, hessian, propagated, covariance, column_scales)
                    self._save_weight(_get_key(layer), layer, quantized[layer], scales)
        for layer in quantized:
            self.result.files[layer.tensor_name] = self._store.get_path(_get_key(layer))
            self.result.fallbacks.pop(layer.tensor_name, None)
        if scales is not None:
            self._fold_scales[group] = scales
        column_scales = scales[fold.scale_indices] if fold and scales is not None else None
        return [
            ScaledWeight(quantized[layer], column_scales) if layer in quantized else self._round_to_nearest(layer)
            for layer in group
        ]

    def _compute_fold_scales(
        self, covariances: dict[StreamedLinear, Tensor | None], statistics: HessianStatistics, fold: ScaleFold
    ) -> Tensor:
        weights = {layer: layer.get_weight().float() for layer in covariances}
        diagonals = [value.diagonal(dim1=1, dim2=2).flatten() for value in covariances.values() if value is not None]
        weight = torch.cat(list(weights.values()))
        # G is linear in the size of the gradients, and the loss is quadratic in it.
        row_costs = torch.ones_like(weight[:, 0])
        if len(diagonals) == len(weights):
            row_costs = torch.cat([diagonal * diagonal.sum() for diagonal in diagonals])
        block_size = min(layer.problem.geometry.extents[1] for layer in weights)
        scales = equalization.compute_column_scales(
            weight, row_costs, statistics.get_conditional_variances(), block_size
        )
        limits = [self._get_max_value(layer) / values.abs().amax(dim=0) for layer, values in weights.items()]
        max_scales = torch.stack(limits).amin(dim=0) * _SCALE_LIMIT_FRACTION
        is_norm = not isinstance(fold.producer, StreamedLinear)
        norm_dtype = self._sources[self._model.vector_names[fold.vectors[0]]].dtype if is_norm else None
        return equalization.fit_scales_to_producer(scales, max_scales, fold, norm_dtype)

    def _round_weight(
        self,
        layer: StreamedLinear,
        hessian: FactoredHessian,
        propagated: PropagatedError | None,
        gradient_covariance: Tensor | None,
        column_scales: Tensor | None,
    ) -> QuantizedTensor:
        weight = layer.read_weight().float()
        correction = propagated.compute_correction(weight, gradient_covariance) if propagated else weight * 0
        correction = mask_correction(correction, weight)
        if column_scales is not None:
            weight, correction = weight * column_scales, correction * column_scales
        # A row that would exceed the scheme's range gets a smaller correction, because clipping causes large errors.
        max_fractions = (self._get_max_value(layer) - weight * correction.sign()) / correction.abs()
        weight = weight + correction * max_fractions.amin(dim=1, keepdim=True).clamp_(0, 1)
        arguments = layer.problem.scheme, self._global_scales.get(layer.tensor_name), self._model.backend
        try:
            return quantize_with_feedback(weight, hessian, gradient_covariance, *arguments)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            return quantize_with_feedback(weight, hessian.hessian.diagonal().diag(), None, *arguments)

    def _round_to_nearest(self, layer: StreamedLinear) -> ScaledWeight:
        """Returns the weight that the shard stage will write."""
        scheme, global_scale = layer.problem.scheme, self._global_scales.get(layer.tensor_name)
        with add_tensor_name_to_errors(layer.tensor_name):
            weight = layer.read_weight()
            return ScaledWeight(
                quantize(weight, scheme, "search", global_scale=global_scale, backend=self._model.backend)
            )

    def _get_max_value(self, layer: StreamedLinear) -> float:
        scheme, global_scale = layer.problem.scheme, self._global_scales.get(layer.tensor_name, 1.0)
        limit = scheme.scale_type.max_value * scheme.value_type.half_range * global_scale
        return min(limit, F32_MAX, torch.finfo(layer.spec.dtype).max)

    def _save_weight(self, key: str, layer: StreamedLinear, weight: QuantizedTensor, scales: Tensor | None) -> None:
        stored = replace(weight.permute(layer.axis_order), dtype=layer.spec.dtype)
        self._store.save_tensors(key, {"weight": stored} | ({} if scales is None else {"fold_scales": scales}))

    def _merge_stack(self, name: str) -> None:
        """Replaces the results of a stack's matrices with one for the stack."""
        stack, layers = self._model.stacks[name], {layer.tensor_name: layer for layer in self._model.layers}
        matrices, reasons = [], []
        for layer in (layers[matrix.name] for matrix in stack.matrices):
            if self.result.files.pop(layer.tensor_name, None):
                matrices.append(self._store.load_tensors(_get_key(layer))["weight"])
            else:
                reasons.append(self.result.fallbacks.pop(layer.tensor_name))
                matrices.append(replace(self._round_to_nearest(layer).quantized, dtype=layer.spec.dtype))
        self._store.save_tensors(key := f"merged {name}", {"weight": stack.merge_matrices(matrices)})
        self.result.files[name] = self._store.get_path(key)
        del self.result.fallbacks[name]
        if reasons:
            self.result.fallbacks[name] = f"for {len(reasons)} of its {len(matrices)} experts, {reasons[0]}"

    def _apply_fold(self, group: LayerGroup, fold: ScaleFold, scales: Tensor) -> None:
        def rescale_tensor(name: str, axis: int, factors: Tensor) -> None:
            rescaled = self.result.rescaled
            rescaled[name] = ScaledTensor(rescaled.get(name, self._sources[name]), axis, factors.cpu())

        for layer in group:
            rescale_tensor(layer.tensor_name, layer.axis_order[1], scales[fold.scale_indices])
        for vector in fold.vectors:
            rescale_tensor(self._model.vector_names[vector], 0, 1 / scales)
        if isinstance(producer := fold.producer, StreamedLinear):
            rescale_tensor(name := producer.tensor_name, producer.axis_order[0], 1 / scales)
            if name in self.result.files:
                weight = self._store.load_tensors(_get_key(producer))["weight"].permute(producer.axis_order)
                self._save_weight(key := f"folded {name}", producer, equalization.divide_rows(weight, scales), None)
                self.result.files[name] = self._store.get_path(key)


def _get_key(layer: StreamedLinear) -> str:
    return f"weight {layer.tensor_name}"
