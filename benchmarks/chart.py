"""Plots saved results of the `presets` suite: `python -m benchmarks.chart .bench/presets.json OUTPUT.svg`."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot


def main(results_path, output_path):
    preset_results = json.loads(Path(results_path).read_text())
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 4), sharex=True, sharey=True, layout="constrained")
    for plot, operation in zip(axes, ("quantize", "dequantize"), strict=True):
        results = [result for result in preset_results if result["case"].startswith(operation)]
        for offset, label, colour, times in (
            (-0.2, "quantmill", "#1f6fb2", [result["seconds"] for result in results]),
            (0.2, "fastest baseline", "#b8b8b8", [min(result["baselines"].values()) for result in results]),
        ):
            speeds = [result["limits"]["copy"] / seconds for result, seconds in zip(results, times, strict=True)]
            bars = plot.barh([index + offset for index in range(len(results))], speeds, 0.4, label=label, color=colour)
            plot.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        plot.axvline(1, color="black", linewidth=0.6, linestyle=":")
        plot.set_yticks(range(len(results)), [result["case"].split("`")[1] for result in results])
        plot.set(title=operation, xlabel="speed, where copying the bf16 weight is 1")
        plot.margins(x=0.1)
        plot.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(output_path, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
