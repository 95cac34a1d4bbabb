"""Removes local paths from the configs and the header metadata that an output copies from its source.

Decisions depend only on the values and the copied files, which are the same for a directory, an upload and a Hub id.
"""

import json
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from quantmill.checkpoint.plan import Plan
from quantmill.checkpoint.sources import remote_code
from quantmill.checkpoint.sources.config_keys import get_path_kind, is_training_key
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.model_directory import CONFIG_FILE
from quantmill.ops.files.file_io import translate_file_errors

# A relative path has the form of a Hub id, so only its first component distinguishes them.
_WORK_DIRECTORY = r"(?:runs?|checkpoints?|ckpts?|outputs?|results|logs|data|datasets?|models?|experiments|wandb|tmp)/"
_PATH_START = (
    r"(?:~[\w.-]*/|\.\.?[/\\]\S|/[\w.@-]+/|[A-Za-z]:[/\\]|\\\\\w|(?:file|s3a?|gs|oss|hdfs)://|" + _WORK_DIRECTORY + ")"
)
_DATA_SUFFIX = r"\.(?:jsonl?|txt|[ct]sv|parquet|arrow|ya?ml|toml|py|safetensors|gguf|ckpt|pth?|bin|np[yz]|pkl|gz|zip)"
_HOME_DIRECTORY = r"(?<![\w/+])/(?:home|Users|root)/"
_LOCAL_PATH = re.compile(_PATH_START)
_DATA_FILE_NAME = re.compile(rf"\S*\w{_DATA_SUFFIX}")
_HOME_PATH = re.compile(rf"{_HOME_DIRECTORY}\S+")
# A sentence can be a prompt, so a path inside a value counts only as an argument, or in a home directory.
_PATH_ARGUMENT = re.compile(
    rf"""(?:\w=|(?<!\S)--\w[\w-]* )["']?(?:{_PATH_START}|[\w./-]+{_DATA_SUFFIX}\b)"""
    rf"""|(?:dir|path|file)=["']?[\w/.~]|{_HOME_DIRECTORY}"""
)
_EMBEDDED_PATH = re.compile(rf"""(?:^|[\s"'=(\[]){_PATH_START}|^/\w[\w.-]*$|\w{_DATA_SUFFIX}(?![\w/+-])""")
_URL = re.compile(r"https?://\S+")
_COMMAND_KEY = re.compile(r"(?:.*_)?(?:command|cmd|cmdline|command_line|argv)")
_HUB_ID = re.compile(rf"(?!{_WORK_DIRECTORY})\w[\w.-]*(?:/\w[\w.-]*)?")
# Libraries other than transformers load a part of the model from the Hub id under such a key.
_COMPONENT_KEY = re.compile(r"name_or_path|model|tower|encoder|decoder|tokenizer|processor|backbone")
# Tokens, stop strings, labels such as `/m/09x0r`, and prompts determine the model's output, and can look like paths.
_FREE_TEXT_KEY = re.compile(
    r".*(?:_tokens?|_tokens_decoder|vocab|merges|label2id|id2label|labels|templates?|prompts?|regex|patterns?|_words"
    r"|messages?|instructions?|separators?|delimiters?|classes|class_names)"
    r"|(?:.*_)?stop(?:_.*)?|prefix|suffix|system|quantization_config"
)
# Older releases of transformers saved the access token in configs.
_ACCESS_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")
# In `auto_map`, the prefix before `--` can be a local directory instead of a repository id.
_LOCAL_CLASS_REFERENCE = re.compile(rf"(?:[/.~]|{_WORK_DIRECTORY}).*--(\w+\.\w+)")
# Bounds the cost of matching a key, and of building its dotted name, for each element of a list.
_MAX_KEY_LENGTH = 256
_ORIGIN_KEYS = ("_name_or_path", "name_or_path")


@dataclass
class RedactedContent:
    # The output's config.json, and the copied configs that have a redacted entry, by relative path.
    configs: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    # As `FILE: KEY`. A key can be a path, so this is for the terminal only.
    removed_keys: list[str] = field(default_factory=list)


def redact_paths(plan: Plan) -> RedactedContent:
    source, redacted = plan.source, RedactedContent()
    configs = {} if plan.config is None else {CONFIG_FILE: plan.config}
    for name in source.auxiliary_files:
        if name.endswith(("config.json", "_transformers.json")):
            configs[name] = _parse_json(_read_bytes(source, name))
    output_names = (CONFIG_FILE, plan.container.weights_name, *source.auxiliary_files)
    copied_paths = {str(path) for name in output_names for path in (name, *PurePosixPath(name).parents)}
    code_identifiers = _find_code_identifiers(source)
    has_external_code = any(map(remote_code.has_external_modules, configs.values()))
    for name, original in configs.items():
        removed_count = len(redacted.removed_keys)
        redactor = _Redactor(redacted.removed_keys, name, copied_paths, code_identifiers, has_external_code)
        config = redactor.redact_value(original, f"{name}: ")
        if name == CONFIG_FILE or len(redacted.removed_keys) > removed_count:
            redacted.configs[name] = config
    redacted.metadata = redact_metadata(source.metadata, redacted.removed_keys)
    return redacted


def redact_metadata(metadata: dict[str, str], removed_keys: list[str]) -> dict[str, str]:
    """Returns a safetensors header's metadata without paths and file names, and appends to `removed_keys`."""
    redacted, redactor = {}, _Redactor(removed_keys)
    for key, text in metadata.items():
        # A JSON value can be a config that a loader needs, so only its paths are removed.
        parsed, removed_count = _parse_json(text), len(removed_keys)
        try:
            entry = redactor.redact_value({key: parsed if isinstance(parsed, dict | list) else text}, "metadata: ")
        except RecursionError:
            entry = redactor.redact_value({key: text}, "metadata: ")
        if key in entry:
            edited_text = entry[key] if isinstance(entry[key], str) else json.dumps(entry[key])
            redacted[key] = text if len(removed_keys) == removed_count else edited_text
    return redacted


@dataclass(frozen=True)
class _Redactor:
    removed_keys: list[str]
    # None for header metadata.
    config_name: str | None = None
    # The files of the output and their directories.
    copied_paths: Collection[str] = ()
    code_identifiers: Collection[str] = ()
    # Code from another repository cannot be scanned, so it may read any key.
    has_external_code: bool = False

    def redact_value(self, value: Any, prefix: str, parent_key: str | None = None, is_free_text: bool = False) -> Any:
        if not isinstance(value, dict | list):
            return value
        kept_entries = {}
        for index, element in value.items() if isinstance(value, dict) else enumerate(value):
            element_key = index if isinstance(index, str) else ""
            key = element_key[-_MAX_KEY_LENGTH:] if isinstance(index, str) else parent_key or ""
            has_free_text = is_free_text or (not get_path_kind(key) and bool(_FREE_TEXT_KEY.fullmatch(key)))
            is_path_key = not is_free_text and (_LOCAL_PATH.match(element_key) or _HOME_PATH.search(element_key))
            if is_path_key or _ACCESS_TOKEN.search(element_key):
                self.removed_keys.append(f"{prefix}{_ACCESS_TOKEN.sub('[HF_TOKEN]', str(index))}")
            elif isinstance(element, str):
                text = (
                    _redact_free_text(element, is_element=is_free_text)
                    if has_free_text
                    else self._redact_setting(key, element, is_top_level=parent_key is None)
                )
                if text != element:
                    self.removed_keys.append(f"{prefix}{index}")
                if text is not None:
                    kept_entries[index] = text
            else:
                kept_entries[index] = self.redact_value(
                    element, f"{prefix}{index}."[-_MAX_KEY_LENGTH:], key, has_free_text
                )
        return kept_entries if isinstance(value, dict) else list(kept_entries.values())

    def _redact_setting(self, key: str, text: str, is_top_level: bool) -> str | None:
        """Returns None if the entry is to be removed."""
        if match := _LOCAL_CLASS_REFERENCE.fullmatch(text):
            return match[1]
        if text and (_ACCESS_TOKEN.search(text) or self._is_private_path(key, text, is_top_level)):
            return None
        return text

    def _is_private_path(self, key: str, text: str, is_top_level: bool) -> bool:
        is_hub_id = bool(_HUB_ID.fullmatch(text)) and not _DATA_FILE_NAME.fullmatch(text)
        if key in _ORIGIN_KEYS:
            file_name = posixpath.basename(self.config_name or "")
            if is_top_level and (key == "_name_or_path" or file_name in (CONFIG_FILE, "tokenizer_config.json")):
                # transformers replaces it on load.
                return True
            if key == "_name_or_path":
                return not (is_hub_id and any(map(self._is_read_by_code, _ORIGIN_KEYS)))
        if self._is_copied(text) or (self.config_name and _URL.fullmatch(text)):
            return False
        if _LOCAL_PATH.match(text) or _PATH_ARGUMENT.search(text):
            return True
        if (self.config_name is None or _COMMAND_KEY.fullmatch(key)) and _EMBEDDED_PATH.search(text):
            return True
        path_kind = get_path_kind(key)
        if is_training_key(key):
            return bool(path_kind or _DATA_FILE_NAME.fullmatch(text))
        # Remote code can resolve a relative name in another repository.
        if self._is_read_by_code(key) and not text.startswith("/"):
            return False
        if path_kind == "path" and is_hub_id:
            # Without a slash or a dot, the value can be an ordinary setting.
            return not (_COMPONENT_KEY.search(key) or re.fullmatch(r"[\w-]+", text))
        return bool(path_kind or _DATA_FILE_NAME.fullmatch(text))

    def _is_read_by_code(self, key: str) -> bool:
        return self.has_external_code or key in self.code_identifiers

    def _is_copied(self, text: str) -> bool:
        directories = ("", posixpath.dirname(self.config_name or ""))
        return any(
            posixpath.normpath(posixpath.join(directory, text)) in self.copied_paths for directory in directories
        )


def _redact_free_text(text: str, is_element: bool) -> str | None:
    """Returns None if `text` is only an access token, or the path of a template or vocabulary file."""
    is_home_path = _HOME_PATH.fullmatch(text) and (not is_element or _DATA_FILE_NAME.fullmatch(text))
    return None if is_home_path or _ACCESS_TOKEN.fullmatch(text) else _ACCESS_TOKEN.sub("[HF_TOKEN]", text)


def _find_code_identifiers(source: Source) -> set[str]:
    modules = (
        _read_bytes(source, name).decode(errors="replace") for name in source.auxiliary_files if name.endswith(".py")
    )
    return {identifier for code in modules for identifier in remote_code.find_identifiers(code)}


def _read_bytes(source: Source, name: str) -> bytes:
    with translate_file_errors("read", source.get_file_path(name)):
        return source.get_file_path(name).read_bytes()


def _parse_json(content: str | bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None
