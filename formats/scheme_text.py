"""Parses scheme strings: a preset or a value type, followed by comma-separated overrides."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quantmill.formats.errors import SchemeError, format_unknown_name
from quantmill.formats.presets import PRESETS
from quantmill.formats.values import VALUES

FULL_AXIS = -1
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_PRESETS_BY_NAME = {name.lower().replace("_", "-"): row for row in PRESETS.values() for name in (row.name, row.alias)}


@dataclass(frozen=True)
class SchemeText:
    """A parsed scheme string. `overridden` lets the planner distinguish explicit options from defaults."""

    preset: str | None
    fields: dict[str, Any]
    overridden: frozenset[str]


def parse_scheme_text(text: str) -> SchemeText:
    base_name, *options = [part for part in "".join(text.lower().split()).split(",") if part] or [""]
    overrides: dict[str, Any] = {}
    for option in options:
        key, _, option_value = option.partition("=")
        key = key.replace("-", "_")
        if key not in _OPTION_PARSERS:
            raise SchemeError(format_unknown_name("scheme option", key, _OPTION_PARSERS))
        if not option_value:
            raise SchemeError(f"the scheme option {key!r} has no value; write it as {key}=VALUE")
        if key in overrides:
            raise SchemeError(f"the scheme option {key!r} is given twice; remove one")
        overrides[key] = _OPTION_PARSERS[key](option_value)
    if base_name in VALUES:
        return SchemeText(None, {"value": base_name} | overrides, frozenset(overrides))
    preset = _PRESETS_BY_NAME.get(base_name.replace("_", "-"))
    if preset is None:
        raise SchemeError(format_unknown_name("scheme", base_name, [*PRESETS, *VALUES]))
    return SchemeText(preset.name, parse_scheme_text(preset.definition).fields | overrides, frozenset(overrides))


def format_block(block: tuple[int, ...] | None) -> str:
    if block is None:
        return "tensor"
    return "row" if block == (FULL_AXIS,) else "x".join(map(str, block))


def _parse_block(option_value: str) -> tuple[int, ...] | None:
    if option_value == "tensor":
        return None
    if option_value == "row":
        return (FULL_AXIS,)
    extents = option_value.replace("\N{MULTIPLICATION SIGN}", "x").split("x")
    if not all(map(_INTEGER.fullmatch, extents)):
        raise SchemeError(
            format_unknown_name("block", option_value, ["row", "tensor"]) + ", or extents such as 32 or 128x128"
        )
    return tuple(map(int, extents))


def _parse_two_level(option_value: str) -> bool:
    if option_value not in _BOOLEANS:
        raise SchemeError(format_unknown_name("two_level setting", option_value, ["true", "false"]))
    return _BOOLEANS[option_value]


def _parse_packed_dim(option_value: str) -> int:
    if not _INTEGER.fullmatch(option_value):
        raise SchemeError(f"packed_dim must be an integer (0 is the last axis); got {reprlib.repr(option_value)}")
    return int(option_value)


_OPTION_PARSERS: dict[str, Callable[[str], Any]] = {
    "block": _parse_block,
    "scale": str,
    "two_level": _parse_two_level,
    "store": str,
    "packed_dim": _parse_packed_dim,
}
