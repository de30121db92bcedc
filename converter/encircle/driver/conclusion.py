"""The end of a conversion: its verification and its report."""

from pathlib import Path

from encircle.backends.flatbuffer.encode import schema_of
from encircle.driver.run import Run
from encircle.frontend.onnx.model import Model
from encircle.ir.graph import Graph
from encircle.ir.operators.network import SEQUENCE_LSTM
from encircle.report import facts
from encircle.report.explanations import explain_growth, explain_transposes
from encircle.report.publishing import publish
from encircle.report.report import Report
from encircle.targets.spec.target import Target

_RESET_NOTE = (
    "a fused LSTM keeps its state: call Reset() on tflite-micro, or reset_all_variables() on LiteRT, between runs"
)


def conclude(run: Run, model: Model, graph: Graph | None, written: Path, target: Target) -> Report:
    """Verify `written` if that is due, and write the reports, also when the verification fails."""
    options = run.options
    holds_graph = options.route == "direct"
    if graph and (written.is_dir() or (holds_graph and not options.report)):
        result = facts.of_graph(graph, written, schema_of(target))
    else:
        result = facts.of_file(written, schema_of(target))
    if written.is_file() and (growth := explain_growth(model, graph if holds_graph else None, result, target.name)):
        run.note(growth)
    if SEQUENCE_LSTM in result["operators"]:
        run.note(_RESET_NOTE)
    if (target.runtime == "micro" or target.vela) and written.is_file():
        from encircle.driver.device_facts import device_facts

        result |= device_facts(run, written, target)
    verification = None
    if (options.verify or options.route != "direct") and not written.is_dir():  # TensorFlow's files may be wrong
        from encircle.driver.verify import read_draft, verify_draft

        verification = verify_draft(run, model, read_draft(run, written, target))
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
