"""Runs a language model's blocks on a whole batch, and its head on one window at a time.

Each weight is then read once for the batch, and the logits, which are the largest activations, stay small.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from quantmill.checkpoint.architectures.transformers_access import import_transformers
from quantmill.checkpoint.modeling.weight_streaming import WeightStreamer, find_blocks
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.formats.errors import CheckpointError, QuantmillError


class _HeadReached(BaseException):
    """Ends a forward pass before the logits."""


def _stop_at_head(*_: Any) -> None:
    raise _HeadReached


def _return_result(result: Any, /, *_: Any, **_options: Any) -> Any:
    return result


@dataclass(frozen=True)
class DecoderOutput:
    tokens: Tensor
    hidden_states: Tensor
    # The submodel that returned `hidden_states`, and the class of its result.
    decoder: nn.Module
    output_class: type


class TwoPhaseModel:
    def __init__(self, source: Source, context: ReadContext, dtype: torch.dtype, device: torch.device) -> None:
        self.label = source.label
        with self._translate_errors("build"):
            self.streamer = WeightStreamer(source, context, dtype, device)
            self._model = self.streamer.model
            self._head, embedding = self._model.get_output_embeddings(), self._model.get_input_embeddings()
        submodels = (
            child for child in self._model.modules() if isinstance(child, import_transformers().PreTrainedModel)
        )
        self._decoders = [
            submodel
            for submodel in submodels
            if embedding in (children := set(submodel.modules())) and self._head not in children
        ]
        if self._head is None or not self._decoders:
            raise CheckpointError(f"{self.label} has no language modeling head after a decoder")
        self.blocks = list(find_blocks(self._decoders[-1]))

    @torch.no_grad()
    def run_decoder(self, tokens: Tensor) -> DecoderOutput:
        """`tokens` is [window_count, window_length]."""
        outputs: list[DecoderOutput] = []

        def record_output(decoder: nn.Module, _inputs: Any, output: Any) -> None:
            # A multimodal model nests its decoders, and the outermost one returns last.
            outputs[:] = [DecoderOutput(tokens, output[0], decoder, type(output))]

        with self._translate_errors("run"), ExitStack() as stack:
            stack.enter_context(patch.object(self._head, "forward", _stop_at_head))
            for decoder in self._decoders:
                stack.enter_context(decoder.register_forward_hook(record_output))
            with suppress(_HeadReached):
                self._model(input_ids=tokens, use_cache=False, return_dict=True)
            return outputs[0]

    @torch.no_grad()
    def iter_logits(self, output: DecoderOutput, window_indices: range) -> Iterator[Tensor]:
        """Calls the model with its decoder's result replaced, because `forward` may scale or cap the logits."""
        with self.streamer.load_parameters(self._head.parameters()):
            for index in window_indices:
                result = output.output_class(last_hidden_state=output.hidden_states[index, None])
                with (
                    self._translate_errors("run"),
                    patch.object(output.decoder, "forward", partial(_return_result, result)),
                ):
                    logits = self._model(input_ids=output.tokens[index, None], use_cache=False, return_dict=True).logits
                yield logits[0]

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except QuantmillError:
            raise
        # An inconsistent config makes a model's code raise any exception.
        except Exception as error:
            reason = " ".join(str(error).split())
            raise CheckpointError(
                f"transformers cannot {action} {self.label} as a language model: {type(error).__name__}: {reason:.500}"
            ) from error
