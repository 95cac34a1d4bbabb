"""Tokenizes texts and chats, with each special token exactly once."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from quantmill.checkpoint.datasets.dataset import Dataset
from quantmill.checkpoint.datasets.documents import Chat, Document, Message
from quantmill.formats.errors import CheckpointError

# Longer texts are truncated before they are tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32
# JSON can encode half of a surrogate pair, which tokenizers reject.
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Occasional malformed chats are skipped. More than this many, and more than were accepted, indicate a mismatch.
_MAX_REJECTED_CHATS = 16
_PROBE_LENGTH = 64


class _TemplateError(Exception):
    pass


def tokenize_documents(
    tokenizer: Any, dataset: Dataset, documents: Iterable[Document], token_count: int, max_document_tokens: int
) -> list[int]:
    """Concatenates documents up to `token_count` tokens. The end-of-sequence token separates texts."""
    tokens: list[int] = []
    separator: list[int] = []
    for text, is_rendered in _iter_texts(tokenizer, dataset, documents):
        max_count = min(max_document_tokens, token_count - len(tokens))
        text = _SURROGATE.sub("\ufffd", text[: _MAX_CHARACTERS_PER_TOKEN * (max_count + 1)])
        # A template writes its own special tokens, and so does a data set of chats that are already rendered.
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        document = tokenizer(text, add_special_tokens=not (is_rendered or has_bos), verbose=False).input_ids
        # Some tokenizers begin each text with the end-of-sequence token.
        tokens += ([] if document[:1] == separator else separator) + document[:max_count]
        has_eos = tokenizer.eos_token_id is None or text.rstrip().endswith(tokenizer.eos_token)
        separator = (
            [] if is_rendered or has_eos or tokens[-1:] == [tokenizer.eos_token_id] else [tokenizer.eos_token_id]
        )
        if len(tokens) >= token_count:
            break
    return tokens[:token_count]


def _iter_texts(tokenizer: Any, dataset: Dataset, documents: Iterable[Document]) -> Iterator[tuple[str, bool]]:
    """Yields each text, and whether the chat template rendered it."""
    rendered_count, errors = 0, []
    for document in documents:
        if isinstance(document, str):
            yield document, False
        elif tokenizer.chat_template:
            try:
                text = _render_chat(tokenizer, document)
            except _TemplateError as error:
                errors.append(str(error))
                if len(errors) > max(rendered_count, _MAX_REJECTED_CHATS):
                    break
                continue
            rendered_count += 1
            yield text, True
        elif document.requires_template:
            raise CheckpointError(
                f"{dataset.label} holds chats, but the model has no chat template; add its chat_template.jinja, "
                f"or read the messages as texts, as with {dataset.parser.field_flag} messages.content"
            )
        else:
            yield document.join_contents(), False
    if len(errors) > rendered_count:
        raise CheckpointError(
            f"the model's chat template rejects {len(errors)} of {len(errors) + rendered_count} chats "
            f"of {dataset.label}: {errors[0]:.300}"
        )


def _render_chat(tokenizer: Any, chat: Chat) -> str:
    """Some templates reject a system message. Those of multimodal models may ignore content that is a string."""
    # Templates skip roles that they do not know. Some also shorten the other messages, by removing their reasoning.
    prompts = (message for message in chat.messages if message["role"] not in ("system", "assistant", "tool"))
    # A template may escape or trim characters, so only words are compared.
    expected_words = [word for message in prompts for word in re.findall(r"\w+", message["content"][:_PROBE_LENGTH])]
    reasons = []
    for messages in (chat.messages, _merge_system_message(chat.messages)):
        for variant in (messages, [_wrap_content(message) for message in messages]):
            try:
                text: str = tokenizer.apply_chat_template(
                    variant, tools=chat.tools, tokenize=False, add_generation_prompt=variant[-1]["role"] == "user"
                )
            # A template's expressions can raise any exception.
            except Exception as error:
                reasons.append(f"{type(error).__name__}: {error}")
                continue
            if all(word in text for word in expected_words):
                return text
            reasons.append(f"it omits a message of a chat with the roles {[message['role'] for message in messages]}")
    raise _TemplateError(reasons[0])


def _merge_system_message(messages: list[Message]) -> list[Message]:
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, first, *others = messages
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *others]


def _wrap_content(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
