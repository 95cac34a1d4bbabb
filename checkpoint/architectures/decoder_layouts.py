"""Computes the structure of the most common decoders from the config, so their jobs do not import transformers."""

from collections.abc import Mapping

from quantmill.checkpoint.architectures.families import DecoderLayout, get_model_family
from quantmill.checkpoint.architectures.model_config import Config, get_config_size
from quantmill.checkpoint.architectures.structure import (
    LoadedTensor,
    ModelStructure,
    ParameterKind,
    Submodel,
    describe_mismatch,
)
from quantmill.formats.geometry import Shape

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SIZE_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")


def build_decoder_structure(config: Config, shapes: Mapping[str, Shape]) -> ModelStructure | None:
    """Returns None if the family has no layout, or the config has a setting that the layout does not cover."""
    family, layer_count = get_model_family(config), get_config_size(config, "num_hidden_layers")
    layout, sizes = family.decoder_layout, [size for key in _SIZE_KEYS if (size := get_config_size(config, key))]
    if not layout or config.get("architectures") != [layout.class_name] or not layer_count or len(sizes) < 5:
        return None
    hidden_size, intermediate_size, head_count, key_value_head_count, vocabulary_size = sizes
    head_size = get_config_size(config, "head_dim") or layout.default_head_size or hidden_size // head_count
    if config.get("attention_bias") or config.get("mlp_bias") or _EMBEDDING not in shapes:
        return None
    layer_shapes = _get_layer_shapes(
        layout, hidden_size, intermediate_size, head_count, key_value_head_count, head_size
    )
    expected = {_EMBEDDING: (vocabulary_size, hidden_size), "model.norm.weight": (hidden_size,)}
    for index in range(layer_count):
        expected |= {f"model.layers.{index}.{name}": shape for name, shape in layer_shapes.items()}
    tensors = {
        name: LoadedTensor(name, ParameterKind.LINEAR if len(shape) == 2 else ParameterKind.OTHER)
        for name, shape in expected.items()
    }
    is_tied = bool(config.get("tie_word_embeddings", family.is_tied_by_default))
    tensors[_EMBEDDING] = LoadedTensor(_EMBEDDING, ParameterKind.EMBEDDING, is_tied=is_tied)
    if _HEAD in shapes or not is_tied:
        expected[_HEAD] = expected[_EMBEDDING]
        tensors[_HEAD] = LoadedTensor(_HEAD, ParameterKind.LINEAR, Submodel.HEAD, is_tied=is_tied)
    unused_names = shapes.keys() - expected.keys()
    return ModelStructure(
        class_name=layout.class_name,
        tensors={name: tensor for name, tensor in tensors.items() if name in shapes},
        tied_names={_HEAD: _EMBEDDING} if is_tied and _HEAD in shapes else {},
        missing_names=sorted(expected.keys() - shapes.keys()),
        surplus_names=sorted(
            name for name in unused_names if name.startswith("model.layers.") and name.endswith((".weight", ".bias"))
        ),
        shape_mismatches={
            name: describe_mismatch(shapes[name], shape)
            for name, shape in expected.items()
            if shapes.get(name, shape) != shape
        },
    )


def _get_layer_shapes(
    layout: DecoderLayout,
    hidden_size: int,
    intermediate_size: int,
    head_count: int,
    key_value_head_count: int,
    head_size: int,
) -> dict[str, Shape]:
    query_size, key_size = head_count * head_size, key_value_head_count * head_size
    attention = {"self_attn.q_proj": query_size, "self_attn.k_proj": key_size, "self_attn.v_proj": key_size}
    mlp = dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), intermediate_size)
    if layout.has_fused_projections:
        attention, mlp = {"self_attn.qkv_proj": sum(attention.values())}, {"mlp.gate_up_proj": sum(mlp.values())}
    weights: dict[str, Shape] = {name: (out_features, hidden_size) for name, out_features in (attention | mlp).items()}
    weights |= {"self_attn.o_proj": (hidden_size, query_size), "mlp.down_proj": (hidden_size, intermediate_size)}
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if layout.has_mlp_norms else [])]
    weights |= {f"{norm}_layernorm": (hidden_size,) for norm in norms}
    if layout.has_query_key_norms:
        weights |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (head_size,))
    biases = {f"{name}.bias": (size,) for name, size in attention.items() if layout.has_attention_biases}
    return {f"{name}.weight": shape for name, shape in weights.items()} | biases
