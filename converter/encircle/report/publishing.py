"""Writes the files that --report asks for."""

import os
from collections.abc import Sequence
from pathlib import Path

from encircle.errors import OptionError, OutputError, VerificationError
from encircle.files import StrPath, replacing
from encircle.report.facts import Facts
from encircle.report.report import MismatchError, Report

ReportPaths = StrPath | Sequence[StrPath] | None


def check_reports(paths: ReportPaths) -> None:
    """Refuse, before any work, a report that cannot be written."""
    for path in _listed(paths):
        if path.suffix.lower() not in (".json", ".html"):
            raise OptionError(f"--report {path}: the name must end in .json or .html")
        if not os.path.isdir(path.parent) or os.path.isdir(path):
            raise OutputError(f"cannot write {path}: it is a folder, or its folder does not exist")


def publish(content: Facts, paths: ReportPaths) -> Report:
    """Write the reports, and only then refuse if the verification failed."""
    report = Report(content)
    for path in _listed(paths):
        import json

        from encircle.report.html_page import page

        whole = report.to_dict()
        written = page(whole) if path.suffix.lower() == ".html" else json.dumps(whole, indent=2) + "\n"
        with replacing(path) as file:
            file.write(written.encode(errors="backslashreplace"))
    if content["verification"] and (failure := content["verification"]["failure"]):
        if not content["verification"].get("verifiable", True):
            raise VerificationError(failure)
        error = MismatchError(failure)
        error.report = report
        raise error
    return report


def _listed(paths: ReportPaths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths or ()]
