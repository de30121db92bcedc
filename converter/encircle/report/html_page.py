"""Renders a report as one HTML page that loads nothing and runs nothing."""

import html
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from encircle.errors import one_line
from encircle.report import summary
from encircle.report.facts import Facts

_WIDTH, _HEIGHT = 920, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 908, 12, 196
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -8, 1
_BEST_SQNR = 80
_MOST_DOTS = 2000
_QUARTERS = (0, 0.25, 0.5, 0.75, 1)
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_OPEN_ROWS = 12


class Markup(str):
    """Finished HTML. Every other string is escaped, so that no name from a model becomes markup."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Return an HTML element. In an attribute's name `_` stands for `-`, and is dropped at the end."""
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{written}>{''.join(map(_escaped, children))}</{name}>")


def _escaped(content: object) -> str:
    return content if isinstance(content, Markup) else html.escape(one_line(str(content)))


def plot(verification: Facts) -> Markup:
    """Draw the difference along the model as SVG, with a dot for each layer."""
    layers = verification["layers"]
    if verification["quantized"]:
        levels = [_sqnr_level(layer["snr_db"]) for layer in layers]
        ticks = {_sqnr_level(sqnr): f"{sqnr} dB" for sqnr in range(0, _BEST_SQNR + 1, 20)}
        limit = _sqnr_level(verification["limit"])
    else:
        levels = [_error_level(layer["error"]) for layer in layers]
        ticks = {_error_level(10.0**power): f"1e{power}" for power in range(_LOWEST_EXPONENT, 1, 2)}
        limit = _error_level(verification["limit"])
    step = (_RIGHT - _LEFT) / len(layers)
    points = [(round(_LEFT + step * (position + 0.5), 1), _y(level)) for position, level in enumerate(levels)]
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


def memory_plot(steps: Sequence[Facts], peak: Facts) -> Markup:
    """Draw the live memory along the model as SVG, with a step for each operator."""
    top = max(peak["bytes"], 1)
    width = (_RIGHT - _LEFT) / len(steps)
    corners, dots = [], []
    for position, step in enumerate(steps):
        left, y = _LEFT + width * position, _y(step["bytes"] / top)
        corners += [f"{left:.1f},{y}", f"{left + width:.1f},{y}"]
        title = tag("title", f"{step['node']}, as {step['operator']}: {step['bytes']:,} bytes")
        if step is peak:
            dots.append(tag("circle", title, cx=round(left + width / 2, 1), cy=y, r=6, class_="marked"))
        elif len(steps) <= _MOST_DOTS:
            dots.append(tag("circle", title, cx=round(left + width / 2, 1), cy=y, r=2.5))
    return tag(
        "svg",
        *(_rule(level, f"{top * level / 1000:,.{0 if top >= 10_000 else 2}f} kB", "grid") for level in _QUARTERS),
        tag("polyline", points=" ".join(corners)),
        *dots,
        tag(
            "text",
            f"{summary.counted(len(steps), 'operator')}, in the order in which they run",
            x=_LEFT,
            y=_BOTTOM + 24,
        ),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label="The bytes of the tensors that are live at each operator",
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
    """Return an error's height in the plot, from 0 to 1. None stands for a wrong shape or a NaN."""
    exponent = _HIGHEST_EXPONENT if error is None else math.log10(max(error, 10.0**_LOWEST_EXPONENT))
    return (exponent - _LOWEST_EXPONENT) / (_HIGHEST_EXPONENT - _LOWEST_EXPONENT)


def _sqnr_level(sqnr: float | None) -> float:
    return 1 if sqnr is None else sqnr / _BEST_SQNR


def _y(level: float) -> float:
    return round(_BOTTOM - min(max(level, 0), 1) * (_BOTTOM - _TOP), 1)


def page(report: Facts) -> str:
    title = f"{Path(report['source']['path'] or 'ONNX model').name} → {Path(report['result']['path']).name}"
    return document(title, _subtitle(report), _figures(report), *_sections(report))


def document(title: str, *content: Markup) -> str:
    style = Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))
    head = tag("head", Markup(_HEAD), tag("title", title), tag("style", style))
    body = tag("body", tag("h1", title), *content)
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _subtitle(report: Facts) -> Markup:
    parts = [f"encircle {report['encircle_version']}", f"opset {report['source']['opset']}"]
    parts += [f"{key} {report[key]}" for key in ("target", "route") if report[key]]
    return tag("p", " · ".join(parts), class_="quiet")


def _figures(report: Facts) -> Markup:
    source, result, verification = report["source"], report["result"], report["verification"]
    outcome = summary.outcome(verification) if verification else "not run"
    figures = {
        "operators": f"{sum(source['operators'].values()):,} → {sum(result['operators'].values()):,}",
        "transposes": f"{result['operators'].get('TRANSPOSE', 0):,}",
        "file": summary.size(result["file_bytes"]),
        "time": f"{sum(report['stages'].values()):.2f} s",
    }
    if arena := result.get("arena_bytes"):
        figures["arena"] = summary.size(arena)
    cards = [tag("div", tag("b", figure), label) for label, figure in figures.items()]
    shown = "not possible" if verification and not verification.get("verifiable", True) else outcome
    return tag("div", tag("div", tag("b", shown), "verification", class_=outcome), *cards, class_="figures")


def _sections(report: Facts) -> Iterator[Markup]:
    source, result = report["source"], report["result"]
    warnings = report.get("warnings", [])
    for title, notes in (("Warnings", warnings), ("Notes", [each for each in report["notes"] if each not in warnings])):
        if notes:
            yield section(title, tag("ul", *(tag("li", note) for note in notes)))
    for part in summary.parts(report):
        of_signature = part["name"] and f" of signature {part['name']}"
        if part["verification"]:
            yield section(f"Verification{of_signature}", *_verification(part["verification"]))
        tensors = [
            (side, tag("code", tensor["name"]), tensor["type"], summary.shape(tensor["shape"]), summary.scale(tensor))
            for side in ("input", "output")
            for tensor in part[f"{side}s"]
        ]
        yield section(f"Inputs and outputs{of_signature}", table(("", "Name", "Type", "Shape", ""), tensors))
    if "live_memory" in result and (peak := summary.peak_of(result)):
        yield section("Live memory along the model", *_memory(result, peak))
    yield side_by_side(
        section("Operators before", bars(source["operators"], "{:,}".format)),
        section("Operators after", bars(result["operators"], "{:,}".format)),
    )
    if report["transposes"]:
        rows = [
            (entry["node"], summary.shape(entry["shape"]), summary.shape(entry["permutation"]), entry["reason"])
            for entry in report["transposes"]
        ]
        yield section("Transposes left", table(("At", "Shape", "Order", "Why"), rows))
    totals = {"in the source": source["weight_bytes"], "in the result": result["weight_bytes"]}
    yield side_by_side(
        section("Weights", bars(totals, summary.size), _largest_weights(source["largest_weights"])),
        section("Stages", bars(report["stages"], "{:.3f} s".format)),
    )


def _verification(verification: Facts) -> Iterator[Markup]:
    verdict = summary.verdict(verification)
    yield tag("p", f"{verdict[0].upper()}{verdict[1:]}.")
    if verification["failure"]:
        yield tag("p", verification["failure"], class_="failure")
    outputs = [(tag("code", output["name"]), output["description"]) for output in verification["outputs"]]
    if outputs:
        yield table(("Output", "Against the source"), outputs)
    if verification["layers"]:
        measure = "SQNR" if verification["quantized"] else "Error, relative to the largest value,"
        yield tag("h3", f"{measure} along the model")
        yield plot(verification)
    if losses := verification["losses"]:
        rows = [(loss["node"], *map(summary.sqnr_text, (loss["snr_db_before"], loss["snr_db"]))) for loss in losses]
        yield table(("Layers that lose most", "Before", "After"), rows)


def _memory(result: Facts, peak: Facts) -> Iterator[Markup]:
    work = summary.counted(result["multiply_adds"], "multiply-add")
    yield tag("p", f"The peak is {peak['bytes']:,} bytes of tensors, at {peak['node']}. A run takes {work}.")
    yield memory_plot(result["live_memory"], peak)
    if savings := summary.arena_savings(result):
        yield tag("p", f"{savings}.")


def _largest_weights(weights: Sequence[Facts]) -> Markup:
    rows = [(tag("code", each["name"]), summary.shape(each["shape"]), summary.size(each["bytes"])) for each in weights]
    return table(("Largest in the source", "Shape", "Size"), rows) if rows else Markup()


def section(title: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), *content)


def side_by_side(*sections: Markup) -> Markup:
    return tag("div", *sections, class_="pair")


def table(headings: Iterable[str], rows: Sequence[Sequence[object]]) -> Markup:
    """Return a table whose rows beyond the first few are folded away."""
    head = tag("tr", *(tag("th", heading) for heading in headings))
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    shown = tag("table", head, *lines[:_OPEN_ROWS])
    if folded := lines[_OPEN_ROWS:]:
        return tag("div", shown, tag("details", tag("summary", f"{len(folded):,} more"), tag("table", head, *folded)))
    return shown


def bars(amounts: Mapping[str, float], worded: Callable[[float], str]) -> Markup:
    largest = max(amounts.values(), default=0) or 1
    cells = []
    for label, amount in amounts.items():
        bar = tag("i", style=f"width:{amount / largest:.1%}")
        cells += [tag("span", label), bar, tag("span", worded(amount), class_="amount")]
    return tag("div", *cells, class_="bars")
