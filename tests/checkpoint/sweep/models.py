"""Builds and caches a tiny random checkpoint, with the reference values that its quantized copy is compared with."""

import re
import shutil
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from tests.checkpoint.sweep.configs import build_tiny_config
from tests.checkpoint.sweep.inputs import generate_candidate_inputs

MAX_PARAMETER_COUNT = 12_000_000
# A model may keep some modules in float32 only when it is loaded, which changes their rounding.
MAX_ROUND_TRIP_ERROR = 0.03

_HEAD_MODULE = re.compile(r"(\w+_)?heads?|cls|classifier|\w*predictions|vocab_transform|vocab_projector|pred_layer")
_TOWER_MODULE = re.compile(
    r"\w*(vision|visual|image|video|audio|speech|acoustic|semantic|protein|vqmodel|vq_model|qformer|perceiver|resampler"
    r"|projector|connector|aligner|merger|multi_modal|multimodal|high_res|generation_|vocoder|t2u_)\w*|vit|sam_model"
)
_TYPES_WITHOUT_BFLOAT16 = ("reformer", "xlnet", "xlstm")
# Their vision or audio tower is named `encoder`.
_TYPES_WITH_ENCODER_TOWER = (
    "granite_speech",
    "granite_speech_plus",
    "pp_formulanet",
    "vision-encoder-decoder",
    "pix2struct",
)


@dataclass
class Reference:
    """What the unquantized checkpoint gives after `from_pretrained`."""

    inputs: dict
    output: torch.Tensor
    parameters: dict
    # The linear weights that are expected to be quantized.
    linear_weight_names: list
    loading_problems: set
    # The output's error after rounding those weights to int8 by row, independently of quantmill.
    int8_error: float


def load_or_build_reference(case, directory, fused=False):
    """Returns the `Reference` of the checkpoint in `directory / "source"`, which is built unless it is cached.

    With `fused`, the checkpoint has transformers' in-memory names and 3-D experts instead of the published layout.
    """
    path = directory / "reference.pt"
    if path.exists():
        return Reference(**torch.load(path))
    shutil.rmtree(directory / "source", ignore_errors=True)
    reference = _build_reference(case, directory / "source", fused)
    torch.save(vars(reference), path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)
    return reference


def load_pretrained(case, directory):
    """Returns the model, and its missing, unexpected and mismatched keys."""
    model, loading_info = case.auto_class.from_pretrained(directory, output_loading_info=True)
    return model, {f"{kind}: {key}" for kind, keys in loading_info.items() for key in keys}


@torch.no_grad()
def compute_output(model, inputs):
    torch.manual_seed(0)
    outputs = model(**inputs)
    if "text_embeds" in outputs:
        return torch.cat([outputs["text_embeds"], outputs["image_embeds"]], -1).float()
    output = outputs["logits"] if "logits" in outputs else outputs[0]
    # Some models mask the logits of special tokens with the dtype's minimum.
    return output.float().masked_fill(output < -1e4, 0)


def compute_output_error(actual, expected):
    """Returns the median over tokens of the relative error, which ignores a token that is routed to another expert."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


@torch.no_grad()
def _build_reference(case, source, fused):
    config = build_tiny_config(case.model_type)
    if case.auto_class_name == "AutoModelForImageClassification":
        # The default of two logits is too few to measure an error.
        config.num_labels = 32
    with torch.device("meta"):
        parameters = dict(case.auto_class.from_config(config).named_parameters())
    if (parameter_count := sum(map(torch.numel, parameters.values()))) > MAX_PARAMETER_COUNT:
        name = max(parameters, key=lambda name: parameters[name].numel())
        raise ValueError(f"{parameter_count} parameters; the largest is {name} {tuple(parameters[name].shape)}")
    torch.manual_seed(0)
    dtype = torch.float32 if case.model_type in _TYPES_WITHOUT_BFLOAT16 else torch.bfloat16
    original = case.auto_class.from_config(config, dtype=dtype).eval()
    _randomize_parameters(original)
    inputs, original_output = _find_inputs(original)
    original.save_pretrained(source, save_original_format=not fused)

    model, loading_problems = load_pretrained(case, source)
    output = compute_output(model, inputs)
    if not (error := compute_output_error(output, original_output)) <= MAX_ROUND_TRIP_ERROR:
        raise ValueError(f"the unquantized round trip changes the output by {error:.3f}")
    parameters = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    linear_weight_names = _list_linear_weights(case, model)
    if not linear_weight_names:
        raise ValueError("the model has no linear weights outside its head and towers")
    for name in linear_weight_names:
        weight = model.get_parameter(name)
        scales = weight.float().abs().amax(-1, keepdim=True) / 127
        weight.copy_((weight / scales).round() * scales)
    int8_error = compute_output_error(compute_output(model, inputs), output)
    if not int8_error > 0:
        raise ValueError("the output does not depend on the linear weights")
    return Reference(inputs, output, parameters, linear_weight_names, loading_problems, int8_error)


def _iterate_linear_weights(model):
    """Yields the name and the value of the weights of linear layers, `Conv1D` layers and stacked experts."""
    for name, parameter in model.named_parameters():
        module_name, _, leaf = name.rpartition(".")
        module = model.get_submodule(module_name)
        is_linear = isinstance(module, nn.Linear | transformers.Conv1D) and leaf == "weight"
        is_experts = "expert" in f"{module_name} {type(module).__name__}".lower() and "bias" not in leaf
        # A matrix that an experts module holds directly is a stack with its first two axes flattened.
        if is_linear or (is_experts and parameter.ndim >= 2 and min(parameter.shape[-2:]) >= 16):
            yield name, parameter


def _list_linear_weights(case, model):
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    head = model.get_output_embeddings()
    excluded = embeddings | set(head.parameters() if isinstance(head, nn.Module) else ())
    if case.model_type in _TYPES_WITH_ENCODER_TOWER:
        excluded |= set(model.base_model.encoder.parameters())
    patterns = [_HEAD_MODULE, _TOWER_MODULE] if case.is_text_generating else [_HEAD_MODULE]
    return [
        name
        for name, weight in _iterate_linear_weights(model)
        if weight not in excluded
        and not any(pattern.fullmatch(part) for pattern in patterns for part in name.split("."))
    ]


def _randomize_parameters(model):
    """Gives each layer an effect on the output. The default initialization has tiny weights, and zeros or ones."""
    matrices = {weight for _, weight in _iterate_linear_weights(model)}
    matrices |= {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for parameter in model.parameters():
        # Frozen parameters are computed tables, such as sinusoidal positions, which may not be saved.
        if not parameter.requires_grad:
            continue
        noise = torch.randn(parameter.shape)
        if parameter in matrices:
            values = 0.7 * noise * parameter.shape[-1] ** -0.5
        else:
            # Parameters that the model does not initialize hold arbitrary memory.
            values = parameter.nan_to_num(0, 0, 0).clamp(-16, 16) + 0.1 * noise
        parameter.copy_(values.bfloat16())


def _find_inputs(model):
    """Returns the first of the candidate inputs that gives a finite output, and that output."""
    errors = []
    for inputs in generate_candidate_inputs(model):
        try:
            output = compute_output(model, inputs)
        except Exception as error:
            errors.append(error)
        else:
            if output.isfinite().all():
                return inputs, output
            errors.append(ValueError("the output is not finite"))
    raise ValueError(" | ".join(dict.fromkeys(f"{type(error).__name__}: {error}" for error in errors))) from errors[0]
