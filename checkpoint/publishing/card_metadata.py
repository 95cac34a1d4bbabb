"""Reads and writes the front matter of model cards, and selects the metadata that also holds for an output.

`huggingface_hub.ModelCard` imports the whole Hub client, which would add 0.1 s to each local job. Its `ModelCardData`
does not.
"""

import re
from typing import Any, NamedTuple

import yaml

# Evaluation results, and entries that describe the source's own repository or ancestry.
_OBSOLETE_KEYS = frozenset(
    {"base_model", "base_model_relation", "model-index", "model_name", "eval_results", "metrics", "new_version", "doi"}
)
_QUANTIZATION_KEY = re.compile(r"quant(?:iz|is|_).*")
# Other weight formats and their libraries, quantization formats, and tags that the Hub derives from obsolete keys.
_OBSOLETE_TAG = re.compile(
    r"onnx(?:runtime)?|openvino|tf|tensorflow|tf-?lite|litert|(?:tf-)?keras|jax|flax|rust|core-?ml|transformers\.js"
    r"|mlx|ggml|gguf|llama[.-]cpp|ctranslate2|tensorrt|executorch|tensorboard|peft|lora|adapter|vllm"
    r"|quant(?:iz|is|mill).*|compressed-tensors|llm-?compressor|gptq|awq|bitsandbytes|bnb|[0-9]+-?bits?"
    r"|(?:int|(?:mx|nv)?fp|bf|b?float)[0-9]+(?:[_-].*)?|w[0-9]+a(?:fp)?[0-9]+.*"
    r"|base_model:.*|doi:.*|eval-results|model-index|.*leaderboard",
    re.IGNORECASE,
)
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)^---[ \t]*$\n?", re.MULTILINE | re.DOTALL)
_LICENCE_LINE = re.compile(r"^license\w*:.*", re.MULTILINE)


class SourceCard(NamedTuple):
    metadata: dict[str, Any]
    text: str
    # The front matter, if it is not a YAML mapping.
    invalid_front_matter: str = ""


def parse_card(content: bytes) -> SourceCard:
    try:
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        # This encoding loses no byte.
        text = content.decode("latin-1")
    text = text.replace("\r\n", "\n")
    if not (match := _FRONT_MATTER.match(text)):
        return SourceCard({}, text)
    front_matter, body = match[1].rstrip("\n"), text[match.end() :]
    if (metadata := _parse_front_matter(front_matter)) is not None:
        return SourceCard(metadata, body)
    return SourceCard(_parse_front_matter("\n".join(_LICENCE_LINE.findall(front_matter))) or {}, body, front_matter)


def select_valid_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """`tags` in the result is always a list of strings."""
    selected = {
        key: value for key, value in metadata.items() if not (key in _OBSOLETE_KEYS or _QUANTIZATION_KEY.fullmatch(key))
    }
    if _OBSOLETE_TAG.fullmatch(str(selected.get("library_name"))):
        del selected["library_name"]
    if "language" in selected:
        # PyYAML reads the code of Norwegian as a boolean.
        selected["language"] = ["no" if code is False else code for code in _to_list(selected["language"])]
    tags = _to_list(selected.get("tags"))
    return selected | {"tags": [tag for tag in tags if isinstance(tag, str) and not _OBSOLETE_TAG.fullmatch(tag)]}


def format_front_matter(metadata: dict[str, Any]) -> str:
    from huggingface_hub import ModelCardData

    return f"---\n{ModelCardData(**metadata).to_yaml()}\n---"


def _parse_front_matter(front_matter: str) -> dict[str, Any] | None:
    """Returns None unless the result is a mapping that can be written again."""
    try:
        metadata: dict[str, Any] = yaml.safe_load(front_matter) or {}
        format_front_matter(select_valid_metadata(metadata))
    # Besides YAML's errors, any built-in one can come from a constructor, or from a key that shadows a method.
    except Exception:
        return None
    return metadata


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
