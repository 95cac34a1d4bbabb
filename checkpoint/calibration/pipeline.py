"""Runs calibration's passes in order: wiring, tokens, gradients, and then the quantization of every layer.

Each layer's rounding error E minimizes `tr(Eᵀ G E H)`, which approximates the KL divergence from the original model.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from quantmill.checkpoint.calibration import fisher, self_calibration
from quantmill.checkpoint.calibration.execution.streamed_model import StreamedModel
from quantmill.checkpoint.calibration.execution.wiring import Wiring, trace_wiring
from quantmill.checkpoint.calibration.layer_quantizer import CalibrationResult, LayerQuantizer
from quantmill.checkpoint.calibration.requirements import Workload, get_compute_dtype, needs_gradients
from quantmill.checkpoint.calibration.store import CalibrationStore
from quantmill.checkpoint.datasets.dataset import Dataset
from quantmill.checkpoint.modeling.pretrained import load_tokenizer
from quantmill.checkpoint.modeling.tokenization import read_sequences
from quantmill.checkpoint.plan import TensorPlan
from quantmill.checkpoint.sources.auxiliary_names import is_tokenizer_file
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.formats.errors import CheckpointError, QuantmillError

# The relative durations of the passes.
_SAMPLING_COST, _GRADIENT_COST, _QUANTIZATION_COST = 3, 2, 5
_PROBE_SHAPE = (2, 8)
_MODEL_PACKAGES = ("torch.", "transformers.", "quantmill.checkpoint.calibration.execution.")


@torch.no_grad()
def calibrate_model(
    source: Source,
    tensor_plans: list[TensorPlan],
    workload: Workload,
    context: ReadContext,
    directory: Path,
    global_scales: dict[str, float],
    report_progress: Callable[[float], None],
    dataset: Dataset | None,
    seed: int,
) -> CalibrationResult:
    """Calibrates on `dataset`, or without one on tokens that the model samples with `seed`.

    Results in `directory` are reused after an interruption. `report_progress` receives increments, as fractions.
    """
    shape = workload.sequence_count, workload.sequence_length
    # The data is read before the model is built, so that invalid data is reported early.
    tokens = None if dataset is None else read_sequences(load_tokenizer(source), dataset, *shape, seed)
    model = StreamedModel(source, tensor_plans, context, get_compute_dtype(context.device))
    prefix = _get_prefix_tokens(source)
    if (max_id := max([*prefix, 0 if tokens is None else int(tokens.max())])) >= model.vocabulary_size:
        raise CheckpointError(
            f"the tokenizer of {source.label} produces the token id {max_id}, but its model has only "
            f"{model.vocabulary_size} embeddings; use the model's own tokenizer"
        )
    store = CalibrationStore(directory, context.device)
    quantizer = LayerQuantizer(model, store, tensor_plans, global_scales)
    probe_tokens = torch.randint(model.vocabulary_size, _PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
    with _translate_model_errors(source, "run"):
        wiring = trace_wiring(model, probe_tokens[:, : workload.sequence_length], quantizer.may_fold)
    total_cost = _SAMPLING_COST * (tokens is None) + _GRADIENT_COST * workload.uses_gradients + _QUANTIZATION_COST

    def track_pass(cost: int) -> Callable[[float], None]:
        return lambda fraction: report_progress(fraction * cost / total_cost)

    if tokens is None:
        with _translate_model_errors(source, "sample text from"):
            tokens = self_calibration.sample_sequences(model, store, shape, prefix, seed, track_pass(_SAMPLING_COST))
    if workload.uses_gradients:
        batches = workload.split_for_gradients(tokens)
        quantizer.result.notes.extend(_run_backward_pass(model, store, wiring, batches, track_pass(_GRADIENT_COST)))
    batches = [*workload.split_into_batches(tokens), self_calibration.cut_short_sequences(tokens, prefix)]
    quantizer.quantize_layers(wiring, batches, track_pass(_QUANTIZATION_COST))
    return quantizer.result


def _get_prefix_tokens(source: Source) -> list[int]:
    """Returns the BOS token if the tokenizer starts every sequence with it. Sampling works without a tokenizer."""
    if any(map(is_tokenizer_file, source.auxiliary_files)):
        with suppress(CheckpointError):
            tokenizer = load_tokenizer(source)
            return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    return []


def _run_backward_pass(
    model: StreamedModel,
    store: CalibrationStore,
    wiring: Wiring,
    batches: list[Tensor],
    report_progress: Callable[[float], None],
) -> list[str]:
    """Returns notes for the report."""
    if layers := [layer for layer in wiring.groups if needs_gradients(layer.tensor_plan)]:
        try:
            fisher.accumulate_gradient_covariances(model, store, layers, batches, report_progress)
        except RuntimeError as error:
            if not _is_model_error(error):
                raise
            return [f"calibrated without gradients, because the backward pass failed: {_describe_error(error)}"]
    return []


def _is_model_error(error: BaseException) -> bool:
    """Whether the model's code raised `error`, as opposed to the caller's progress callback, for example."""
    if isinstance(error, QuantmillError | MemoryError | OSError | torch.OutOfMemoryError):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith(_MODEL_PACKAGES)


def _describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition('\n')[0]}"


@contextmanager
def _translate_model_errors(source: Source, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _is_model_error(error):
            raise
        raise CheckpointError(
            f"transformers cannot {action} {source.label} with text as its only input ({_describe_error(error)}); "
            "check its config.json, or use the method `search`"
        ) from error
