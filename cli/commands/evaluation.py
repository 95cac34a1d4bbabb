"""The evaluate command."""

import sys
from typing import Annotated, Any

import typer

from quantmill.cli.commands.options import add_option_flags

_TEXT_HELP = "Texts or chats: a text, JSON, JSONL, CSV or Parquet file, a directory, or a Hub data set id."


def _build_option(metavar: str, help_text: str, default_help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help_text}  [default: {default_help}]")


@add_option_flags("device")
def run_evaluate_command(
    original: Annotated[str, typer.Argument(help="A model directory or a Hugging Face model id.")],
    quantized: Annotated[
        list[str], typer.Argument(help="Native or compressed-tensors models quantized from ORIGINAL.")
    ],
    text: Annotated[str | None, _build_option("FILE|DATASET", _TEXT_HELP, "built-in text")] = None,
    text_field: Annotated[
        str | None, _build_option("NAME", "The field with the text or chat, or PROMPT,COMPLETION.", "detected")
    ] = None,
    text_subset: Annotated[
        str | None, _build_option("NAME", "The subset (config) of the data set.", "the data set's default")
    ] = None,
    text_split: Annotated[
        str | None, _build_option("NAME", "The split of the data set.", "test, else validation, else train")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The maximum number of tokens to evaluate.")] = 16384,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 1 if a model's mean KL divergence is above X.")
    ] = None,
    *,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON, or an array of several.")] = False,
    **flag_values: Any,
) -> None:
    """Measure how far quantized models' predictions are from the original's."""
    from quantmill.checkpoint import evaluation
    from quantmill.cli.display import escaping, evaluation_reports, progress

    with progress.show_progress("evaluating") as update_progress:
        reports = evaluation.evaluate(
            original,
            quantized,
            text=text,
            text_field=text_field,
            text_subset=text_subset,
            text_split=text_split,
            max_tokens=max_tokens,
            max_kl=max_kl,
            progress=update_progress,
            **flag_values,
        )
    evaluation_reports.print_evaluations(quantized, reports, json)
    failures = [
        f"the KL divergence of {escaping.escape_string(name)} is {report['kl_divergence']['mean']:.6g}, "
        f"above --max-kl {max_kl:g}"
        for name, report in zip(quantized, reports, strict=True)
        if not report.get("passed", True)
    ]
    if failures:
        sys.exit("\n".join(failures))
