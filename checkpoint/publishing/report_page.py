"""Renders a job's report as a self-contained HTML page without scripts."""

import heapq
from collections.abc import Iterable, Sequence
from html import escape

from quantmill.checkpoint.publishing.error_chart import render_error_chart
from quantmill.checkpoint.publishing.summaries import Report, build_overview_rows, group_by_layer

_WORST_TENSOR_COUNT = 15
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: light-dark(#555, #aaa) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 960px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 2rem 0 .25rem }
p { margin: .25rem 0 .75rem; color: var(--faint) }
.rows { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid var(--line) }
td:first-child { white-space: nowrap }
svg { width: 100%; font-size: 12px } svg text { fill: var(--faint) } .grid { stroke: var(--line) }
.legend { display: flex; flex-wrap: wrap; gap: .25rem 1rem; list-style: none; margin: 0; padding: 0; font-size: 13px }
.legend span { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin-right: .4em }
"""


def render_report_page(report: Report) -> str:
    tensors = report["tensors"]
    title = escape(f"{report['source']} as {report.get('scheme') or 'plain weights'}")
    settings = [(key, str(report[key])) for key in ("format", "method") if key in report]
    sections = [
        f"<h1>{title}</h1><p>Written by quantmill</p>",
        _render_table((), [*settings, *build_overview_rows(report)]),
    ]
    if errors := {name: tensor["relative_error"] for name, tensor in tensors.items() if "relative_error" in tensor}:
        worst_names = heapq.nlargest(_WORST_TENSOR_COUNT, errors, key=errors.__getitem__)
        rows = [
            (name, f"{errors[name]:.2%}", str(tensors[name]["shape"]), tensors[name]["stored_as"])
            for name in worst_names
        ]
        sections += [
            "<h2>Error by layer</h2><p>The norm of the weights' change over the norm of the weights. "
            "A point that stands for several tensors shows the worst; rest on it for the name.</p>",
            render_error_chart(errors),
            "<h2>Worst layers</h2>",
            _render_table(("tensor", "error", "shape", "stored as"), rows),
        ]
    for heading, quantized in (("Kept" if errors else "Tensors", False), ("Quantized", True)):
        section_tensors = {name: tensor for name, tensor in tensors.items() if tensor["quantized"] == quantized}
        if section_tensors:
            headings = ("tensor", "count", "shape", "stored as", "why")
            sections += [f"<h2>{heading}</h2>", _render_table(headings, group_by_layer(section_tensors, _get_cells))]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}</style></head>\n<body>{''.join(sections)}</body></html>\n"
    )


def _get_cells(tensor: Report) -> tuple[str, ...]:
    return str(tensor["shape"]), tensor["stored_as"], tensor["note"]


def _render_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def render_row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>\n" if cells else ""

    body = "".join(render_row("td", row) for row in rows)
    return f'<div class="rows"><table>{render_row("th", headings)}{body}</table></div>'
