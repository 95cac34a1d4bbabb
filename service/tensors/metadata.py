"""Removes local paths from the metadata of a safetensors body."""

from quantmill.checkpoint.publishing.redaction import redact_metadata
from quantmill.service.http.limits import check_json_depth
from quantmill.service.settings import Settings


def redact_body_metadata(settings: Settings, metadata: dict[str, str]) -> dict[str, str]:
    for value in metadata.values():
        if value.lstrip().startswith(("[", "{")):
            check_json_depth(settings, value.encode(errors="replace"))
    return redact_metadata(metadata, [])
