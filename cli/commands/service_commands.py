"""The backends and serve commands."""

from typing import Annotated

import typer

from quantmill.cli.commands.options import Json
from quantmill.cli.commands.parity import parse_shape
from quantmill.cli.display.capabilities import print_capabilities
from quantmill.formats.presets import PRESETS


def run_backends_command(
    scheme: Annotated[list[str] | None, typer.Option(help="Show this scheme, not the presets. Repeatable.")] = None,
    shape: Annotated[str, typer.Option(help="The shape of the tensor, which can change the choice.")] = "4096x4096",
    json: Json = False,
) -> None:
    """Show the devices, the kernel chosen for each scheme, and why the others were not."""
    from quantmill.cli.display import reports
    from quantmill.registry.report import capabilities

    reports.print_report(capabilities(scheme or PRESETS, parse_shape(shape)), print_capabilities, json)


def run_serve_command(
    host: Annotated[
        str | None, typer.Option(help="A non-loopback host requires QUANTMILL_API_KEY.  [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int | None, typer.Option(help="[default: 8000]")] = None,
) -> None:
    """Run the HTTP service."""
    from quantmill.service.server import run_server
    from quantmill.service.settings import load_settings

    run_server(load_settings(host=host, port=port))
