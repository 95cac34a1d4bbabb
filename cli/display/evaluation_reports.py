"""Prints the reports of `evaluate`: one as a list of figures, several as a table."""

import json
from collections.abc import Sequence
from typing import Any

from rich.filesize import decimal

from quantmill.cli.display.reports import print_table

_FIGURES = {
    "kl_divergence": ("KL divergence", ".4g"),
    "top1_agreement": ("top-1 agreement", ".2%"),
    "original_perplexity": ("perplexity, original", ".2f"),
    "quantized_perplexity": ("perplexity, quantized", ".2f"),
    "perplexity_ratio": ("perplexity, ratio", ".4f"),
}


def print_evaluations(names: Sequence[str], reports: Sequence[dict[str, Any]], as_json: bool) -> None:
    """`names` are the models as the user specified them, because their directory names may be equal."""
    if as_json:
        print(json.dumps(reports if len(reports) > 1 else reports[0], indent=2))
    elif len(reports) > 1:
        _print_comparison(names, reports)
    else:
        _print_figures(reports[0])


def _print_figures(report: dict[str, Any]) -> None:
    rows = [("tokens", f"{report['tokens']}; each figure is a mean with its standard error")]
    if layer_count := report["layers_with_quantized_activations"]:
        rows.append(("activations", f"rounded in {layer_count} layers, as the config declares"))
    rows += [(label, _format_figure(report, key)) for key, (label, _) in _FIGURES.items()]
    size = f"{decimal(report['quantized_bytes'])}, {report['bits_per_weight']:.2f} bits per weight"
    print_table([*rows, ("size", f"{size}; the original has {decimal(report['original_bytes'])}")])


def _print_comparison(names: Sequence[str], reports: Sequence[dict[str, Any]]) -> None:
    first = reports[0]
    rows = [
        ("model", "size", "bits", "KL divergence", "top-1 agreement", "perplexity", "activations"),
        (
            first["original"],
            decimal(first["original_bytes"]),
            *[""] * 3,
            _format_figure(first, "original_perplexity"),
            "",
        ),
    ]
    for name, report in zip(names, reports, strict=True):
        figures = (_format_figure(report, key) for key in ("kl_divergence", "top1_agreement", "quantized_perplexity"))
        layer_count = report["layers_with_quantized_activations"]
        activations = f"rounded in {layer_count} layers" if layer_count else ""
        rows.append(
            (name, decimal(report["quantized_bytes"]), f"{report['bits_per_weight']:.2f}", *figures, activations)
        )
    print_table([*rows, ()])
    print(f"{first['tokens']} tokens; each figure is a mean with its standard error")


def _format_figure(report: dict[str, Any], key: str) -> str:
    format_spec, error = _FIGURES[key][1], report[key]["standard_error"]
    suffix = "" if error is None else f" +- {error:{format_spec.replace('.4g', '.2g')}}"
    return f"{report[key]['mean']:{format_spec}}{suffix}"
