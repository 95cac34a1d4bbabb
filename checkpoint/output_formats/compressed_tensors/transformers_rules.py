"""Rules for the compressed-tensors outputs that transformers loads incorrectly.

By default transformers matches the config's `targets` against its module names, and randomly initializes any linear
layer whose name differs in the file. With `dequantize` in the config it uses the file's tensor names instead. That is
safe for any architecture, but supports only one scheme for the experts and one for the other layers.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from quantmill.checkpoint.architectures.expert_readers import ExpertMatrix
from quantmill.checkpoint.architectures.families import get_expert_naming, get_model_family
from quantmill.checkpoint.architectures.layers import KeepReason, get_experts_module, get_leaf_name
from quantmill.checkpoint.architectures.model_config import Config, is_causal_language_model
from quantmill.checkpoint.architectures.structure import Conversion, LoadedTensor, ParameterKind, Submodel
from quantmill.checkpoint.output_formats.compressed_tensors.module_patterns import SUBMODEL_PATTERN
from quantmill.checkpoint.plan import ModelInfo, TensorPlan, get_quantized_specs
from quantmill.formats.scheme import Scheme
from quantmill.formats.scheme_text import FULL_AXIS

# Llama's module names. Loaders rename the modules of other architectures to these.
_STANDARD_NAME = re.compile(r"\.layers\.[0-9]+\.(?:self_attn|mlp)\.[\w.]*_proj\w*\.weight$")
_LAYER_SUFFIX = re.compile(r"\w+\.[0-9]+\..*")


def is_tested(config: Config | None) -> bool:
    return get_model_family(config).is_tested


def is_matched_by_name(model: ModelInfo) -> bool:
    """Returns whether the output omits `dequantize` even with one scheme. Llama 4's separate experts require that."""
    family = get_model_family(model.config)
    if family.expert_naming and family.expert_naming.stays_separate:
        return True
    return family.is_matched_by_name and is_causal_language_model(model.config) and not model.is_sentence_transformer


def is_dequantized_on_load(model: ModelInfo, tensors: Sequence[TensorPlan]) -> bool:
    # transformers cannot combine `dequantize` with a rule that splits a weight, even if no stored name matches it.
    splits_weights = model.structure and model.structure.split_patterns
    return not (is_matched_by_name(model) or splits_weights) and _has_single_scheme(_get_schemes(tensors))


def list_unsupported_reasons(model: ModelInfo, tensors: Sequence[TensorPlan]) -> Iterator[str]:
    schemes, naming = _get_schemes(tensors), get_expert_naming(model.config)
    yield from _list_rearrangement_reasons(model, tensors)
    if not (is_matched_by_name(model) or is_dequantized_on_load(model, tensors) or _can_match_by_name(model, tensors)):
        if _has_single_scheme(schemes):
            yield "it has a rule that splits weights of this architecture, which fails in a quantized model"
        else:
            yield "in this architecture it finds the quantized layers only if all have one scheme"
    # transformers does not load prediction heads.
    loaded_tensors = (tensor for tensor in tensors if tensor.keep_reason is not KeepReason.PREDICTION_HEAD)
    experts = [tensor for tensor in loaded_tensors if _is_merged_expert(model, tensor.name)]
    has_split_experts = any(isinstance(expert.source, ExpertMatrix) for expert in experts)
    if naming and not naming.loads_in_transformers and has_split_experts:
        yield "it leaves the experts of this architecture random unless they are kept"
    elif experts and not (naming and naming.stays_separate):
        yield from _list_unsupported_expert_reasons([schemes.get(expert.name) for expert in experts], schemes.values())


def _list_rearrangement_reasons(model: ModelInfo, tensors: Sequence[TensorPlan]) -> Iterator[str]:
    """In a quantized model, transformers passes every `weight` that it rearranges to the experts' dequantizer."""
    if model.structure is None:
        if get_model_family(model.config).rearranges_weights:
            yield "it rearranges the weights of this architecture as it loads them, and cannot in a quantized model"
        return
    quantized_names = [tensor.name for tensor in tensors if tensor.is_quantized]
    for pattern in model.structure.split_patterns:
        if not any(re.search(f"{pattern}$", name) for name in quantized_names):
            yield f"it loads this architecture quantized only if that includes a weight named {pattern}"
    for tensor in tensors:
        loaded = model.structure.tensors.get(tensor.name)
        if loaded and loaded.conversion is Conversion.REARRANGEMENT and tensor.name.endswith(".weight"):
            yield f"it rearranges weights such as {tensor.name} as it loads them, and cannot in a quantized model"
            return


def _can_match_by_name(model: ModelInfo, tensors: Sequence[TensorPlan]) -> bool:
    """Such a model is dequantized by a hook on its top module, which SentenceTransformer and encoders bypass."""
    if model.is_sentence_transformer or (model.config or {}).get("is_encoder_decoder"):
        return False
    if get_model_family(model.config).is_matched_by_name:
        return True
    if model.structure is None:
        return all(map(_STANDARD_NAME.search, _get_schemes(tensors)))
    loaded_tensors = ((tensor, model.structure.tensors.get(tensor.name)) for tensor in tensors)
    return model.structure.initializes_packed_layers and all(
        _is_matched_by_pattern(tensor, loaded)
        for tensor, loaded in loaded_tensors
        if loaded and loaded.conversion is not Conversion.EXPERT_MERGE
    )


def _is_matched_by_pattern(tensor: TensorPlan, loaded: LoadedTensor) -> bool:
    """The config's patterns match a suffix of a layer's name, so the loader may change only its prefix."""
    name, is_linear = tensor.name, loaded.kind is ParameterKind.LINEAR
    layer_suffix = _LAYER_SUFFIX.search(name)
    keeps_name = loaded.parameter_name.endswith(layer_suffix[0] if layer_suffix else ".".join(name.split(".")[-2:]))
    if not tensor.is_quantized:
        # One pattern ignores a whole submodel, under any inner names.
        return (
            keeps_name
            or not is_linear
            or bool(SUBMODEL_PATTERN.search(name) and SUBMODEL_PATTERN.search(loaded.parameter_name))
        )
    # A pattern on an index would match other modules too.
    is_plain_layer = is_linear and not (loaded.is_tied or get_leaf_name(name).isdigit())
    return keeps_name and is_plain_layer and loaded.submodel is not Submodel.TOWER


def _is_merged_expert(model: ModelInfo, name: str) -> bool:
    loaded = model.structure and model.structure.tensors.get(name)
    return loaded.conversion is Conversion.EXPERT_MERGE if loaded else bool(get_experts_module(name))


def _list_unsupported_expert_reasons(
    expert_schemes: list[Scheme | None], all_schemes: Collection[Scheme]
) -> Iterator[str]:
    distinct_schemes = [scheme for scheme in dict.fromkeys(expert_schemes) if scheme]
    if len(distinct_schemes) > 1:
        yield "it reads all experts with one scheme, and these have several"
    for scheme in distinct_schemes:
        if scheme.two_level:
            yield "it drops the global scales of NVFP4 experts, and then gives wrong output"
        elif scheme.value == "e4m3" and scheme.block not in (None, (FULL_AXIS,)):
            yield f"it cannot load {'MXFP8' if scheme.scale == 'ue8m0' else 'block-scaled FP8'} experts"
    # Only the code path for FP8 experts accepts unquantized experts.
    if None in expert_schemes and any(scheme.value != "e4m3" for scheme in distinct_schemes or all_schemes):
        yield "it cannot load kept experts in a model with packed weights"


def _get_schemes(tensors: Sequence[TensorPlan]) -> dict[str, Scheme]:
    return {name: spec.scheme for name, spec in get_quantized_specs(tensors).items()}


def _has_single_scheme(schemes: Mapping[str, Scheme]) -> bool:
    return len({scheme for name, scheme in schemes.items() if not get_experts_module(name)}) <= 1
