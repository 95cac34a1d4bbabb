"""Converts a record to texts or a chat, by the names of its fields."""

import ast
import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from quantmill.formats.errors import FileError

Message = dict[str, Any]
# The layouts in order of priority: a chat, a prompt with its completion, a text, a prompt alone.
_CHAT_FIELDS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
_COMPLETION_FIELDS = ("completion", "response", "output", "answer", "solution", "chosen", "targets")
_TEXT_FIELDS = ("text", "content", "document", "article", "body", "sentence", "code")
# Alpaca and Dolly append these to the prompt.
_CONTEXT_FIELDS = ("input", "context")
_SYSTEM_FIELDS = ("system", "system_prompt")
_ROLE_FIELDS, _CONTENT_FIELDS = ("role", "from"), ("content", "value", "text")
_PRIMARY_FIELDS = {*_CHAT_FIELDS, *_PROMPT_FIELDS, *_TEXT_FIELDS, "chosen"}
_SECONDARY_FIELDS = {*_COMPLETION_FIELDS, *_CONTEXT_FIELDS, *_SYSTEM_FIELDS, *_ROLE_FIELDS, *_CONTENT_FIELDS, "tools"}
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_OPTIONAL_MESSAGE_FIELDS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
# Records that are single messages are grouped into chats of at most this length.
_MAX_GROUPED_MESSAGES = 32
_MAX_LISTED_FIELDS = 30


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    # A prompt and its completion are also valid as a text, for a model without a chat template.
    requires_template: bool = True

    def join_contents(self) -> str:
        return "\n\n".join(message["content"] for message in self.messages if message["content"])


Document = str | Chat


@dataclass(frozen=True)
class DocumentParser:
    # The field with a text or a chat, or those of a prompt and its completion, separated by a comma. None detects them.
    field: str | None
    # The option that sets `field`, for error messages.
    field_flag: str

    def select_fields(self, names: Iterable[str]) -> list[str]:
        """Returns the `names` that the parser reads, or none if a record with these fields has no document."""
        keys = {name: _normalize_name(name) for name in names}
        primary = _PRIMARY_FIELDS
        if self.field is not None:
            paths = [_normalize_name(path) for path in (self.field, *self.field.split(","))]
            primary = {*paths, *(path.partition(".")[0] for path in paths)}
        if primary.isdisjoint(keys.values()):
            return []
        return [name for name, key in keys.items() if key in primary or key in _SECONDARY_FIELDS]

    def build_fields_error(self, position: str, names: Iterable[str]) -> FileError:
        found = ", ".join(map(reprlib.repr, list(names)[:_MAX_LISTED_FIELDS])) or "none"
        if self.field is not None:
            return FileError(f"{position} lacks the field {self.field!r} of {self.field_flag}; its fields are {found}")
        return FileError(
            f"cannot determine which field of {position} holds the text or the chat; its fields are {found}. "
            f"Specify {self.field_flag} NAME, or {self.field_flag} PROMPT,COMPLETION"
        )

    def iter_documents(self, records: Iterable[tuple[str, Any]]) -> Iterator[Document]:
        """`records` has each record after its position. Empty documents are skipped."""
        messages: list[Message] = []
        for position, record in records:
            message = _parse_message(record) if self.field is None else None
            is_turn = message is not None and message["role"] in _ROLES.values()
            if messages and (not is_turn or len(messages) >= _MAX_GROUPED_MESSAGES):
                yield Chat(messages)
                messages = []
            if message and is_turn:
                messages.append(message)
            else:
                yield from (document for document in self._parse_record(position, record) if get_text(document).strip())
        if messages:
            yield Chat(messages)

    def _parse_record(self, position: str, record: Any) -> list[Document]:
        if not isinstance(record, dict):
            return _parse_value(position, record)
        fields = {_normalize_name(name): value for name, value in record.items()}
        paths = self._detect_fields(position, record, fields) if self.field is None else [self.field]
        if self.field is not None and _normalize_name(self.field) not in fields:
            paths = self.field.split(",")
        try:
            values = [_select_path(fields, path) for path in paths]
        except KeyError:
            raise self.build_fields_error(position, record) from None
        if not values:
            return []
        label = f"the field {','.join(paths)!r} of {position}"
        if len(values) > 1 or (self.field is None and paths[0] in _PROMPT_FIELDS):
            documents: list[Document] = [_parse_turns(label, values, None if self.field else fields, paths[0])]
        else:
            documents = _parse_value(label, values[0], is_chat=_normalize_name(paths[0]) in _CHAT_FIELDS)
        return [_add_chat_fields(document, fields) for document in documents]

    def _detect_fields(self, position: str, record: Mapping[str, Any], fields: Mapping[str, Any]) -> list[str]:
        chats, prompts, completions, texts = (
            [name for name in names if fields.get(name) not in (None, "", [])]
            for names in (_CHAT_FIELDS, _PROMPT_FIELDS, _COMPLETION_FIELDS, _TEXT_FIELDS)
        )
        if chats:
            return chats[:1]
        # A preference data set repeats the prompt in its chosen chat.
        if (chosen := _parse_messages(fields.get("chosen"))) and chosen[0]["role"] != "assistant":
            return ["chosen"]
        if prompts and completions:
            return [prompts[0], completions[0]]
        if "text" in texts or len(texts) == 1:
            return texts[:1]
        if not texts and (single := prompts or [name for name in completions if name == "chosen"]):
            return single[:1]
        if texts or not self.select_fields(record):
            raise self.build_fields_error(position, record)
        return []


def get_text(document: Document) -> str:
    return document if isinstance(document, str) else document.join_contents()


def _normalize_name(name: object) -> str:
    return str(name).strip().casefold()


def _select_path(value: Any, path: str) -> Any:
    """Follows a dotted path, and maps it over lists. Raises KeyError if a field is missing."""
    value = _decode_list(value)
    if value is None:
        return None
    if isinstance(value, list):
        return [_select_path(item, path) for item in value]
    fields = {_normalize_name(name): item for name, item in value.items()} if isinstance(value, dict) else {}
    if (path := _normalize_name(path)) in fields:
        return fields[path]
    name, _, remainder = path.partition(".")
    return _select_path(fields[name], remainder)


def _decode_list(value: Any) -> Any:
    """A table stores a list in one cell, as JSON or as Python's repr."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return decode(value.strip())
    return value


def _parse_value(label: str, value: Any, is_chat: bool = False) -> list[Document]:
    """With `is_chat`, a list of strings is a chat of alternating turns. Otherwise each string is a text."""
    if messages := _parse_messages(value):
        return [Chat(messages)]
    if is_chat and isinstance(turns := _decode_list(value), list) and all(isinstance(turn, str) for turn in turns):
        return [Chat([_build_turn(index, turn) for index, turn in enumerate(turns)])]
    if isinstance(value, list) and not is_chat:
        return [document for item in value for document in _parse_value(label, item)]
    # A string that encodes a list would be tokenized with its brackets and keys.
    if isinstance(value, str) and not (is_chat and value.lstrip().startswith(("[{", "{"))):
        return [value]
    if value is None:
        return []
    raise FileError(
        f"{label} must be a string or a list of messages with `role` and `content`, got {reprlib.repr(value)}"
    )


def _parse_turns(label: str, values: list[Any], fields: Mapping[str, Any] | None, prompt_field: str) -> Chat:
    """Each of `values` is one turn, or a list of messages. `fields` may have a context for the prompt."""
    messages: list[Message] = []
    has_message_list = False
    for index, value in enumerate(values):
        if parsed := _parse_messages(value):
            messages, has_message_list = [*messages, *parsed], True
        elif isinstance(value, str | int | float):
            messages.append(_build_turn(index, str(value)))
        elif value is not None:
            raise FileError(f"{label} must hold strings or lists of messages, got {reprlib.repr(value)}")
    for name in _CONTEXT_FIELDS if fields and not has_message_list else ():
        if name != prompt_field and isinstance(context := (fields or {}).get(name), str) and context.strip():
            messages[0]["content"] += f"\n\n{context}"
    return Chat(messages, requires_template=has_message_list)


def _build_turn(index: int, content: str) -> Message:
    return {"role": "assistant" if index % 2 else "user", "content": content}


def _add_chat_fields(document: Document, fields: Mapping[str, Any]) -> Document:
    if isinstance(document, str) or not document.messages:
        return document
    messages, tools = document.messages, _decode_list(fields.get("tools"))
    system = next(filter(None, map(fields.get, _SYSTEM_FIELDS)), None)
    if isinstance(system, str) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return Chat(messages, tools if tools and isinstance(tools, list) else None, document.requires_template)


def _parse_messages(value: Any) -> list[Message] | None:
    value = _decode_list(value)
    # Older releases of `datasets` store a list of objects as an object of lists.
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    messages = list(map(_parse_message, value)) if isinstance(value, list) else []
    return list(filter(None, messages)) if messages and all(messages) else None


def _parse_message(value: Any) -> Message | None:
    if not isinstance(value, dict):
        return None
    fields = {_normalize_name(name): item for name, item in value.items()}
    role = next(filter(None, map(fields.get, _ROLE_FIELDS)), None)
    if not isinstance(role, str) or fields.keys().isdisjoint((*_CONTENT_FIELDS, "tool_calls")):
        return None
    content = next(filter(None, map(fields.get, _CONTENT_FIELDS)), "")
    if isinstance(content, list):
        # Images and audio are dropped, because only the language model runs.
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(part for part in parts if isinstance(part, str))
    elif not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    optional = {name: fields[name] for name in _OPTIONAL_MESSAGE_FIELDS if fields.get(name)}
    return {"role": _ROLES.get(_normalize_name(role), role), "content": content, **optional}
