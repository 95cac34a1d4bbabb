"""Imports transformers, which is optional, and serializes its use between threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quantmill.formats.errors import CheckpointError

NEEDS_TRANSFORMERS = "needs transformers; install quantmill with its extra `models`"
_TRANSFORMERS_LOCK = threading.RLock()


@contextmanager
def lock_transformers() -> Iterator[None]:
    """transformers' lazy imports are not thread-safe, nor are the wrappers that loading installs and removes."""
    with _TRANSFORMERS_LOCK:
        yield


@lock_transformers()
def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise CheckpointError(f"building a model {NEEDS_TRANSFORMERS}") from None
    return transformers


def find_model_class(architectures: Any) -> Any:
    """Returns transformers' own class for the `architectures` of a config, or None."""
    transformers = import_transformers()
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    model_class = getattr(transformers, name, None) if isinstance(name, str) else None
    is_model_class = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    return model_class if is_model_class else None
