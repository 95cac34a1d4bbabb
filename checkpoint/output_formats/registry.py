"""Lists the output formats."""

from quantmill.checkpoint.output_formats.base import OutputFormat
from quantmill.checkpoint.output_formats.compressed_tensors.output_format import CompressedTensorsFormat
from quantmill.checkpoint.output_formats.native import NativeFormat
from quantmill.formats.errors import CheckpointError

# A source's default format is the first one that supports it.
OUTPUT_FORMATS = {output_format.name: output_format for output_format in (CompressedTensorsFormat(), NativeFormat())}


def select_output_format(name: str | None, has_config: bool) -> OutputFormat:
    for output_format in OUTPUT_FORMATS.values():
        if name in (None, output_format.name) and (has_config or not output_format.requires_config):
            return output_format
    raise CheckpointError(f"format={name!r} requires a model directory with a config.json, got a single file")
