"""Formats the results as a summary, and as docs/architectures.md."""

from collections import Counter
from pathlib import Path

import transformers

from tests.checkpoint.sweep.cases import CASES
from tests.checkpoint.sweep.checks import MAX_UNQUANTIZED_FRACTION

DOCS_PATH = Path(__file__).parents[3] / "docs/architectures.md"
_GROUP_TITLES = {True: "Text-generating types", False: "Encoder, vision and speech types"}
_ROW_TITLES = {
    ("right", "transformers"): "right in transformers",
    ("right", "quantmill"): "right in quantmill's `load_model`",
    ("rejected", None): "rejected",
    ("wrong", None): "wrong",
    ("unbuildable", None): "not tested",
}
_INTRODUCTION = f"""\
# Architectures

Check whether quantmill supports a model before you quantize it:

```sh
quantmill quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-int8 --scheme int8 --dry-run
```

The tables list each `model_type` of `config.json` by its result with `--scheme int8` and default options. Each result
comes from a tiny random model in transformers {transformers.__version__.rpartition(".")[0]}, on a CPU.
`python -m tests.checkpoint.sweep --write-docs` generates this page.

| result | meaning |
|---|---|
| right | The output loads with no missing or unexpected weight. Its weights and logits agree with the source's. \
At most {MAX_UNQUANTIZED_FRACTION:.0%} of its linear weights stay unquantized. |
| rejected | The job fails with an error that names the model type or the tensors. |
| not tested | The test cannot build a tiny model of this type that runs, saves and reloads without quantization. |

Linear weights include experts and `Conv1D` layers. They exclude embeddings, output heads, and the vision and audio
towers and projectors of a text-generating model. Such a model is run on text alone where it allows that.
"""


def count_statuses(results, is_text_generating):
    return Counter(result.status for result in _select_group(results, is_text_generating).values())


def compute_right_fraction(counts):
    return counts["right"] / max(counts.total() - counts["unbuildable"], 1)


def format_summary(results):
    lines = []
    for is_text_generating, title in _GROUP_TITLES.items():
        if counts := count_statuses(results, is_text_generating):
            statuses = ", ".join(f"{counts[key]} {key}" for key in ("right", "rejected", "wrong", "unbuildable"))
            lines.append(f"{title}: {statuses}; {compute_right_fraction(counts):.1%} of the buildable ones are right")
    return "\n".join(lines)


def format_docs(results):
    lines = [_INTRODUCTION]
    for is_text_generating, title in _GROUP_TITLES.items():
        rows = {key: [] for key in _ROW_TITLES}
        for name, result in _select_group(results, is_text_generating).items():
            rows[result.status, result.runtime if result.status == "right" else None].append(CASES[name].model_type)
        lines += [f"## {title}", "", "| result | count | model types |", "|---|---|---|"]
        lines += [f"| {_ROW_TITLES[key]} | {len(types)} | {', '.join(types)} |" for key, types in rows.items() if types]
        lines.append("")
    return "\n".join(lines)


def _select_group(results, is_text_generating):
    return {name: result for name, result in results.items() if CASES[name].is_text_generating == is_text_generating}
