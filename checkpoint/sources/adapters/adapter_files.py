"""Selects the files of an adapter that an output takes instead of the base model's."""

from collections.abc import Callable, Collection
from pathlib import Path

from quantmill.checkpoint.sources.auxiliary_names import is_tokenizer_file, is_tokenizer_input
from quantmill.checkpoint.sources.auxiliary_selection import AuxiliaryFiles, select_auxiliary_files
from quantmill.checkpoint.sources.source_tree import LocalTree, SourceTree
from quantmill.checkpoint.storage.json_files import read_json
from quantmill.checkpoint.storage.model_directory import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILES, CONFIG_FILE

ADAPTER_FILES = (ADAPTER_CONFIG_FILE, *ADAPTER_WEIGHTS_FILES)
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_SETTINGS = (_TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")


class LocalAdapterTree(LocalTree):
    """An adapter's directory, in which config.json is optional."""

    def read_bytes(self, name: str) -> bytes:
        return super().read_bytes(name) if name != CONFIG_FILE or self.has_entry(name) else b""


def select_adapter_files(tree: SourceTree, check_file: Callable[[str], None] = lambda _: None) -> AuxiliaryFiles:
    """Omits the adapter's model card, which describes how to load it with peft."""
    selection = select_auxiliary_files(tree, ADAPTER_FILES, (), check_file)
    card_names = {name for name in selection.copied if name.lower().startswith("readme")}
    return AuxiliaryFiles(sorted({*selection.copied} - card_names), tuple(sorted({*selection.excluded, *card_names})))


def list_superseded_files(base_names: Collection[str], adapter_names: Collection[str], directory: Path) -> set[str]:
    """Returns the base's files that a loader would prefer to, or mix with, the tokenizer in the adapter `directory`."""
    has_vocabulary = any(is_tokenizer_file(name) and name not in _TOKENIZER_SETTINGS for name in adapter_names)
    has_settings = _TOKENIZER_CONFIG in adapter_names
    has_template = any(map(_is_chat_template, adapter_names)) or (
        has_settings and bool(read_json(directory / _TOKENIZER_CONFIG).get("chat_template"))
    )

    def is_superseded(name: str) -> bool:
        if _is_chat_template(name):
            return has_template
        return has_vocabulary and is_tokenizer_file(name) and (has_settings or name not in _TOKENIZER_SETTINGS)

    return {name for name in base_names if name in ADAPTER_FILES or is_superseded(name)}


def is_loader_input(name: str) -> bool:
    """Any other file is a document, such as a licence, and the base's must not be lost."""
    return is_tokenizer_input(name) or name.endswith((".json", ".py", ".safetensors", ".bin"))


def _is_chat_template(name: str) -> bool:
    return name.startswith(("chat_template.", "additional_chat_templates/"))
