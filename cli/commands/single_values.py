"""Rejects an option that takes one value and is given more than once. Typer would keep the last value."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from quantmill.formats.errors import QuantmillError


class SingleValueCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser consumes its argument, and returns one entry for each occurrence of a parameter.
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                raise QuantmillError(f"{option.opts[0]} takes one value and was given {count} times; specify it once")
        return super().parse_args(ctx, args)
