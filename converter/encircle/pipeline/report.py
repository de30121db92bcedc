"""What a conversion or a verification did, as an object and as files."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from encircle.backends.flatbuffer.encode import schema_of
from encircle.errors import OptionError, OutputError, VerificationError
from encircle.files import StrPath, protect, replacing
from encircle.ir.graph import Graph
from encircle.onnx_tools.model import Model
from encircle.pipeline.reporting import facts, text
from encircle.pipeline.reporting.facts import Facts
from encircle.pipeline.reporting.transposes import explain_transposes
from encircle.pipeline.run import Run
from encircle.targets.target import Target
from encircle.version import __version__

FORMAT_VERSION = 1
ReportPaths = StrPath | Sequence[StrPath] | None


class Report:
    """What `convert` and `verify` return."""

    def __init__(self, content: Facts) -> None:
        self._content = {"format_version": FORMAT_VERSION, "encircle_version": __version__, **content}

    @property
    def output(self) -> Path:
        """The converted model."""
        return Path(self._content["result"]["path"])

    @property
    def notes(self) -> list[str]:
        """What the user should know, such as a type that is computed in a narrower one."""
        return list(self._content["notes"])

    def summary(self) -> str:
        """The lines that the command prints."""
        return text.summary(self._content)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report, as schemas/report.schema.json defines it."""
        return copy.deepcopy(self._content)

    def __repr__(self) -> str:
        return f"<encircle.Report of {self.output}>"


class MismatchError(VerificationError):
    """A verification that ran and failed. `report` has the figures."""

    report: Report


def check_reports(paths: ReportPaths, *kept: Path) -> None:
    """Refuse, before any work, a report that cannot be written or would take the place of one of `kept`."""
    for path in _listed(paths):
        if path.suffix.lower() not in (".json", ".html"):
            raise OptionError(f"--report {path}: the name must end in .json or .html")
        if not os.path.isdir(path.parent) or os.path.isdir(path):
            raise OutputError(f"cannot write {path}: it is a folder, or its folder does not exist")
        if os.path.realpath(path) in map(os.path.realpath, kept):
            raise OutputError(f"cannot write {path}: the report would take the place of a model")
        protect(kept, path)


def publish(content: Facts, paths: ReportPaths) -> Report:
    """Write the reports, and only then refuse if the verification failed."""
    report = Report(content)
    for path in _listed(paths):
        import json

        from encircle.pipeline.reporting.page import page

        whole = report.to_dict()
        written = page(whole) if path.suffix.lower() == ".html" else json.dumps(whole, indent=2) + "\n"
        with replacing(path) as file:
            file.write(written.encode())
    if content["verification"] and (failure := content["verification"]["failure"]):
        error = MismatchError(failure)
        error.report = report
        raise error
    return report


def _listed(paths: ReportPaths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths or ()]


def conclude(run: Run, model: Model, graph: Graph | None, written: Path, target: Target) -> Report:
    """Verify `written` if that is due, and write the reports, also when the verification fails."""
    options = run.options
    holds_graph = options.route == "direct" and not options.quantize
    if graph and (written.is_dir() or (holds_graph and not options.report)):
        result = facts.of_graph(graph, written)
    else:
        result = facts.of_file(written, schema_of(target))
    verification = None
    if (options.verify or options.route != "direct") and not written.is_dir():  # TensorFlow's files may be wrong
        from encircle.pipeline.verify import verify_draft

        verification = verify_draft(run, model, written, target)
    content = {
        "command": "convert",
        "target": target.name,
        "route": options.route,
        "source": facts.of_source(model),
        "result": {"path": str(run.output), **result},
        "stages": dict(run.stages),
        "transposes": explain_transposes(graph) if graph and options.route == "direct" else None,
        "notes": list(run.notes),
        "verification": verification,
    }
    return publish(content, options.report)
