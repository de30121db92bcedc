"""From an ONNX model to a graph that a backend can write: the lowering, then the stages of `passes.py`."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from encircle.driver.pass_table import STAGES, Pass, quantizing
from encircle.driver.run import Run
from encircle.errors import UnsupportedError
from encircle.files import claim, replacing, starting_with
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.model import Model
from encircle.ir.graph import Graph
from encircle.options import Options
from encircle.targets.fit.delegation import worth_unrolling
from encircle.targets.fit.optional_delegate import has_data_dependent_sizes, overflows_int32
from encircle.targets.spec.target import Target


def build_graph(run: Run, model: Model, target: Target) -> Graph:
    with run.stage("lower"):
        graph = _lowered(model, run.options, target)
    run_stages(run, model, graph, target)
    return graph


def run_stages(run: Run, model: Model, graph: Graph, target: Target) -> None:
    options = run.options
    if options.route != "direct":  # TensorFlow's converter would undo the cures for a delegate.
        target = replace(target, delegate=None)
    if options.int32 and not (target.delegate and overflows_int32(graph)):
        target = target.without_int64()
    stages = STAGES | {"quantize": partial(quantizing, model=model)}
    for number, (stage, passes) in enumerate(stages.items(), 1):
        if stage == "fit" and target.delegate and has_data_dependent_sizes(graph):
            target = replace(target, delegate=None)
        with run.stage(stage):
            for each in passes(options, target):
                run_pass(each, graph)
        if options.save_intermediate and options.route == "direct" and stage != "check":
            _keep_text(run, graph, f"{number}-{stage}")
    for note in graph.notes:
        run.note(note)


def _lowered(model: Model, options: Options, target: Target) -> Graph:
    """Only the lowering knows the trip counts, so a model with loops to unroll for a delegate is lowered twice."""
    unrolled, lowering = options.unrolled, partial(lower, model, fuse_lstm=options.fuse_lstm, float32=options.float32)
    graph = lowering(unrolled)
    if more := worth_unrolling(graph, target) - unrolled:
        with suppress(UnsupportedError):
            return lowering(unrolled | more)
    return graph


def run_pass(each: Pass, graph: Graph) -> None:
    """The tests wrap this function, to run the IR's checker after every pass."""
    each.run(graph)


def _keep_text(run: Run, graph: Graph, label: str) -> None:
    from encircle.ir.printer import text_of

    path = run.output.with_name(f"{run.output.name}.{label}.txt")
    claim(path, "the printed graph", starting_with(rb"graph\((%0|\):)"))
    with replacing(path) as file:
        file.write(text_of(graph).encode())
