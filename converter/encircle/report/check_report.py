"""Defines what `check` returns, and words it for the terminal."""

import copy
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any

from encircle.errors import ConversionError, StrictError, UnsupportedError, first_few, one_line
from encircle.report.facts import Facts
from encircle.report.header import HEADER
from encircle.report.refusal_facts import of_error

_EFFECTS = ("refused", "narrowed", "fallback", "warning")
_EXAMPLES = "the numbers are examples: give your own"


class CheckReport:
    """What `check` returns."""

    def __init__(self, targets: list[Facts], *, are_named: bool, strict: bool) -> None:
        self._targets, self._are_named = targets, are_named
        refusing = [each["name"] for each in targets if not each["converts"]]
        warning = [each["name"] for each in targets if any(problem["is_warning"] for problem in each["problems"])]
        failing = dict.fromkeys(refusing + warning if strict else refusing)
        self.error: ConversionError | None = None
        """Why the command fails, if a target that was named fails, or else every target."""
        if failing and (are_named or len(failing) == len(targets)):
            if refusing:
                self.error = UnsupportedError(f"the model is refused for {', '.join(refusing)}")
            else:
                self.error = StrictError(f"--strict allows no warning, but there are some for {', '.join(warning)}")

    @property
    def targets(self) -> dict[str, dict[str, Any]]:
        """The entries of the JSON report's `targets`, by name."""
        return {each["name"]: copy.deepcopy(each) for each in self._targets}

    def summary(self) -> str:
        """Return the lines that the command prints: the problems of the named targets, or else a table of all."""
        lines = [line for each in self._targets for line in _details(each)] if self._are_named else self._table()
        return "\n".join(map(one_line, lines))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON report, as schemas/report.schema.json defines it."""
        error = {"error": of_error(self.error)} if self.error else {}
        return {**HEADER, "command": "check", "targets": copy.deepcopy(self._targets), **error}

    def _table(self) -> list[str]:
        rows = [["target", *_EFFECTS, "verdict"]]
        for each in self._targets:
            counts = Counter(problem["effect"] for problem in each["problems"])
            rows.append([each["name"], *(str(counts[effect] or "-") for effect in _EFFECTS), _verdict(each)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        examples = [f"in the flags, {_EXAMPLES}"] if any(each["has_example_numbers"] for each in self._targets) else []
        return [*lines, "each column counts causes, which --target NAME lists", *examples]

    def __repr__(self) -> str:
        return f"<encircle.CheckReport for {', '.join(self.targets)}>"


def _verdict(target: Facts) -> str:
    if target["converts"]:
        return "converts"
    if target["converts_with_flags"]:
        return f"converts with {shlex.join(target['flags'])}"
    lasting = next((each for each in target["problems"] if each["effect"] == "refused" and not each["flags"]), None)
    return f"refused; not tried: {lasting['untried'][0]}" if lasting and lasting["untried"] else "refused"


def _details(target: Facts) -> Iterator[str]:
    has_verdict = target["converts"] or target["converts_with_flags"]
    yield f"{target['name']}: {_verdict(target) if has_verdict else 'refused'}"
    for problem in sorted(target["problems"], key=lambda problem: _EFFECTS.index(problem["effect"])):
        yield f"  {problem['effect']}: {problem['cause'].removeprefix('warning: ')}"
        if problem["nodes"]:
            yield f"    at {first_few(problem['nodes'])}"
        if problem["flags"]:
            yield f"    cure: {shlex.join(problem['flags'])}"
        yield from (f"    not tried: {hint}" for hint in problem["untried"])
    if not target["is_complete"]:
        yield "  a refusal without a cure may hide further problems"
    if target["has_example_numbers"]:
        yield f"  in the flags, {_EXAMPLES}"
