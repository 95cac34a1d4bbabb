"""The passes over a model, compared with the same quantities in a model that transformers holds in memory."""

from contextlib import contextmanager

import pytest
import torch
import transformers

from quantmill.checkpoint import plan_checkpoint
from quantmill.checkpoint.calibration import fisher
from quantmill.checkpoint.calibration.execution.lockstep import Lockstep, ScaledWeight
from quantmill.checkpoint.calibration.execution.streamed_model import StreamedModel
from quantmill.checkpoint.calibration.execution.wiring import trace_wiring
from quantmill.checkpoint.calibration.hessian import add_damping
from quantmill.checkpoint.calibration.store import CalibrationStore
from quantmill.checkpoint.storage.tensor_reader import ReadContext
from quantmill.ops.quantization import dequantize, quantize
from quantmill.registry.devices import CPU

from tests.support.architectures import save_tiny_model
from tests.support.helpers import mark_full_except
from tests.support.models import TOKENS, compute_relative_error

BATCHES = [TOKENS.view(3, 8), TOKENS.view(2, 12) + 30]


@contextmanager
def open_streamed_model(directory, dtype=torch.float32):
    plan = plan_checkpoint(directory, "int4,block=32", format="native")
    with torch.no_grad(), ReadContext(CPU, None) as context:
        model = StreamedModel(plan.source, plan.tensors, context, dtype)
        yield model, trace_wiring(model, BATCHES[0], lambda _group, _producer: True)


# For the first block: the layers that add to the residual stream, and the first layer of each group with a fold.
EXPECTED_WIRING = {
    "llama": ("o_proj down_proj", "q_proj o_proj gate_proj down_proj"),
    "qwen2": ("o_proj down_proj", "q_proj o_proj gate_proj down_proj"),
    # The norms multiply by `1 + weight`, and each branch ends in a norm.
    "gemma2": ("", "o_proj down_proj"),
    # The second norm also feeds the router.
    "mixtral": ("o_proj", "q_proj o_proj"),
    # The fused projections have several roles.
    "phi3": ("o_proj down_proj", "qkv_proj gate_up_proj"),
    "gpt_neox": ("dense dense_4h_to_h", "query_key_value dense_h_to_4h"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", mark_full_except(["llama", "gemma2", "mixtral"], EXPECTED_WIRING))
def test_wiring_is_traced(tmp_path, model_type, dtype):
    def list_names(layers):
        return {layer.tensor_name.split(".")[-2] for layer in layers if ".layers.0." in layer.tensor_name}

    with open_streamed_model(save_tiny_model(model_type, tmp_path), dtype) as (_, wiring):
        actual = list_names(wiring.residual_writers), list_names(group[0] for group in wiring.folds)
    assert actual == tuple(set(names.split()) for names in EXPECTED_WIRING[model_type])


def test_norm_that_feeds_the_residual_stream_is_not_folded(tmp_path):
    with open_streamed_model(save_tiny_model("opt", tmp_path, do_layer_norm_before=False)) as (_, wiring):
        assert wiring.folds
        assert not any(isinstance(fold.producer, torch.nn.LayerNorm) for fold in wiring.folds.values())


def test_gradient_covariances_match_autograd(tmp_path):
    source = save_tiny_model("gemma2", tmp_path / "in", final_logit_softcapping=0.5)
    store = CalibrationStore(tmp_path, CPU)
    with open_streamed_model(source) as (model, _):
        fisher.accumulate_gradient_covariances(model, store, model.layers, BATCHES, lambda _: None)
    reference, outputs, gradients = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32"), {}, []
    for layer in model.layers:
        module = reference.get_submodule(layer.tensor_name.removesuffix(".weight"))
        module.register_forward_hook(lambda _module, _inputs, output, layer=layer: outputs.update({layer: output}))
    for index, batch in enumerate(BATCHES):
        logits = reference(batch).logits.flatten(0, 1)
        noise = fisher.sample_logit_gradients(logits.detach(), torch.Generator().manual_seed(index))
        gradients.append(torch.autograd.grad(logits, list(outputs.values()), noise))
    for layer, *layer_gradients in zip(outputs, *gradients, strict=True):
        rows = torch.cat([gradient.flatten(0, 1) for gradient in layer_gradients])
        expected = add_damping(rows.T @ (rows / rows.norm(dim=1, keepdim=True)).nan_to_num(), 0.15)
        assert compute_relative_error(fisher.load_gradient_covariance(store, layer)[0], expected) < 1e-3


def test_lockstep_yields_inputs_of_the_quantized_and_the_original_model(tmp_path):
    source, inputs_by_name = save_tiny_model("llama", tmp_path), {}
    quantized, original = (transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32") for _ in range(2))

    def quantize_group(group, inputs):
        weights = [quantize(layer.get_weight(), "int4,block=32") for layer in group]
        for layer, weight in zip(group, weights, strict=True):
            quantized.get_parameter(layer.tensor_name).copy_(dequantize(weight))
            inputs_by_name[layer.tensor_name] = inputs
        return list(map(ScaledWeight, weights))

    with open_streamed_model(source) as (model, wiring):
        Lockstep(model, wiring, quantize_group).run_batches(BATCHES)
    inputs, expected = inputs_by_name["model.layers.1.mlp.down_proj.weight"][1], []
    for reference in (quantized, original):
        block = reference.model.layers[1]
        for module in (block.post_attention_layernorm, block.mlp.down_proj):
            module.register_forward_pre_hook(lambda _, arguments: expected.append(arguments[0].flatten(0, 1)))
        reference(BATCHES[1])
    actual = [inputs.residuals[0], inputs.activations, inputs.residuals[1], inputs.reference_activations]
    torch.testing.assert_close(actual, expected)
