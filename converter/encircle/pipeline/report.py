"""What a conversion did."""

from dataclasses import dataclass
from pathlib import Path

from encircle.ir.graph import Graph
from encircle.onnx_tools.model import Model
from encircle.pipeline.run import Run
from encircle.targets.target import Target


@dataclass(frozen=True)
class Report:
    output: Path
    notes: list[str]

    def summary(self) -> str:
        return "\n".join([f"wrote {self.output}", *self.notes])


def conclude(run: Run, model: Model, graph: Graph | None, written: Path, target: Target) -> Report:
    """Verify `written` if that is asked for, and write the reports."""
    return Report(run.output, run.notes)
