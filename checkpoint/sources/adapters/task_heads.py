"""Replaces the base model's head with the one that an adapter trained for another task."""

import re

from quantmill.checkpoint.architectures.layers import TIED_HEADS
from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.architectures.transformers_access import import_transformers, lock_transformers
from quantmill.checkpoint.sources.adapters.lora_config import LoraConfig
from quantmill.checkpoint.storage.stored_tensors import StoredTensors
from quantmill.formats.errors import CheckpointError

# The suffix of the model class for each `task_type` that has a head of its own.
_TASK_SUFFIXES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_AUTO_MAPPINGS = {
    "ForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "ForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "ForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "ForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "ForAudioClassification": "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES",
}
_TASK_HEAD = re.compile(r"(?:score|(?:pre_)?classifier|classification_head|qa_outputs)\.")
_LABEL_LAYER = re.compile(r"(?:score|classifier|qa_outputs|\w+\.out_proj)\.weight")
_LANGUAGE_HEAD = re.compile(
    rf"(?:^|\.)(?:{TIED_HEADS}|cls|vocab_transform|vocab_layer_norm)\.|^decoder\.(?:weight|bias)$"
)
# An adapter does not store these, but its training script may have saved the model's config.json beside it.
_TASK_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id")


def find_task_suffix(lora: LoraConfig) -> str | None:
    trained_class = str((lora.auto_mapping or {}).get("base_model_class"))
    return _TASK_SUFFIXES.get(lora.task_type or "") or next(filter(trained_class.endswith, _AUTO_MAPPINGS), None)


def is_task_head(name: str) -> bool:
    return bool(_TASK_HEAD.match(name))


def replace_head(
    config: Config, tensors: StoredTensors, head: StoredTensors, suffix: str, trained_config: Config
) -> tuple[Config, StoredTensors]:
    """Returns the config and the tensors of the model class that ends in `suffix`, with the tensors of `head`."""
    architecture = str(next(iter(config.get("architectures") or ()), ""))
    label_layers = list(filter(_LABEL_LAYER.fullmatch, head))
    if not architecture.endswith(suffix):
        if not label_layers:
            raise CheckpointError(f"it was trained on a model {suffix}, and lacks the weights of that head")
        config = config | {"architectures": [_find_architecture(config, suffix)]}
        tensors = {
            name: tensor for name, tensor in tensors.items() if not (_LANGUAGE_HEAD.search(name) or is_task_head(name))
        }
    config = config | {key: trained_config[key] for key in _TASK_KEYS if trained_config.get(key) is not None}
    if label_layers and len(config.get("id2label") or ()) != (label_count := head[label_layers[0]].shape[0]):
        labels = [f"LABEL_{index}" for index in range(label_count)]
        config = {key: value for key, value in config.items() if key not in ("num_labels", "_num_labels")} | {
            "id2label": {str(index): label for index, label in enumerate(labels)},
            "label2id": {label: index for index, label in enumerate(labels)},
        }
    return config, tensors | head


@lock_transformers()
def _find_architecture(config: Config, suffix: str) -> str:
    class_names = getattr(import_transformers().models.auto.modeling_auto, _AUTO_MAPPINGS[suffix])
    if not (class_name := class_names.get(str(config.get("model_type")))):
        raise CheckpointError(f"transformers has no model {suffix} for model_type={config.get('model_type')!r}")
    return class_name if isinstance(class_name, str) else str(class_name[0])
