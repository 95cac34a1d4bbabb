"""The entry point: registers the commands, and prints errors without a traceback."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from quantmill.cli.commands import checkpoints, evaluation, parity, service_commands
from quantmill.cli.commands.options import Command
from quantmill.cli.commands.single_values import SingleValueCommand
from quantmill.formats.errors import QuantmillError

_COMMANDS: dict[str, Command] = {
    "quantize": checkpoints.run_quantize_command,
    "dequantize": checkpoints.run_dequantize_command,
    "inspect": checkpoints.run_inspect_command,
    "evaluate": evaluation.run_evaluate_command,
    "backends": service_commands.run_backends_command,
    "parity": parity.run_parity_command,
    "serve": service_commands.run_serve_command,
}
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, command in _COMMANDS.items():
    app.command(name, cls=SingleValueCommand)(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(version("quantmill"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Quantize model weights at memory speed."""


def main() -> None:
    # SIGTERM unwinds the stack like Ctrl-C, so that a job keeps its completed shards and removes partial files.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(prog_name="quantmill")
    except QuantmillError as error:
        sys.exit(f"error: {error}")
