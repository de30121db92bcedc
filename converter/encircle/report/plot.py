"""The error along the model, as an SVG drawing."""

import math
from collections.abc import Sequence

from encircle.report.facts import Facts
from encircle.report.markup import Markup, tag

_WIDTH, _HEIGHT = 920, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 908, 12, 196
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -8, 1
_BEST_SNR = 80
_MOST_DOTS = 2000


def plot(verification: Facts) -> Markup:
    """A dot for each layer. Worse is higher for an error, and lower for signal-to-noise."""
    layers = verification["layers"]
    if verification["quantized"]:
        levels = [_snr_level(layer["snr_db"]) for layer in layers]
        ticks = {_snr_level(snr): f"{snr} dB" for snr in range(0, _BEST_SNR + 1, 20)}
        limit = _snr_level(verification["limit"])
    else:
        levels = [_error_level(layer["error"]) for layer in layers]
        ticks = {_error_level(10.0**power): f"1e{power}" for power in range(_LOWEST_EXPONENT, 1, 2)}
        limit = _error_level(verification["limit"])
    step = (_RIGHT - _LEFT) / len(layers)
    points = [(round(_LEFT + step * (place + 0.5), 1), _y(level)) for place, level in enumerate(levels)]
    return tag(
        "svg",
        *(_rule(level, label, "grid") for level, label in ticks.items()),
        _rule(limit, "", "limit"),
        tag("text", "limit", x=_LEFT + 4, y=_y(limit) - 5, class_="limit"),
        tag("polyline", points=" ".join(f"{x},{y}" for x, y in points)),
        *_dots(verification, points),
        tag("text", f"{len(layers):,} tensors, in the order of the ONNX graph", x=_LEFT, y=_BOTTOM + 24),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label="The difference from the source at each tensor",
    )


def _dots(verification: Facts, points: Sequence[tuple[float, float]]) -> list[Markup]:
    marked = {entry["tensor"] for entry in (verification["first_difference"], *verification["losses"]) if entry}
    dots = []
    for layer, (x, y) in zip(verification["layers"], points, strict=True):
        title = tag("title", f"{layer['node']}: {layer['description']}")
        if layer["tensor"] in marked:
            dots.append(tag("circle", title, cx=x, cy=y, r=6, class_="marked"))
        elif len(points) <= _MOST_DOTS:
            dots.append(tag("circle", title, cx=x, cy=y, r=2.5))
    return dots


def _rule(level: float, label: str, kind: str) -> Markup:
    line = tag("line", x1=_LEFT, x2=_RIGHT, y1=_y(level), y2=_y(level), class_=kind)
    return tag("g", line, tag("text", label, x=_LEFT - 8, y=_y(level) + 4, text_anchor="end"))


def _error_level(error: float | None) -> float:
    """An error without a figure is one of shape, or a NaN."""
    exponent = _HIGHEST_EXPONENT if error is None else math.log10(max(error, 10.0**_LOWEST_EXPONENT))
    return (exponent - _LOWEST_EXPONENT) / (_HIGHEST_EXPONENT - _LOWEST_EXPONENT)


def _snr_level(snr: float | None) -> float:
    return 1 if snr is None else snr / _BEST_SNR


def _y(level: float) -> float:
    return round(_BOTTOM - min(max(level, 0), 1) * (_BOTTOM - _TOP), 1)
