"""The metadata of an option, from which the library's checks, the command's flag and the jobs API's field derive."""

import os
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from quantmill.formats.errors import CheckpointError


@dataclass(frozen=True)
class OptionSpec:
    default: Any
    # str, int, float, bool, list[str], dict[str, str] or Path. A Path is a file that the job reads, or a Hub data set
    # id. The command uploads a file to a service, which checks it against its path policy.
    value_type: Any
    help: str
    minimum: int = 0
    # Numbers are stored and served as JSON, whose readers commonly support at most int64.
    exclusive_maximum: int = 1 << 63
    # The limit for a list or a dict. A service validates each entry while it holds a lock.
    max_items: int = 4096
    # The limit for each string. The default is Linux's PATH_MAX.
    max_length: int = 4096
    # Replaces the flag that is derived from the field's name.
    flag: str | None = None
    metavar: str | None = None
    # The flag accepts a unit, as in 500MB.
    is_byte_size: bool = False
    # Describes a `default` of None.
    default_help: str | None = None
    in_jobs_api: bool = True

    def describe_default(self) -> str | None:
        if self.default in (None, ()):
            return self.default_help
        return f"{self.default / (1 << 30):g}GiB" if self.is_byte_size else str(self.default).lower()

    def parse_value(self, name: str, value: Any) -> Any:
        """Returns `value`, normalized if it is a collection. Raises CheckpointError if it is outside the limits."""
        if value is None and self.default is None:
            return None
        strings = [value]
        if self.value_type in (int, float):
            if type(value) not in (int, self.value_type) or not self.minimum <= value < self.exclusive_maximum:
                raise CheckpointError(
                    f"{name} must be {'an integer' if self.value_type is int else 'a number'} in "
                    f"[{self.minimum}, {self.exclusive_maximum}), got {reprlib.repr(value)}"
                )
        elif self.value_type in (list[str], dict[str, str]):
            value = to_list(value) if self.value_type == list[str] else dict(value or {})
            if not all(isinstance(item, str) for item in value):
                raise CheckpointError(f"{name} takes string patterns, got {reprlib.repr(list(value))}")
            if len(value) > self.max_items:
                raise CheckpointError(f"{name} must have at most {self.max_items} entries, got {len(value)}")
            strings = [*value, *value.values()] if isinstance(value, dict) else value
        for string in strings:
            if isinstance(string, str | os.PathLike) and (length := len(os.fspath(string))) > self.max_length:
                raise CheckpointError(f"{name} takes strings of at most {self.max_length} characters, got {length}")
        return value


def declare_option(default: Any, value_type: Any, help: str, **spec_fields: Any) -> Any:
    """Returns a dataclass field with an `OptionSpec`. A field without one is only a keyword of the library."""
    return field(default=default, metadata={"spec": OptionSpec(default, value_type, help, **spec_fields)})


def get_option_specs(options_class: type) -> dict[str, OptionSpec]:
    """Returns the specs by name, with the class's own fields before the inherited ones."""
    ordered_fields = sorted(fields(options_class), key=lambda option: option.name not in vars(options_class))
    return {option.name: option.metadata["spec"] for option in ordered_fields if option.metadata}


def to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
