"""A report as one HTML page that loads nothing and runs nothing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from encircle.report import text
from encircle.report.facts import Facts
from encircle.report.markup import Markup, tag
from encircle.report.plot import plot

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_OPEN_ROWS = 12


def page(report: Facts) -> str:
    style = Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))
    title = f"{Path(report['source']['path'] or 'ONNX model').name} → {Path(report['result']['path']).name}"
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    body = tag("body", tag("h1", title), _setting(report), _figures(report), *_sections(report))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _setting(report: Facts) -> Markup:
    parts = [f"encircle {report['encircle_version']}", f"opset {report['source']['opset']}"]
    parts += [f"{key} {report[key]}" for key in ("target", "route") if report[key]]
    return tag("p", " · ".join(parts), class_="quiet")


def _figures(report: Facts) -> Markup:
    source, result, verification = report["source"], report["result"], report["verification"]
    outcome = text.outcome(verification) if verification else "not run"
    figures = {
        "operators": f"{sum(source['operators'].values()):,} → {sum(result['operators'].values()):,}",
        "transposes": f"{result['operators'].get('TRANSPOSE', 0):,}",
        "file": text.size(result["file_bytes"]),
        "time": f"{sum(report['stages'].values()):.2f} s",
    }
    cards = [tag("div", tag("b", figure), label) for label, figure in figures.items()]
    shown = "not possible" if verification and not verification.get("verifiable", True) else outcome
    return tag("div", tag("div", tag("b", shown), "verification", class_=outcome), *cards, class_="figures")


def _sections(report: Facts) -> Iterator[Markup]:
    source, result = report["source"], report["result"]
    if report["notes"]:
        yield _section("Notes", tag("ul", *(tag("li", note) for note in report["notes"])))
    for part in text.parts(report):
        of_signature = part["name"] and f" of signature {part['name']}"
        if part["verification"]:
            yield _section(f"Verification{of_signature}", *_verification(part["verification"]))
        tensors = [
            (side, tag("code", tensor["name"]), tensor["type"], text.shape(tensor["shape"]), text.scale(tensor))
            for side in ("input", "output")
            for tensor in part[f"{side}s"]
        ]
        yield _section(f"Inputs and outputs{of_signature}", _table(("", "Name", "Type", "Shape", ""), tensors))
    yield _side_by_side(
        _section("Operators before", _bars(source["operators"], "{:,}".format)),
        _section("Operators after", _bars(result["operators"], "{:,}".format)),
    )
    if report["transposes"]:
        rows = [
            (entry["node"], text.shape(entry["shape"]), text.shape(entry["permutation"]), entry["reason"])
            for entry in report["transposes"]
        ]
        yield _section("Transposes left", _table(("At", "Shape", "Order", "Why"), rows))
    totals = {"in the source": source["weight_bytes"], "in the result": result["weight_bytes"]}
    yield _side_by_side(
        _section("Weights", _bars(totals, text.size), _largest_weights(source["largest_weights"])),
        _section("Stages", _bars(report["stages"], "{:.3f} s".format)),
    )


def _verification(verification: Facts) -> Iterator[Markup]:
    verdict = text.verdict(verification)
    yield tag("p", f"{verdict[0].upper()}{verdict[1:]}.")
    if verification["failure"]:
        yield tag("p", verification["failure"], class_="failure")
    outputs = [(tag("code", output["name"]), output["description"]) for output in verification["outputs"]]
    if outputs:
        yield _table(("Output", "Against the source"), outputs)
    if verification["layers"]:
        measure = "Signal-to-noise" if verification["quantized"] else "Error, relative to the largest value,"
        yield tag("h3", f"{measure} along the model")
        yield plot(verification)
    if losses := verification["losses"]:
        rows = [(loss["node"], text.decibels(loss["snr_db_before"]), text.decibels(loss["snr_db"])) for loss in losses]
        yield _table(("Layers that lose most", "Before", "After"), rows)


def _largest_weights(weights: Sequence[Facts]) -> Markup:
    rows = [(tag("code", each["name"]), text.shape(each["shape"]), text.size(each["bytes"])) for each in weights]
    return _table(("Largest in the source", "Shape", "Size"), rows) if rows else Markup()


def _section(title: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), *content)


def _side_by_side(*sections: Markup) -> Markup:
    return tag("div", *sections, class_="pair")


def _table(headings: Iterable[str], rows: Sequence[Sequence[object]]) -> Markup:
    """The rows beyond the first few are folded away."""
    head = tag("tr", *(tag("th", heading) for heading in headings))
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    shown = tag("table", head, *lines[:_OPEN_ROWS])
    if folded := lines[_OPEN_ROWS:]:
        return tag("div", shown, tag("details", tag("summary", f"{len(folded):,} more"), tag("table", head, *folded)))
    return shown


def _bars(amounts: Mapping[str, float], worded: Callable[[float], str]) -> Markup:
    largest = max(amounts.values(), default=0) or 1
    cells = []
    for label, amount in amounts.items():
        bar = tag("i", style=f"width:{amount / largest:.1%}")
        cells += [tag("span", label), bar, tag("span", worded(amount), class_="amount")]
    return tag("div", *cells, class_="bars")
