"""Defines the report of a conversion or a verification, which the public functions return."""

import copy
from pathlib import Path
from typing import Any

from encircle.errors import StrictError, VerificationError, one_line
from encircle.report import summary
from encircle.report.facts import Facts
from encircle.report.header import HEADER


class Report:
    """What `convert` and `verify` return."""

    def __init__(self, content: Facts) -> None:
        self._content = {**HEADER, **content}

    @property
    def output(self) -> Path:
        """The converted model."""
        return Path(self._content["result"]["path"])

    @property
    def notes(self) -> list[str]:
        """What the user should know, such as a type that is computed in a narrower one. Warnings are among it."""
        return list(self._content["notes"])

    @property
    def warnings(self) -> list[str]:
        """The notes on which `strict` fails."""
        return list(self._content["warnings"])

    @property
    def inconclusive(self) -> str | None:
        """Why the verification showed neither that the file is right nor that it is wrong, if that is so."""
        for part in summary.parts(self._content):
            if reason := part["verification"] and part["verification"]["inconclusive"]:
                return one_line(f"signature '{part['name']}': {reason}" if part["name"] else reason)
        return None

    def summary(self) -> str:
        """Return the lines that the command prints."""
        return summary.summary(self._content)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON report, as schemas/report.schema.json defines it."""
        return copy.deepcopy(self._content)

    def __repr__(self) -> str:
        return f"<encircle.Report of {self.output}>"


class MismatchError(VerificationError):
    """A verification that ran and failed. `report` has the figures."""

    report: Report


class WarnedError(StrictError):
    """A run that ended well but for its warnings. `report` has them."""

    report: Report
