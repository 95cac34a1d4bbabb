"""Step 2: G, the covariance of the gradients at each layer's outputs, which is a factor of the Fisher matrix.

The backward pass holds one decoder block. The blocks' inputs are offloaded to files, and each block is recomputed.
"""

import tempfile
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quantmill.checkpoint.calibration.execution.allocator import trim_heaps
from quantmill.checkpoint.calibration.execution.streamed_linear import StreamedLinear, release_weights
from quantmill.checkpoint.calibration.execution.streamed_model import BlockForward, StreamedModel
from quantmill.checkpoint.calibration.hessian import add_damping, add_gram_matrix
from quantmill.checkpoint.calibration.store import CalibrationStore
from quantmill.ops.files.file_io import translate_file_errors

# G is kept in blocks along its diagonal. The whole matrices of a 70B model would take 600 GB.
_MAX_BLOCK_SIZE = 1024
_ENTRY_DAMPING = 0.15
LOGITS_CHUNK_TOKENS = 256


def get_gradient_block_size(out_features: int) -> int:
    return next(size for size in range(min(out_features, _MAX_BLOCK_SIZE), 0, -1) if out_features % size == 0)


def load_gradient_covariance(store: CalibrationStore, layer: StreamedLinear) -> Tensor | None:
    """Returns the damped diagonal blocks of G as [blocks, size, size], or None if the layer has no usable G."""
    covariance: Tensor | None = store.load_tensors(_get_key(layer)).get("covariance")
    if covariance is None or not (covariance.isfinite().all() and covariance.any()):
        return None
    return add_damping(covariance, _ENTRY_DAMPING)


def accumulate_gradient_covariances(
    model: StreamedModel,
    store: CalibrationStore,
    layers: Collection[StreamedLinear],
    batches: list[Tensor],
    report_progress: Callable[[float], None],
) -> None:
    """Stores G for `layers`. Each file records how many batches it sums, so an interrupted run repeats at most one."""
    batch_counts = {layer: int(store.load_tensors(_get_key(layer)).get("batch_count", 0)) for layer in layers}
    layer_fraction = 1 / (len(batches) * len(layers))
    for index, batch in enumerate(batches):
        pending = {layer for layer in layers if batch_counts[layer] <= index}
        report_progress((len(layers) - len(pending)) * layer_fraction)
        if pending:
            _BackwardPass(model, store, pending, index, lambda: report_progress(layer_fraction)).run_batch(batch)


def sample_logit_gradients(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Returns random vectors whose covariance is the Fisher matrix of each token's softmax, `diag(p) - p pᵀ`."""
    probabilities = logits.float().softmax(dim=-1)
    signs = torch.empty_like(probabilities).bernoulli_(generator=generator).mul_(2).sub_(1)
    noise = signs.mul_(probabilities.sqrt())
    return noise.addcmul_(probabilities, noise.sum(dim=-1, keepdim=True), value=-1)


def _get_key(layer: StreamedLinear) -> str:
    return f"gradients {layer.tensor_name}"


class _StreamedMatmul(torch.autograd.Function):
    """Saves no weight for the backward pass, and passes the gradient at its output to `record_gradient`."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: StreamedLinear, record_gradient: Callable[..., None]) -> Tensor:
        context.layer, context.record_gradient = layer, record_gradient
        return nn.functional.linear(x, layer.get_weight())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        context.record_gradient(context.layer, gradients[0])
        weight = context.layer.get_weight()
        context.layer.release_weight()
        return gradients[0] @ weight, None, None


class _BackwardPass:
    def __init__(
        self,
        model: StreamedModel,
        store: CalibrationStore,
        pending: set[StreamedLinear],
        batch_index: int,
        report_layer: Callable[[], None],
    ) -> None:
        self._model, self._store, self._pending, self._batch_index = model, store, pending, batch_index
        self._report_layer, self._files = report_layer, ExitStack()

    def run_batch(self, batch: Tensor) -> None:
        model = self._model
        with self._files, torch.enable_grad():
            with model.intercept_calls(self._multiply, self._checkpoint_block):
                head_input = model.compute_head_input(batch)
            gradient = self._compute_head_gradient(head_input.detach().reshape(-1, head_input.shape[-1]))
            with model.intercept_calls(self._multiply, self._checkpoint_block):
                torch.autograd.backward(head_input, gradient.view_as(head_input))

    def _compute_head_gradient(self, head_input: Tensor) -> Tensor:
        generator = torch.Generator(head_input.device).manual_seed(self._batch_index)
        gradients: list[Tensor] = []
        for chunk in torch.split(head_input, LOGITS_CHUNK_TOKENS):
            logits = self._model.compute_logits(leaf := chunk.detach().requires_grad_())
            logit_gradients = sample_logit_gradients(logits.detach(), generator).to(logits.dtype)
            gradients += torch.autograd.grad(logits, leaf, logit_gradients)
        return torch.cat(gradients)

    def _multiply(self, layer: StreamedLinear, x: Tensor) -> Tensor:
        output: Tensor = _StreamedMatmul.apply(x, layer, self._record_gradient)
        return output

    def _checkpoint_block(self, block: nn.Module, forward: BlockForward, hidden_states: Tensor) -> Any:
        if not hidden_states.requires_grad:
            hidden_states = hidden_states.detach().requires_grad_().clone()
        with torch.autograd.graph.saved_tensors_hooks(self._offload_tensor, self._load_tensor):
            output = checkpoint(forward, hidden_states, use_reentrant=False, preserve_rng_state=False)
        release_weights(block)
        # The graph's nodes fragment the heap, which would grow with every block.
        trim_heaps()
        return output

    def _offload_tensor(self, tensor: Tensor) -> Any:
        with translate_file_errors("write", self._store.directory):
            file = self._files.enter_context(tempfile.TemporaryFile(dir=self._store.directory))  # noqa: SIM115
            torch.save(tensor.detach(), file)
        return file

    def _load_tensor(self, file: IO[bytes]) -> Any:
        file.seek(0)
        return torch.load(file, weights_only=True)

    def _record_gradient(self, layer: StreamedLinear, gradient: Tensor) -> None:
        """Adds `g gᵀ / |g|` for each token, so that a few tokens with large gradients do not dominate."""
        if layer not in self._pending:
            return
        self._pending.remove(layer)
        gradient, size = gradient.reshape(-1, layer.out_features).float(), get_gradient_block_size(layer.out_features)
        gradient = gradient * gradient.norm(dim=1, keepdim=True).clamp_(min=torch.finfo().tiny).rsqrt_()
        covariance = self._store.load_tensors(_get_key(layer)).get("covariance") if self._batch_index else None
        if covariance is None:
            covariance = gradient.new_zeros(layer.out_features // size, size, size)
        for block, columns in zip(covariance, torch.split(gradient, size, dim=1), strict=True):
            add_gram_matrix(block, columns)
        batch_count = torch.tensor(self._batch_index + 1)
        self._store.save_tensors(_get_key(layer), {"covariance": covariance, "batch_count": batch_count})
        trim_heaps()
        self._report_layer()
