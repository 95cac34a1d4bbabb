"""Formats the table rows that the terminal output and the HTML report have in common."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from rich.filesize import decimal

Report = dict[str, Any]

_RUNTIME_STATUSES = {True: "loads it", False: "does not load it right", None: "may load it"}


def group_by_layer(
    tensors: Mapping[str, Report], get_cells: Callable[[Report], tuple[str, ...]]
) -> list[tuple[str, ...]]:
    """Merges tensors that differ only in a layer or expert index into rows of name, count and `get_cells(tensor)`."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        groups[re.sub(r"(?<=\.)[0-9]+(?=\.)", "*", name), *get_cells(tensor)].append(name)
    return [(key[0] if len(names) > 1 else names[0], str(len(names)), *key[1:]) for key, names in groups.items()]


def build_overview_rows(report: Report) -> list[tuple[str, str]]:
    bits = f"{report['bits_per_weight'] or 0:.2f}"
    if report["bits_per_quantized_weight"]:
        bits += f" overall, {report['bits_per_quantized_weight']:.2f} in the quantized layers"
    rows = [
        ("size", f"{decimal(report['source_bytes'])} -> {decimal(report['output_bytes'])}"),
        ("bits per weight", bits),
    ]
    if "relative_error" in report:
        worst_name = report["worst_tensor"]
        worst_error = report["tensors"][worst_name]["relative_error"]
        rows.append(("error", f"{report['relative_error']:.2%} relative L2; worst {worst_error:.2%} in {worst_name}"))
    if report["kernels"]:
        rows.append(("kernel", f"{', '.join(report['kernels'])} on {report['device']}"))
    for runtime, support in report["runtimes"].items():
        status = f"{_RUNTIME_STATUSES[support['loads']]} ({support['basis']})"
        rows.append((runtime, "; ".join([status, *support["reasons"]])))
    if report.get("resumed_shards"):
        rows.append(("resumed", f"{report['resumed_shards']} of {len(report['shards'])} shards were finished earlier"))
    return [*rows, *(("note", note) for note in report["notes"])]
