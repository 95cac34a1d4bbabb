"""Flags that several commands share. A job's flags are derived from `JOB_OPTIONS`."""

import re
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from quantmill.checkpoint.datasets.identifiers import resolve_location
from quantmill.checkpoint.planning.options import JOB_OPTIONS
from quantmill.formats.errors import CheckpointError

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Command = Callable[..., None]
_FLAG_TYPES: dict[Any, Any] = {Path: str, dict[str, str]: list[str]}
# Any other flag is None unless given, so that a service applies its own default.
_FLAGS_WITH_DEFAULTS = ("scheme", "device", "overwrite", "dry_run")


def add_option_flags(*option_names: str) -> Callable[[Command], Command]:
    """Replaces a command's `**` parameter with one flag for each option, before its keyword-only parameters."""

    def decorate_command(command: Command) -> Command:
        *declared_parameters, _ = signature(command).parameters.values()
        parameters = sorted([*map(_build_parameter, option_names), *declared_parameters], key=lambda entry: entry.kind)
        vars(command)["__signature__"] = Signature(parameters)
        return command

    return decorate_command


def parse_option_flags(flag_values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the job options that are set in `flag_values`. Checks their limits, before any import or upload."""
    options = {}
    for name, value in flag_values.items():
        if (spec := JOB_OPTIONS.get(name)) and value not in (None, (), []):
            if spec.value_type == dict[str, str]:
                value = _parse_key_value_pairs(name, value)
            spec.parse_value(name, value)
            options[name] = _parse_location(value) if spec.value_type is Path else value
    return options


def _parse_location(value: str) -> Path | str:
    """A string is a Hub data set id, which a remote job does not upload."""
    location = resolve_location(value)
    return location if isinstance(location, Path) else value


def _build_parameter(name: str) -> Parameter:
    spec = JOB_OPTIONS[name]
    flag_type = _FLAG_TYPES.get(spec.value_type, spec.value_type)
    default = spec.default if name in _FLAGS_WITH_DEFAULTS else None
    help_text = f"{spec.help} Repeatable." if flag_type == list[str] else spec.help
    if default is None and (default_help := spec.describe_default()):
        help_text += f"  [default: {default_help}]"
    parser = _parse_byte_size if spec.is_byte_size else None
    option = typer.Option(_get_flag(name), help=help_text, metavar=spec.metavar, parser=parser)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[flag_type, option])


def _get_flag(name: str) -> str:
    return JOB_OPTIONS[name].flag or f"--{name.replace('_', '-')}"


def _parse_byte_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,19})(\.[0-9]+)? ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")
    # A float would round integers above 2**53.
    count = float(match[1] + match[2]) if match[2] else int(match[1])
    return int(count * (1024 if match[4] else 1000) ** " kmgt".index(match[3] or " "))


def _parse_key_value_pairs(name: str, pairs: Sequence[str]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        if not value or key in mapping:
            raise CheckpointError(
                f"{_get_flag(name)} must be written as {JOB_OPTIONS[name].metavar}, with each key once; got {pair!r}"
            )
        mapping[key] = value
    return mapping
