"""Writes what `bench` measured as JSON, or draws it as one HTML page."""

import json
from collections.abc import Iterator

from encircle.files import replacing
from encircle.report import bench_report as words
from encircle.report.facts import Facts
from encircle.report.html_page import Markup, bars, document, section, side_by_side, table, tag
from encircle.report.publishing import ReportPaths, listed
from encircle.report.summary import size


def write_reports(report: Facts, paths: ReportPaths) -> None:
    for path in listed(paths):
        written = _page(report) if path.suffix.lower() == ".html" else json.dumps(report, indent=2) + "\n"
        with replacing(path) as file:
            file.write(written.encode(errors="backslashreplace"))


def _page(report: Facts) -> str:
    machine = tag("p", f"{words.machine_text(report)} {words.CAVEAT}", class_="quiet")
    return document("encircle bench", machine, *_sections(report))


def _sections(report: Facts) -> Iterator[Markup]:
    headings, *cells = words.table_of(report["rows"])
    yield section("Files", table(headings, cells))
    if report["notes"]:
        yield section("Notes", tag("ul", *(tag("li", note) for note in report["notes"])))
    rows = {f"{number}. {words.title_of(row)}": row for number, row in enumerate(report["rows"], 1)}
    yield section("Latency", bars({title: row["latency"]["best"] for title, row in rows.items()}, words.duration))
    peaks = {title: row["peak_bytes"] for title, row in rows.items() if row["peak_bytes"] is not None}
    yield side_by_side(
        section("Peak memory", bars(peaks, size)),
        section("Size", bars({title: row["file_bytes"] for title, row in rows.items()}, size)),
    )
    for row in report["rows"]:
        if row["operators"]:
            yield section(
                f"Time by operator in {words.title_of(row)}",
                tag("p", f"{words.sum_text(row)}. The times come from {row['method']}."),
                bars(words.seconds_by(row, "operator"), words.duration),
                table(("Node", "Time", "Share", "Operators"), words.nodes_of(row)),
            )
