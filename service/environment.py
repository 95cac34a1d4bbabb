"""Rejects misspelled QUANTMILL_* variables, which would otherwise leave a setting at its default."""

import difflib
import os
import re
from collections.abc import Iterable

from quantmill.formats.errors import QuantmillError

VARIABLE_PREFIX = "QUANTMILL_"
# The backends read the first three, and docker-compose.yml the last.
_NON_SETTING_NAMES = ("CACHE_DIR", "EMULATE", "SANITIZE", "PUBLISH")
# Kubernetes sets these for a Service named `quantmill` or `quantmill-*`.
_SERVICE_LINK_PATTERN = re.compile(r"(?:SERVICE|PORT)_.*|.+_(?:SERVICE_(?:HOST|PORT.*)|PORT_[0-9]+_(?:TCP|UDP|SCTP).*)")


def is_service_link(value: object) -> bool:
    """Whether `value` is the address that Kubernetes puts in the variable NAME_PORT."""
    return isinstance(value, str) and value.startswith(("tcp://", "udp://", "sctp://"))


def check_variable_names(setting_variables: Iterable[str]) -> None:
    valid_names = [*(name.removeprefix(VARIABLE_PREFIX) for name in setting_variables), *_NON_SETTING_NAMES]
    messages = []
    for variable_name, value in sorted(os.environ.items()):
        name = variable_name.upper().removeprefix(VARIABLE_PREFIX)
        if not value or not variable_name.upper().startswith(VARIABLE_PREFIX) or name in valid_names:
            continue
        if _SERVICE_LINK_PATTERN.fullmatch(name) or (name.endswith("_PORT") and is_service_link(value)):
            continue
        matches = difflib.get_close_matches(name, valid_names, n=1)
        hint = f"did you mean {VARIABLE_PREFIX}{matches[0]}?" if matches else "unset it"
        messages.append(f"{variable_name} is not a setting; {hint}")
    if messages:
        raise QuantmillError("\n".join(messages))
