"""Defines what `bench` returns, and words it as a table."""

import copy
import os
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from encircle.errors import one_line
from encircle.report.facts import Facts
from encircle.report.summary import counted, size, sqnr_text
from encircle.version import __version__

FORMAT_VERSION = 1
CAVEAT = "A phone or a board differs, in its ratios too: measure there before you decide."
_NODES_SHOWN, _KINDS_SHOWN = 8, 6


class Benchmark:
    """What `bench` returns."""

    inconclusive = None
    """A benchmark judges nothing, so no figure changes the command's exit code."""

    def __init__(self, content: Facts) -> None:
        self._content = {"format_version": FORMAT_VERSION, "encircle_version": __version__, "command": "bench"}
        self._content |= content

    def summary(self) -> str:
        """Return the lines that the command prints."""
        return "\n".join(map(one_line, _lines(self._content)))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON report, as docs/pipelines.md describes it."""
        return copy.deepcopy(self._content)


def this_machine() -> Facts:
    processor = platform.processor()
    if (described := Path("/proc/cpuinfo")).exists():
        fields = (line.partition(":") for line in described.read_text(errors="replace").splitlines())
        processor = next((value.strip() for key, _, value in fields if key.strip() == "model name"), processor)
    return {
        "processor": processor or platform.machine(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "litert": version("ai-edge-litert"),
        "onnxruntime": version("onnxruntime"),
    }


def machine_text(report: Facts) -> str:
    machine = report["machine"]
    hardware = f"{machine['processor']} ({counted(machine['cores'] or 1, 'core')}, {machine['system']})"
    runtimes = f"LiteRT {machine['litert']} and onnxruntime {machine['onnxruntime']}"
    return f"Measured on {hardware} with {counted(report['threads'], 'thread')}, {runtimes}."


def title_of(row: Facts) -> str:
    return f"{row['path']} ({row['signature']})" if row["signature"] else str(row["path"])


def duration(seconds: float) -> str:
    return f"{seconds * 1000:,.{1 if seconds >= 0.1 else 2 if seconds >= 0.001 else 3}f} ms"


def table_of(rows: Sequence[Facts]) -> list[list[str]]:
    """Return the headings, and the cells of each row."""
    table = [["File", "Best", "Median", "Peak memory", "Size", "Runtime", "Outputs keep"]]
    for row in rows:
        times = [duration(row["latency"][key]) for key in ("best", "median")]
        peak = "-" if row["peak_bytes"] is None else size(row["peak_bytes"])
        table.append([title_of(row), *times, peak, size(row["file_bytes"]), row["runtime"], _kept(row["outputs"])])
    return table if any(row["outputs"] for row in rows) else [cells[:-1] for cells in table]


def _kept(verification: Facts | None) -> str:
    """Word the SQNR of the part of the outputs that keeps least."""
    if not verification:
        return ""
    figures: dict[str, float | None] = {}
    for output in verification["outputs"]:
        figures |= {output["name"]: output["snr_db"], **output.get("parts", {})}
    finite = {label: sqnr for label, sqnr in figures.items() if sqnr is not None}
    worst = min(finite, key=finite.__getitem__, default=None)
    words = [sqnr_text(finite.get(worst or ""))] if figures else []
    if worst is not None and len(figures) > 1 and verification["quantized"]:
        words.append(f"in '{worst}'")
    if verification["inconclusive"] or not verification["passed"]:
        words.append("(inconclusive)" if verification["passed"] else "(fails)")
    return " ".join(words)


def seconds_by(row: Facts, key: str) -> dict[str, float]:
    """Return the time of each `node` or of each kind of `operator`, the longest first."""
    totals: dict[str, float] = {}
    for operator in row["operators"]:
        totals[operator[key]] = totals.get(operator[key], 0) + operator["seconds"]
    return {name: totals[name] for name in sorted(totals, key=totals.__getitem__, reverse=True) if totals[name]}


def nodes_of(row: Facts) -> list[list[str]]:
    """Return the name, the time, the share and the operators of each node, the slowest first."""
    kinds: dict[str, dict[str, None]] = {}
    for operator in row["operators"]:
        kinds.setdefault(operator["node"], {})[operator["operator"]] = None
    totals = seconds_by(row, "node")
    whole = sum(totals.values())
    return [[name, duration(each), f"{each / whole:.1%}", ", ".join(kinds[name])] for name, each in totals.items()]


def sum_text(row: Facts) -> str:
    whole, best = sum(operator["seconds"] for operator in row["operators"]), row["latency"]["best"]
    text = f"{counted(len(row['operators']), 'operator')} take {duration(whole)}"
    if row["profiled_elsewhere"]:
        return f"{text} with LiteRT on the CPU, which stands in for {row['runtime']}"
    return f"{text}, {whole / best:.0%} of its best run" if best else text


def _lines(report: Facts) -> Iterator[str]:
    yield from _aligned(table_of(report["rows"]), numbers=range(1, 5))
    for row in report["rows"]:
        if row["operators"]:
            kinds = seconds_by(row, "operator")
            shares = [f"{kind} {each / sum(kinds.values()):.0%}" for kind, each in kinds.items()]
            yield from ("", f"{title_of(row)}: {sum_text(row)}", f"  {', '.join(shares[:_KINDS_SHOWN])}".rstrip())
            yield from (f"  {line}" for line in _aligned(nodes_of(row)[:_NODES_SHOWN], numbers=range(1, 3)))
    yield ""
    methods = dict.fromkeys(row["method"] for row in report["rows"] if row["method"])
    yield from (f"Times by operator come from {method}." for method in methods)
    yield from (machine_text(report), CAVEAT)
    yield from (f"note: {note}" for note in report["notes"])


def _aligned(table: Sequence[Sequence[str]], numbers: range) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        padded = (cell.rjust(widths[at]) if at in numbers else cell.ljust(widths[at]) for at, cell in enumerate(cells))
        yield "  ".join(padded).rstrip()
