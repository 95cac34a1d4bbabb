"""User-facing exceptions. Each message states the cause and how to fix it."""

import difflib
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class QuantmillError(Exception):
    """Base class of all exceptions caused by user input."""


class SchemeError(QuantmillError, ValueError):
    """A scheme is invalid, or incompatible with a tensor's shape."""


class TensorError(QuantmillError, ValueError):
    """A tensor or an argument is invalid."""


class NonFiniteError(TensorError):
    """The input contains a NaN or an infinity."""

    @classmethod
    def from_index(cls, index: tuple[int, ...], value: float) -> "NonFiniteError":
        return cls(f"found {value} at index {list(index)}; weights must be finite, so fix or replace the value")


class BackendError(QuantmillError):
    """No kernel supports the requested operation."""


class FileError(QuantmillError):
    """A file or a request body is missing, corrupt or cannot be written."""


class AccessError(FileError):
    """The operating system failed to read or write a file. Its contents may be valid."""


class CheckpointError(QuantmillError):
    """A model cannot be converted with the requested options."""


def format_unknown_name(kind: str, name: object, choices: Collection[str]) -> str:
    """Returns the error message for an unknown `name`, suggesting the closest match in `choices`."""
    matches = difflib.get_close_matches(str(name)[:64].lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    return f"unknown {kind} {reprlib.repr(name)}.{hint} Choose from: {', '.join(choices)}"


@contextmanager
def add_tensor_name_to_errors(name: str) -> Iterator[None]:
    """Prefixes the message of a QuantmillError raised in the `with` block with the tensor name."""
    try:
        yield
    except QuantmillError as error:
        raise type(error)(f"tensor {name!r}: {error}") from None
