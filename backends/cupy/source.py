"""Generates the CUDA source for a launch's `KernelConfig`, and packs the launch's arguments into one struct."""

import struct
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from quantmill.backends.constants import DATA_ALIGNMENT, TILE_EDGE, VECTOR_WIDTH, CodeFormat, ScaleFormat
from quantmill.backends.gpu.launch import KernelConfig, Launch
from quantmill.formats.floats import F32_MAX, F32_MIN_NORMAL, FLOATS
from quantmill.formats.search import (
    COST_MARGIN,
    MAX_FEEDBACK_TILE_EDGE,
    MAX_SEARCHED_SCALE,
    MIN_SEARCHED_SCALE,
    ROUNDING_BIAS,
    SearchFormat,
)
from quantmill.formats.values import VALUES

_FORMAT_TYPES = (CodeFormat, ScaleFormat, SearchFormat)
_FLOAT_CONSTANTS = {
    "F32_MAX": F32_MAX,
    "F32_MIN_NORMAL": F32_MIN_NORMAL,
    "MIN_SEARCHED_SCALE": MIN_SEARCHED_SCALE,
    "MAX_SEARCHED_SCALE": MAX_SEARCHED_SCALE,
    "COST_MARGIN": COST_MARGIN,
    "ROUNDING_BIAS": ROUNDING_BIAS,
}


def build_source(launch: Launch, platform_file: str) -> str:
    """`platform_file` is device.cu or host.cpp."""
    fields = [f"void* {name};" for name in launch.buffer_names]
    fields += [f"{'Index' if type(value) is int else 'float'} {name};" for name, value in _get_scalars(launch).items()]
    formats = tuple((name, value) for name, value in launch.constants.items() if isinstance(value, _FORMAT_TYPES))
    return _build_source(launch.config, " ".join(fields), formats, platform_file)


def get_argument_packer(launch: Launch) -> tuple[Callable[..., bytes], bytes]:
    """Returns `pack` and `constants`, where `pack(*buffer_addresses, constants)` builds the kernel's `Parameters`."""
    scalars, index_code = _get_scalars(launch).values(), "Q" if launch.config.use_int64_indices else "I"
    # A trailing "0P" pads the struct to its alignment.
    constants = struct.pack("".join(index_code if type(scalar) is int else "f" for scalar in scalars) + "0P", *scalars)
    return struct.Struct(f"{len(launch.buffer_names)}P{len(constants)}s").pack, constants


def _get_scalars(launch: Launch) -> dict[str, int | float]:
    return {name: value for name, value in launch.constants.items() if not isinstance(value, _FORMAT_TYPES)}


@lru_cache(maxsize=1024)
def _build_source(config: KernelConfig, fields: str, formats: tuple[tuple[str, Any], ...], platform_file: str) -> str:
    constants = {name: value for name, value in config._asdict().items() if name != "kernel_name"}
    dtype = FLOATS[config.dtype]
    floats = _FLOAT_CONSTANTS | {"DTYPE_MAX": dtype.max_value}
    # The formats are compile-time constants, so that the compiler eliminates the branches for other formats.
    members = " ".join(f"{type(value).__name__} {name} = {_format_initializer(value)};" for name, value in formats)
    lines = [
        f"#define {config.kernel_name.upper()}",
        f"enum class Type {{ none, {', '.join([*FLOATS, *VALUES])} }};",
        f"namespace config {{ {' '.join(_declare_constant(name, value) for name, value in constants.items())} }}",
        f"using Index = {_get_unsigned_type(64 if config.use_int64_indices else 32)};",
        f"using Element = {_get_unsigned_type(dtype.bits)};",
        f"using Word = {_get_unsigned_type(max(8, config.codes_per_word * config.bits))};",
        f"constexpr int VECTOR_WIDTH = {VECTOR_WIDTH}, TILE_EDGE = {TILE_EDGE}, DATA_ALIGNMENT = {DATA_ALIGNMENT};",
        f"constexpr int MAX_FEEDBACK_TILE_EDGE = {MAX_FEEDBACK_TILE_EDGE};",
        *(f"constexpr float {name} = {value.hex()}f;" for name, value in floats.items()),
        *map(_declare_format, _FORMAT_TYPES),
        f"struct Parameters {{ {fields} }};",
        f"struct Arguments : Parameters {{ {members} }};",
    ]
    files = (platform_file, "arithmetic.cu", f"{config.kernel_name.partition('_')[0]}.cu")
    return "\n".join([*lines, *(f'#line 1 "{name}"\n{_read_source_file(name)}' for name in files)])


def _declare_constant(name: str, value: str | int) -> str:
    if isinstance(value, str):
        return f"constexpr Type {name} = Type::{value or 'none'};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _get_unsigned_type(bits: int) -> str:
    return "unsigned " + {8: "char", 16: "short", 32: "int", 64: "long long"}[bits]


def _declare_format(format_type: type) -> str:
    fields = " ".join(f"{field_type.__name__} {name};" for name, field_type in format_type.__annotations__.items())
    return f"struct {format_type.__name__} {{ {fields} }};"


def _format_initializer(value: Any) -> str:
    members = zip(value, type(value).__annotations__.values(), strict=True)
    literals = (f"{float(member).hex()}f" if field_type is float else str(member) for member, field_type in members)
    return f"{{{', '.join(literals)}}}"


@cache
def _read_source_file(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
