"""Prints reports as text or as JSON."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence

from rich.filesize import decimal

from quantmill.checkpoint.publishing.summaries import Report, build_overview_rows, group_by_layer
from quantmill.checkpoint.sources.auxiliary_names import ADAPTER_FILE_SUFFIX, is_reserved_file
from quantmill.cli.display.escaping import escape_string

_MAX_LISTED_NAMES = 40


def print_report(report: Report, print_text: Callable[[Report], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_text(report)


def print_plan(report: Report) -> None:
    rows = group_by_layer(report["tensors"], lambda tensor: (str(tensor["shape"]), tensor["stored_as"], tensor["note"]))
    print_table([("tensor", "count", "shape", "stored as", "why"), *rows, ()])
    output_row = ("output", f"{report['output']} ({report['format']}); nothing was written")
    print_table([output_row, *build_overview_rows(report), *_list_omissions(report)])


def print_job(report: Report) -> None:
    print_table(
        [
            ("tensors", "stored as", "why"),
            *((str(group["tensors"]), group["stored_as"], group["note"]) for group in report["groups"]),
            (),
        ]
    )
    rows = [
        ("output", f"{report['output']} ({report['format']})"),
        *build_overview_rows(report),
        *_list_omissions(report),
    ]
    # After a crash during publishing, a service's report comes from the manifest, which has no duration.
    print_table([*rows, ("time", f"{report['seconds']:.2f} s")] if "seconds" in report else rows)


def print_contents(report: Report) -> None:
    rows = group_by_layer(
        report["tensors"],
        lambda tensor: (str(tensor["shape"]), tensor["scheme"] or tensor["dtype"], decimal(tensor["bytes"])),
    )
    print_table([("tensor", "count", "shape", "stored as", "size of each"), *rows, ()])
    print_table(
        [
            ("format", report["format"]),
            ("size", decimal(report["bytes"])),
            ("weights", f"{report['weights']:,}"),
            ("bits per weight", f"{report['bits_per_weight'] or 0:.2f}"),
            *_list_verification_rows(report["verified"]),
        ]
    )


def _list_omissions(report: Report) -> list[tuple[str, str]]:
    """Both keys are optional, because a service's report can come from the manifest, which omits them."""
    names_by_advice = defaultdict(list)
    for name in report.get("excluded_files") or ():
        names_by_advice[_get_copy_advice(name)].append(name)
    rows = [("not copied", f"{_join_names(names)}; {advice}") for advice, names in names_by_advice.items()]
    if redacted_keys := report.get("redacted_keys"):
        rows.append(("paths removed", _join_names(redacted_keys)))
    return rows


def _get_copy_advice(excluded_name: str) -> str:
    if excluded_name.endswith(ADAPTER_FILE_SUFFIX):
        return "copy any that the output needs from the adapter"
    if is_reserved_file(excluded_name):
        return "loaders ignore a shard that the index does not list; add any that the model needs to the index"
    return "--include GLOB copies any that the model needs"


def _join_names(names: Sequence[str]) -> str:
    hidden_count = len(names) - _MAX_LISTED_NAMES
    suffix = f", and {hidden_count} more that --json lists" if hidden_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix


def _list_verification_rows(verified: Report | None) -> list[tuple[str, str]]:
    if verified is None:
        return []
    added = [("not in the manifest", name) for name in verified["added"]]
    return [("verified", f"all {len(verified['checked'])} files have the checksums in the manifest"), *added]


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Escapes control characters. Rows are never wrapped or truncated, so that names can be copied."""
    rows = [list(map(escape_string, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
