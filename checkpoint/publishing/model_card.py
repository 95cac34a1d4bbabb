"""Writes an output's model card: a generated section, followed by the text of the source's card."""

import re
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from quantmill.checkpoint.plan import Plan
from quantmill.checkpoint.publishing.card_metadata import (
    SourceCard,
    format_front_matter,
    parse_card,
    select_valid_metadata,
)
from quantmill.checkpoint.publishing.summaries import Report
from quantmill.checkpoint.publishing.usage_example import UsageExample, build_usage_example
from quantmill.checkpoint.sources.hub import parse_repository
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.model_directory import CARD_FILE, MANIFEST_FILE, REPORT_PAGE_FILE

# A job whose source is an output replaces the section between these lines.
_START_MARKER, _END_MARKER = "<!-- quantmill: start -->", "<!-- quantmill: end -->"
_GENERATED_SECTION = re.compile(rf"^{_START_MARKER}$.*?^{_END_MARKER}$", re.MULTILINE | re.DOTALL)


def write_model_card(plan: Plan, report: Report, directory: Path) -> None:
    """Replaces the copy of the source's card in `directory`, if there is one."""
    path = directory / CARD_FILE
    source_card = parse_card(path.read_bytes() if CARD_FILE in plan.source.auxiliary_files else b"")
    metadata = select_valid_metadata(source_card.metadata)
    usage = build_usage_example(plan, metadata.get("library_name"))
    # Other libraries, such as SetFit, load their models through transformers.
    if usage.library_name == "quantmill" or "library_name" not in metadata:
        metadata["library_name"] = usage.library_name
    # With an adapter, the output is a quantization of the adapted model and not of the base.
    model = plan.source.adapter or plan.source
    repository = _get_repository(model)
    name, origin = _format_name(repository or model.label), _describe_origin(plan.source)
    if plan.source.adapter:
        origin += f", merged with the adapter {_describe_origin(plan.source.adapter)}"
    if plan.quantized:
        metadata["tags"] += ["quantmill", *([report["format"]] if report["format"] != "native" else [])]
        if repository:
            metadata |= {"base_model": repository, "base_model_relation": "quantized"}
        paragraphs = [f"# {name} in {_format_name(report['scheme'])}", *_describe_quantization(report, origin)]
    else:
        paragraphs = [f"# {name}, unpacked", _describe_dequantization(origin, source_card.metadata)]
    paragraphs += _describe_usage(usage)
    source_text = _format_source_text(source_card)
    if source_text:
        paragraphs += [
            "## Card of the source model",
            "The text below is the source's. Its figures, file names and code refer to the source's weights.",
        ]
    front_matter = format_front_matter(metadata | {"tags": metadata["tags"] or None})
    content = "\n\n".join([front_matter, _START_MARKER, *paragraphs, _END_MARKER, *source_text])
    path.write_text(f"{content}\n", encoding="utf-8")


def _get_repository(source: Source) -> str | None:
    """Only a download has a revision. The label of a local directory can look like a Hub id too."""
    return parse_repository(source.label) if source.revision else None


def _describe_origin(source: Source) -> str:
    if repository := _get_repository(source):
        link = f"[{_format_name(repository)}](https://huggingface.co/{repository})"
        return f"{link} at commit {_format_name(source.revision)}"
    return _format_name(source.label)


def _format_source_text(card: SourceCard) -> list[str]:
    """Invalid front matter becomes a code block, because it can hold licence terms."""
    front_matter = textwrap.indent(card.invalid_front_matter, "    ")
    return [part for part in (front_matter, _GENERATED_SECTION.sub("", card.text, 1).strip("\n")) if part.strip()]


def _describe_quantization(report: Report, origin: str) -> list[str]:
    tensors = report["tensors"]
    scheme_counts = Counter(tensor["stored_as"] for tensor in tensors.values() if tensor["quantized"])
    worst_name = report["worst_tensor"]
    facts = [
        *(f"Tensors in {_format_name(scheme)}: {count} of {len(tensors)}" for scheme, count in scheme_counts.items()),
        f"Size: {decimal(report['output_bytes'])}, from {decimal(report['source_bytes'])}",
        f"Bits per weight: {report['bits_per_weight'] or 0:.2f}",
        f"Relative L2 error of the quantized weights: {report['relative_error']:.2%}",
        f"Largest error of a tensor: {tensors[worst_name]['relative_error']:.2%}, in {_format_name(worst_name)}",
    ]
    return [
        f"This is {origin}, quantized by quantmill with the method `{report['method']}`, in the {report['format']} "
        "format.",
        "\n".join(f"- {fact}" for fact in facts),
        f"The error is measured on the weights, and not on a task. `{REPORT_PAGE_FILE}` shows it by layer, and "
        f"`{MANIFEST_FILE}` has the options and the checksums.",
    ]


def _describe_dequantization(origin: str, source_metadata: dict[str, Any]) -> str:
    ancestor = source_metadata.get("base_model") if source_metadata.get("base_model_relation") == "quantized" else None
    ancestry = f", which derives from {_format_name(ancestor)}" if isinstance(ancestor, str) else ""
    return (
        f"These are ordinary floating-point weights, which quantmill unpacked from {origin}{ancestry}. "
        "They keep the rounding error of that source."
    )


def _describe_usage(usage: UsageExample) -> list[str]:
    packages = " and ".join(f"`{package}`" for package in usage.packages)
    paragraphs = [
        "## Loading",
        f'Install {packages}. Run this in the model\'s directory, or replace `"."` with its path or Hub id.',
        f"```python\n{usage.code}\n```",
    ]
    if usage.vllm_command:
        paragraphs += ["Or serve it with vLLM:", f"```sh\n{usage.vllm_command}\n```"]
    return paragraphs


def _format_name(name: Any) -> str:
    """Returns a code span, in which Markdown and HTML are not interpreted."""
    characters = (character if character.isprintable() and character not in "`<>" else "?" for character in str(name))
    return f"`{''.join(characters)}`"
