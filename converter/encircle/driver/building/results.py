"""Defines what `build` returns, and its closing table."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from encircle.errors import ConversionError, first_few, one_line
from encircle.report.header import HEADER
from encircle.report.refusal_facts import of_refusal

_HEADINGS = ("output", "target", "file", "bytes", "result")
_NUMBERS = _HEADINGS.index("bytes")


@dataclass(frozen=True)
class Outcome:
    """Says what became of one output."""

    output: Path
    status: Literal["built", "up to date", "failed"]
    report: dict[str, Any]
    """It is the JSON report. An output that is up to date has that of its last conversion."""
    inconclusive: str | None = None
    seconds: float = 0.0

    @property
    def error(self) -> str | None:
        return self.report["error"]["message"] if self.status == "failed" else None


@dataclass(frozen=True)
class BuildReport:
    """What `build` returns."""

    outputs: dict[str, Outcome]

    @property
    def inconclusive(self) -> str | None:
        """Why the verification of an output showed neither that it is right nor that it is wrong, if that is so."""
        reasons = [f"output '{name}': {each.inconclusive}" for name, each in self.outputs.items() if each.inconclusive]
        return one_line("; ".join(reasons)) or None

    def summary(self) -> str:
        """Return the lines that the command prints: each output's notes or error, and then the table."""
        remarks = [f"{name}: {line}" for name, each in self.outputs.items() for line in _remarks(each)]
        rows = [_HEADINGS, *(tuple(map(one_line, _row(name, each))) for name, each in self.outputs.items())]
        return "\n".join([*map(one_line, remarks), *([""] if remarks else []), *_aligned(rows)])

    def to_dict(self) -> dict[str, Any]:
        """Return what `encircle build --json` prints."""
        outputs = {name: vars(each) | {"output": str(each.output)} for name, each in self.outputs.items()}
        error = self.refusal()
        return copy.deepcopy(
            {**(of_refusal("build", error) if error else HEADER), "command": "build", "outputs": outputs}
        )

    def refusal(self) -> "BuildError | None":
        """Return the error for a build in which an output failed. It has the cause and the code of the first."""
        failed = [name for name, outcome in self.outputs.items() if outcome.error]
        if not failed:
            return None
        first, *rest = failed
        hint = f"{first_few(rest)} failed too" if rest else ""
        error = BuildError(f"output '{first}': {self.outputs[first].error}", hint=hint)
        error.code, error.report = self.outputs[first].report["error"]["code"], self
        return error


class BuildError(ConversionError):
    """At least one output failed. `report` says what became of each."""

    report: BuildReport


def _remarks(outcome: Outcome) -> list[str]:
    if outcome.error:
        return [f"error: {outcome.error}"]
    notes, warnings = outcome.report["notes"], outcome.report["warnings"]
    return [f"warning: {note.removeprefix('warning: ')}" if note in warnings else f"note: {note}" for note in notes]


def _row(name: str, outcome: Outcome) -> tuple[str, ...]:
    if outcome.error:
        return name, "", str(outcome.output), "", outcome.status
    result = f"built in {outcome.seconds:.1f} s" if outcome.status == "built" else outcome.status
    if outcome.report["verification"]:
        result += ", verification inconclusive" if outcome.inconclusive else ", verified"
    return name, outcome.report["target"], str(outcome.output), f"{outcome.report['result']['file_bytes']:,}", result


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{'>' if index == _NUMBERS else '<'}{width}}}" for index, width in enumerate(widths))
    return [layout.format(*row).rstrip() for row in rows]
