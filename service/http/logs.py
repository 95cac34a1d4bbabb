"""Structured logging: one JSON object per line on standard error, with the request id or job id."""

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

_LOG_CONTEXT: ContextVar[MappingProxyType[str, str]] = ContextVar("log_context", default=MappingProxyType({}))
_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("quantmill").setLevel(level.upper())
    logging.captureWarnings(True)
    # The formatter does not use these record attributes, and collecting them would slow down every request.
    vars(logging).update(_srcfile=None, logThreads=False, logProcesses=False, logMultiprocessing=False)


def set_log_context(**fields: str) -> None:
    """Adds `fields` to all later log records of the calling task or thread."""
    _LOG_CONTEXT.set(MappingProxyType(fields))


def redact_secrets(message: str) -> str:
    """Replaces hub tokens in `message`. A library's error message may quote the headers of a failed download."""
    for name in _SECRET_VARIABLES:
        for secret in os.environ.get(name, "").split():
            message = message.replace(secret, f"[{name}]")
    return message


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_LOG_CONTEXT.get(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)
