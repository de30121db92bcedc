"""From an ONNX model to a graph that a backend can write: the lowering, then the stages of `passes.py`."""

from encircle.ir.graph import Graph
from encircle.lowering.driver import lower
from encircle.onnx_tools.model import Model
from encircle.pipeline.passes import STAGES, Pass
from encircle.pipeline.run import Run
from encircle.targets.target import Target


def build_graph(run: Run, model: Model, target: Target) -> Graph:
    options = run.options
    target = target.without_int64() if options.int32 else target
    with run.stage("lower"):
        graph = lower(model, options.unrolled)
    for stage, passes in STAGES.items():
        with run.stage(stage):
            for each in passes(options, target):
                run_pass(each, graph)
    for note in graph.notes:
        run.note(note)
    return graph


def run_pass(each: Pass, graph: Graph) -> None:
    """The tests wrap this function, to run the IR's checker after every pass."""
    each.run(graph)
