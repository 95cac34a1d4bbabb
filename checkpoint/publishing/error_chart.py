"""Draws the error of each layer as an SVG chart, with a line for each kind of projection."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from html import escape

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 920, 340, 52, 24, 14, 44  # The chart's size and margins, in pixels.
# Above this layer count, adjacent layers are merged into one point to bound the page size.
_MAX_POINT_COUNT = 200
_MAX_LABEL_COUNT = 12
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#8c6bb1", "#a6761d", "#66a61e", "#888888"),
)
_LAYER_NAME = re.compile(r"(.*?\.[0-9]+)\.(.+)")

# Maps a projection kind and an x-axis index to the maximum error and the name of its tensor.
_Series = dict[str, dict[int, tuple[float, str]]]


def render_error_chart(errors: Mapping[str, float]) -> str:
    """`errors` is in model order."""
    labels, series = _build_series(errors)
    tick_step = _round_tick_step(max(errors.values()) / 4)
    axis_max = tick_step * (math.floor(max(errors.values()) / tick_step) + 1)

    def compute_x_pixel(index: int) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (index + 0.5) / len(labels), 1)

    def compute_y_pixel(error: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * error / axis_max, 1)

    def iter_svg_elements() -> Iterator[str]:
        for level in (tick_step * tick_index for tick_index in range(round(axis_max / tick_step) + 1)):
            y_pixel = compute_y_pixel(level)
            yield f'<line class="grid" x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y_pixel}" y2="{y_pixel}"/>'
            yield f'<text x="{_LEFT - 8}" y="{y_pixel + 4}" text-anchor="end">{100 * level:.3g}%</text>'
        for index in range(0, len(labels), math.ceil(len(labels) / _MAX_LABEL_COUNT)):
            x_pixel, y_pixel = compute_x_pixel(index), compute_y_pixel(0) + 18
            yield f'<text x="{x_pixel}" y="{y_pixel}" text-anchor="middle">{escape(labels[index])}</text>'
        yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">layer</text>'
        for colour, points in zip(_COLOURS, series.values(), strict=False):
            line = " ".join(
                f"{compute_x_pixel(index)},{compute_y_pixel(error)}" for index, (error, _) in sorted(points.items())
            )
            yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
            for index, (error, name) in points.items():
                tooltip = f"<title>{escape(name)}: {error:.2%}</title>"
                x_pixel, y_pixel = compute_x_pixel(index), compute_y_pixel(error)
                yield f'<circle cx="{x_pixel}" cy="{y_pixel}" r="3" fill="{colour}">{tooltip}</circle>'

    legend_items = (
        f'<li><span style="background:{colour}"></span>{escape(kind)}</li>'
        for colour, kind in zip(_COLOURS, series, strict=False)
    )
    elements = "".join(iter_svg_elements())
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error by layer">{elements}</svg>'
        f'<ul class="legend">{"".join(legend_items)}</ul>'
    )


def _build_series(errors: Mapping[str, float]) -> tuple[list[str], _Series]:
    parts = {name: _split_tensor_name(name) for name in errors}
    layers = {layer: index for index, layer in enumerate(dict.fromkeys(layer for layer, _ in parts.values()))}
    kinds = list(dict.fromkeys(kind for _, kind in parts.values()))
    named_kinds = set(kinds if len(kinds) <= len(_COLOURS) else kinds[: len(_COLOURS) - 1])
    layers_per_point = math.ceil(len(layers) / _MAX_POINT_COUNT)
    series: _Series = defaultdict(dict)
    for name, (layer, kind) in parts.items():
        points, index = series[kind if kind in named_kinds else "others"], layers[layer] // layers_per_point
        points[index] = max(points.get(index, (0.0, "")), (errors[name], name))
    return _shorten_labels(list(layers))[::layers_per_point], series


def _split_tensor_name(name: str) -> tuple[str, str]:
    module = name.removesuffix(".weight")
    match = _LAYER_NAME.fullmatch(module)
    if not match:
        return module, "others"
    leaf = match[2].rpartition(".")[2]
    # The leaf name `dense` is ambiguous without its parent.
    return match[1], f"experts: {leaf}" if "experts." in match[2] else match[2] if leaf == "dense" else leaf


def _shorten_labels(layers: list[str]) -> list[str]:
    """Removes the name components that all layers have in common."""
    paths = [layer.split(".") for layer in layers]
    common = set.intersection(*(set(path[:-1]) for path in paths))
    return [".".join([*(part for part in path[:-1] if part not in common), path[-1]])[-12:] for path in paths]


def _round_tick_step(min_step: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(min_step, 1e-9)))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= min_step)
