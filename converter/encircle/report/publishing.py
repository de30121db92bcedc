"""Writes the files that --report asks for."""

import os
from collections.abc import Sequence
from pathlib import Path

from encircle.errors import (
    ConversionError,
    OptionError,
    OutputError,
    StrictError,
    VerificationError,
    first_few,
    is_warning,
)
from encircle.files import StrPath, replacing
from encircle.report.facts import Facts
from encircle.report.refusal_facts import of_error
from encircle.report.report import MismatchError, Report, WarnedError

ReportPaths = StrPath | Sequence[StrPath] | None


def check_reports(paths: ReportPaths) -> None:
    """Refuse, before any work, a report that cannot be written."""
    for path in listed(paths):
        if path.suffix.lower() not in (".json", ".html"):
            raise OptionError(f"--report {path}: the name must end in .json or .html")
        if not os.path.isdir(path.parent) or os.path.isdir(path):
            raise OutputError(f"cannot write {path}: it is a folder, or its folder does not exist")


def publish(content: Facts, paths: ReportPaths, *, strict: bool = False) -> Report:
    """Write the reports, and only then refuse if the verification failed, or if `strict` meets a warning."""
    error = _failure_of(content, strict)
    report = Report(content | {"error": of_error(error)} if error else content)
    for path in listed(paths):
        import json

        from encircle.report.html_page import page

        whole = report.to_dict()
        written = page(whole) if path.suffix.lower() == ".html" else json.dumps(whole, indent=2) + "\n"
        with replacing(path) as file:
            file.write(written.encode(errors="backslashreplace"))
    if isinstance(error, MismatchError | WarnedError):
        error.report = report
    if error:
        raise error
    return report


def refuse_warnings(notes: Sequence[str]) -> None:
    if warnings := list(filter(is_warning, notes)):
        raise StrictError(_complaint(warnings))


def _failure_of(content: Facts, strict: bool) -> ConversionError | None:
    if content["verification"] and (failure := content["verification"]["failure"]):
        return MismatchError(failure) if content["verification"].get("verifiable", True) else VerificationError(failure)
    return WarnedError(_complaint(content["warnings"])) if strict and content["warnings"] else None


def _complaint(warnings: Sequence[str]) -> str:
    return f"--strict allows no warning: {first_few(warnings, 1)}"


def listed(paths: ReportPaths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths or ()]
