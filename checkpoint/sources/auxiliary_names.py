"""Classifies the files of a model directory by name, before any of them is read or downloaded."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from quantmill.checkpoint.storage.model_directory import CONFIG_FILE, MANIFEST_FILE, REPORT_PAGE_FILE

# Marks an entry of `Source.excluded_files` that is relative to the adapter's directory.
ADAPTER_FILE_SUFFIX = " (adapter)"

# The names that transformers, vLLM and mistral-common open.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "vocab.bpe", "merges.txt", "bpe.codes", "dict.txt"),
    *("tokenizer.model", "tokenizer.model.v[0-9]*", "spiece.model", "sentencepiece*.model", "spm*.model"),
    *("tiktoken.model", "*.tiktoken", "tekken.json", "source.spm", "target.spm", "prophetnet.tokenizer"),
    *("entity_vocab.json", "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "normalizer.json"),
    *("word_shape.json", "word_pronunciation.json", "emoji.json", "byte_maps.json"),
)
_MODEL_FILES = (
    *("generation_config.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.jinja", "chat_template.json", "spk_dict.pt"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("readme.md", "readme[._-]??.md", "model_card.md", "modelcard.json"),
)
# A licence's name has a title, and only the listed words and version numbers, as in `LICENSE-APACHE-2.0`.
_LICENCE_TITLE = re.compile(r"licen[cs]es?|copying|notices?|copyright|us(?:ag)?e[ _-]policy")
_LICENCE_WORD = re.compile(
    r"licen[cs]es?|copying|notices?|copyright|use|usage|policy|acceptable|prohibited|agreement|terms|of|for|and"
    r"|models?|weights?|code|docs|third|party|thirdparty|open|source|community|research|non|commercial|noncommercial"
    r"|apache|mit|bsd|clause|[al]?gpl|lesser|mpl|cc|by|nc|nd|sa|creativeml|(?:open)?rail(?:\+\+)?|m|en|zh|cn|ja|ko"
    r"|meta|llama|gemma|qwen|tongyi|qianwen|deepseek|mistral|falcon|nvidia|yi|(?:chat)?glm|baichuan|tencent|hunyuan|v"
)
_LICENCE_EXTENSION = re.compile(r"\.(?:txt|md|rst|pdf|html|docx)$")
_LICENCE_WORD_SEPARATOR = re.compile(r"[ ._-]|(?<!\d)\d{1,2}(?!\d)")
_LICENCE_DIRECTORY = "licenses"
# The files that a directory of the given name may contribute.
_SUBDIRECTORY_FILES = {
    "additional_chat_templates": ("*.jinja",),
    "custom_generate": ("generate.py", "requirements.txt"),
}
# A component has a config and weights of its own: a sentence-transformers module, a processor's second tokenizer, or an
# adapter that the model's config declares.
_COMPONENT_DIRECTORIES = ("*_tokenizer", "[0-9]*_pooling", "[0-9]*_dense")
_COMPONENT_FILES = (
    *(CONFIG_FILE, "model.safetensors", "pytorch_model.bin", "router_config.json"),
    *("model.safetensors.index.json", "model-*-of-*.safetensors", "adapter_config.json", "adapter_model.safetensors"),
    *("cnn_config.json", "lstm_config.json", "wordembedding_config.json", "*tokenizer_config.json", "idf.json"),
)
# The output writes these itself, or a loader would read them instead of the output's weights.
_RESERVED_FILES = (
    *(
        CONFIG_FILE,
        MANIFEST_FILE,
        REPORT_PAGE_FILE,
        "model.safetensors*",
        "model-*-of-*.safetensors",
        "model.quantmill*",
    ),
    *("pytorch_model.bin*", "pytorch_model-*-of-*.bin"),
)
_PRIVATE_FILES = (".*", "*hf_token*", "token.*", "*api_key*", "*secret*", "*credentials*", "train*", "*args.*")
# Besides `_TOKENIZER_FILES`, loading a tokenizer can open these.
_TOKENIZER_INPUTS = ("*tokenizer.*", "chat_template.*", "additional_chat_templates/*.jinja")


def is_tokenizer_file(name: str) -> bool:
    return _matches_any_pattern(name, _TOKENIZER_FILES)


def is_tokenizer_input(relative_path: str) -> bool:
    return _matches_any_pattern(relative_path, (*_TOKENIZER_FILES, *_TOKENIZER_INPUTS))


def is_standard_file(relative_path: str, in_component: bool = False) -> bool:
    """Returns whether a loader, or the Hub, looks for this path in a model's directory or in a component's."""
    directory, _, name = relative_path.rpartition("/")
    if name.startswith("."):
        return False
    if directory.lower() == _LICENCE_DIRECTORY:
        return _has_only_licence_words(name)
    if directory:
        return _matches_any_pattern(name, _SUBDIRECTORY_FILES.get(directory.lower(), ()))
    patterns = (*_TOKENIZER_FILES, *_MODEL_FILES, *(_COMPONENT_FILES if in_component else ()))
    return _matches_any_pattern(name, patterns) or (
        bool(_LICENCE_TITLE.search(name.lower())) and _has_only_licence_words(name)
    )


def is_standard_subdirectory(name: str) -> bool:
    return name.lower() in (*_SUBDIRECTORY_FILES, _LICENCE_DIRECTORY)


def is_component_directory(name: str) -> bool:
    return _matches_any_pattern(name, _COMPONENT_DIRECTORIES)


def is_reserved_file(relative_path: str) -> bool:
    return "/" not in relative_path and _matches_any_pattern(relative_path, _RESERVED_FILES)


def is_private_file(relative_path: str) -> bool:
    """Returns whether the name suggests credentials or training data."""
    return any(_matches_any_pattern(part, _PRIVATE_FILES) for part in relative_path.split("/"))


def _has_only_licence_words(name: str) -> bool:
    words = list(filter(None, _LICENCE_WORD_SEPARATOR.split(_LICENCE_EXTENSION.sub("", name.lower()))))
    return bool(words) and all(map(_LICENCE_WORD.fullmatch, words))


def _matches_any_pattern(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)
