"""Scheme: the parameters that determine the bytes of a quantized tensor."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any

from quantmill.formats.errors import SchemeError, format_unknown_name
from quantmill.formats.floats import F32_MIN_NORMAL
from quantmill.formats.scales import SCALES, ScaleType
from quantmill.formats.scheme_text import FULL_AXIS, format_block, parse_scheme_text
from quantmill.formats.values import VALUES, ValueType

# Maps each `store` to its word width in bits and the torch dtype of `data`.
STORES = {"u32": (32, "int32"), "native": (8, "uint8")}


@dataclass(frozen=True)
class Scheme:
    """Immutable and normalized, so that equivalent schemes compare equal."""

    value: str
    block: tuple[int, ...] | None = None
    scale: str = "f32"
    two_level: bool = False
    store: str = "u32"
    packed_dim: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", _parse_name("value", self.value, VALUES))
        object.__setattr__(self, "scale", _parse_name("scale", self.scale, SCALES))
        object.__setattr__(self, "store", _parse_name("store", self.store, STORES))
        object.__setattr__(self, "block", _normalize_block(self.block))
        if not _is_integer(self.packed_dim) or self.packed_dim < 0:
            raise SchemeError(
                f"packed_dim must be a non-negative integer (0 is the last axis); got {self.packed_dim!r}"
            )
        object.__setattr__(self, "packed_dim", int(self.packed_dim) if self.codes_per_word > 1 else 0)
        if not isinstance(self.two_level, bool):
            raise SchemeError(f"two_level must be True or False; got {self.two_level!r}")
        if self.two_level and (self.block is None or self.scale_type.smallest_normal is None):
            raise SchemeError(
                "two_level=true needs a block, and scale=ue4m3 or scale=f16; "
                f"got block={format_block(self.block)}, scale={self.scale}"
            )
        if self.store == "native" and self.value_type.bits != 8 and self.value_type.minifloat is None:
            raise SchemeError(f"store=native supports only 8-bit values and e2m1; use store=u32 for {self.value}")

    @staticmethod
    def parse(text: "str | Scheme") -> "Scheme":
        """Parses a string such as `nvfp4` or `q8s,block=32,scale=f16`. A Scheme is returned unchanged."""
        if isinstance(text, Scheme):
            return text
        if not isinstance(text, str):
            raise SchemeError(f"scheme must be a Scheme or a string such as 'int4'; got {reprlib.repr(text)}")
        return _parse_scheme(text)

    def __str__(self) -> str:
        two_level = ",two_level=true" if self.two_level else ""
        packed_dim = f",packed_dim={self.packed_dim}" if self.packed_dim else ""
        block = format_block(self.block)
        return f"{self.value},block={block},scale={self.scale}{two_level},store={self.store}{packed_dim}"

    @property
    def value_type(self) -> ValueType:
        return VALUES[self.value]

    @property
    def scale_type(self) -> ScaleType:
        return SCALES[self.scale]

    @property
    def word_bits(self) -> int:
        return STORES[self.store][0]

    @property
    def word_dtype(self) -> str:
        return STORES[self.store][1]

    @property
    def codes_per_word(self) -> int:
        return self.word_bits // self.value_type.bits

    @property
    def scale_floor(self) -> float:
        """The minimum stored scale. Two-level scales stay normal, because some runtimes misread subnormals."""
        return (self.two_level and self.scale_type.smallest_normal) or F32_MIN_NORMAL


@lru_cache(maxsize=256)
def _parse_scheme(text: str) -> Scheme:
    return Scheme(**parse_scheme_text(text).fields)


def _parse_name(kind: str, name: object, choices: Collection[str]) -> str:
    if not isinstance(name, str) or name.lower() not in choices:
        raise SchemeError(format_unknown_name(kind, name, choices))
    return name.lower()


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _normalize_block(block: object) -> tuple[int, ...] | None:
    if block is None:
        return None
    extents: list[Any] = list(block) if isinstance(block, tuple | list) else [block]
    if not extents or not all(_is_integer(extent) and (extent > 0 or extent == FULL_AXIS) for extent in extents):
        raise SchemeError(f"block extents must be positive integers, or -1 for a full axis; got {reprlib.repr(block)}")
    first_axis = next((axis for axis, extent in enumerate(extents) if extent != 1), len(extents) - 1)
    return tuple(map(int, extents[first_axis:]))
