"""Classifies each tensor of a checkpoint by its name, its shape and the model's config, without the real model."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache

from quantmill.checkpoint.architectures.families import get_model_family
from quantmill.checkpoint.architectures.model_config import Config, get_config_size
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.ops.inputs import is_quantizable


class KeepReason(StrEnum):
    """Why a tensor is not quantized. The value is its `note` in reports."""

    NOT_FLOAT = "not a float tensor"
    NOT_MATRIX = "not a weight matrix"
    TOWER = "part of a vision or audio tower"
    PROJECTOR = "a projector between modalities"
    PREDICTION_HEAD = "a multi-token-prediction head"
    OUTPUT_HEAD = "the output head"
    EMBEDDING = "an embedding"
    NORM = "a norm"
    ROUTER = "a router"
    CONVOLUTION = "a convolution"
    SMALL_PROJECTION = "a small gate projection"
    UNUSED = "not used by the model"
    NOT_LINEAR = "not a linear layer"
    UNRECOGNIZED = "not recognised as a linear layer"
    UNSUPPORTED_FUSED_EXPERTS = "fused experts that loaders are not known to read quantized"


class PartitionAxis(StrEnum):
    """The axis of a linear layer that tensor parallelism splits across ranks. The value is shown in notes."""

    INPUTS = "inputs"
    OUTPUTS = "outputs"


# Submodels that are kept entirely. Loaders rename their inner modules, so `ignore` covers them by pattern.
KEPT_SUBMODELS = {
    KeepReason.TOWER: (
        r"vision_tower|vision_model|vision_encoder|vision_embed_tokens|vision_backbone|visual|image_encoder|vpm"
        r"|audio_tower|audio_encoder|audio_model|embed_vision|embed_audio"
    ),
    KeepReason.PROJECTOR: r"multi_modal_projector|mm_projector|image_to_text_projection|connector|resampler|mlp1",
    KeepReason.PREDICTION_HEAD: r"mtp|mtp_layers",
}
# Heads that share the embedding's weight, and so are often absent from the file.
TIED_HEADS = r"lm_head|embed_out|proj_out|output_projection|vocab_projector|(?:lm_head|predictions)\.decoder"

# Each pattern is matched against the suffix of a module name. The first match applies.
_KEPT_MODULES = {
    KeepReason.OUTPUT_HEAD: rf"{TIED_HEADS}|(?:lm_head|head|cls|classifier|pooler)(?:\..*)?|score|qa_outputs",
    KeepReason.EMBEDDING: r"[^.]*emb[^.]*|wte|wpe|shared|relative_attention_bias",
    KeepReason.NORM: r"[^.]*[nN]orm[^.]*|ln(?:_[^.]*)?",
    KeepReason.ROUTER: r"gate|router(?:\..*)?|shared_expert_gate",
    KeepReason.CONVOLUTION: r"[^.]*conv[^.]*",
}
# The linear layers by partition axis. Those under None are replicated on each rank.
_LINEAR_MODULES = {
    PartitionAxis.OUTPUTS: (
        r"[qkv]_proj|qkv_proj|(?:gate|up|gate_up)_proj|q_b_proj|kv_b_proj|query_key_value|dense_h_to_4h|query|key|value"
        r"|intermediate\.dense|fc1|fc_in|w[13]|[qkv]|wi|wi_[01]|[qkv]_lin|lin1|c_attn|q_attn|c_fc"
    ),
    PartitionAxis.INPUTS: r"o_proj|out_proj|down_proj|dense|dense_4h_to_h|fc2|fc_out|w2|o|wo|out_lin|lin2|c_proj",
    None: r"q_a_proj|kv_a_proj_with_mqa|project_in|project_out",
}
# In a family with `uses_conv1d`, these are `Conv1D` modules.
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
# Inference servers concatenate each group into one matrix, in this order.
FUSED_LAYERS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)

_KEPT_RULES = [
    *((reason, re.compile(rf"(?:^|\.)(?:{names})(?:\.|$)")) for reason, names in KEPT_SUBMODELS.items()),
    *((reason, re.compile(rf"(?:^|\.)(?:{names})$")) for reason, names in _KEPT_MODULES.items()),
]
_LINEAR_RULES = {axis: re.compile(rf"(?:^|\.)(?:{names})\.weight$") for axis, names in _LINEAR_MODULES.items()}
_FUSED_NAMES = {leaf: "+".join(leaves) for leaves in FUSED_LAYERS for leaf in leaves}
_MODULE_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_DECODER_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]{1,9})\.")
_EXPERT = re.compile(r"(.*\.experts)\.[0-9]+\.\w+(?:\.weight)?")


@dataclass(frozen=True)
class TensorClassification:
    # None for a weight to quantize.
    keep_reason: KeepReason | None = None
    input_axis_first: bool = False
    partition_axis: PartitionAxis | None = None
    # Whether an override can quantize the tensor despite `keep_reason`.
    can_be_forced: bool = False


class NameClassifier:
    """In a model, only known linear layers are quantized. In a single file, unrecognized matrices are too."""

    def __init__(self, config: Config | None) -> None:
        self._is_model, self._family = config is not None, get_model_family(config)
        # DeepSeek and similar models number their prediction heads as layers after the last decoder layer.
        prediction_layer_count = get_config_size(config, "num_nextn_predict_layers")
        self._first_prediction_layer = prediction_layer_count and get_config_size(config, "num_hidden_layers")

    def classify_tensor(self, name: str, tensor: TensorReader, keeps_towers: bool = True) -> TensorClassification:
        if not is_quantizable(tensor.dtype):
            return TensorClassification(KeepReason.NOT_FLOAT)
        if keeps_towers and self._family.encoder_is_tower and name.startswith("encoder."):
            return TensorClassification(KeepReason.TOWER)
        first_index = self._first_prediction_layer
        if first_index and (layer := _DECODER_LAYER.search(name)) and int(layer[1]) >= first_index:
            return TensorClassification(KeepReason.PREDICTION_HEAD)
        classification = _classify_by_name(_MODULE_INDEX.sub("0", name), keeps_towers)
        if classification.keep_reason not in (None, KeepReason.UNRECOGNIZED):
            return classification
        if len(tensor.shape) < 2 or 0 in tensor.shape or name.endswith((".bias", "_bias")):
            return TensorClassification(KeepReason.NOT_MATRIX)
        if len(tensor.shape) > 3 and name.endswith(".weight"):
            return TensorClassification(KeepReason.CONVOLUTION)
        if not self._is_model:
            return TensorClassification()
        if classification.keep_reason or len(tensor.shape) > 2:
            return TensorClassification(KeepReason.UNRECOGNIZED)
        is_conv1d = self._family.uses_conv1d and get_leaf_name(name) in _CONV1D_MODULES
        return replace(classification, input_axis_first=True) if is_conv1d else classification


@lru_cache(maxsize=4096)
def _classify_by_name(name: str, keeps_towers: bool) -> TensorClassification:
    for reason, rule in _KEPT_RULES:
        if (keeps_towers or reason is not KeepReason.TOWER) and rule.search(get_module_name(name)):
            return TensorClassification(reason)
    matches = (TensorClassification(partition_axis=axis) for axis, rule in _LINEAR_RULES.items() if rule.search(name))
    return next(matches, TensorClassification(KeepReason.UNRECOGNIZED))


def get_module_name(name: str) -> str:
    return name.removesuffix(".weight")


def get_leaf_name(name: str) -> str:
    return get_module_name(name).rpartition(".")[2]


def get_fused_group(name: str) -> str:
    """Returns a key that is equal for the weights of one fused matrix."""
    parent, _, leaf = get_module_name(name).rpartition(".")
    return f"{parent}.{_FUSED_NAMES[leaf]}" if leaf in _FUSED_NAMES else name


def get_experts_module(name: str) -> str | None:
    """If `name` is a projection of a routed expert, returns the module that holds all experts of its layer."""
    match = _EXPERT.fullmatch(name) if ".experts." in name else None
    return match[1] if match else None


def get_serving_group(name: str) -> str:
    """Returns a key that is equal for weights that inference servers require in one scheme, or all unquantized."""
    return get_experts_module(name) or get_fused_group(name)
