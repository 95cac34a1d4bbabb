"""The model types of the sweep. The text-generating ones come from transformers' auto mappings."""

from dataclasses import dataclass

import transformers
from transformers.models.auto import modeling_auto

# A type that is in several mappings uses the last, whose class contains the most of the model.
_TEXT_GENERATING_TYPES = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_OTHER_TYPES = {
    "AutoModelForMaskedLM": "albert bert camembert deberta deberta-v2 distilbert electra esm modernbert mpnet "
    "nomic_bert roberta xlm-roberta",
    "AutoModelForImageClassification": "beit dinov2 swin vit",
    "AutoModel": "clip deit siglip",
    "AutoModelForSpeechSeq2Seq": "moonshine speech_to_text whisper",
    "AutoModelForCTC": "hubert wav2vec2 wavlm",
}


@dataclass(frozen=True)
class Case:
    # The model type. If that also names a text-generating case, the other has a suffix, as in `bert@MaskedLM`.
    name: str
    model_type: str
    auto_class_name: str
    is_text_generating: bool

    @property
    def auto_class(self):
        return getattr(transformers, self.auto_class_name)


def _list_cases():
    cases = {
        model_type: Case(model_type, model_type, auto_class_name, True)
        for auto_class_name, model_types in _TEXT_GENERATING_TYPES.items()
        for model_type in model_types
    }
    for auto_class_name, model_types in _OTHER_TYPES.items():
        for model_type in model_types.split():
            name = f"{model_type}@{auto_class_name.removeprefix('AutoModelFor')}" if model_type in cases else model_type
            cases[name] = Case(name, model_type, auto_class_name, False)
    return dict(sorted(cases.items()))


CASES = _list_cases()
