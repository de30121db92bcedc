"""Tries a plan on a copy of the graph, and tells the user what the chosen one keeps."""

from encircle.ir.copying import GraphCopy
from encircle.ir.dtypes import INT8
from encircle.ir.graph import Graph
from encircle.quantization.calibration.fake_quantization import insert_pairs
from encircle.quantization.calibration.job import Job, Plan
from encircle.quantization.calibration.sqnr import exact_outputs, noted_part, signal_to_noise
from encircle.quantization.kernels.float_notes import noise_note, range_note, ruin_note

_LEAST_DECIBELS = 10


def try_plan(graph: Graph, job: Job, plan: Plan, part: slice) -> dict[str, float]:
    """The decibels that each float output would keep. `graph` is still float, and is not changed."""
    exact, twin = exact_outputs(graph, job, part), GraphCopy(graph)
    insert_pairs(twin.graph, job, plan.on(twin))
    return signal_to_noise(twin.graph, job, exact, part)


def measure_noise(graph: Graph, job: Job) -> None:
    """This also shows that the integer kernels run."""
    job.figures = try_plan(graph, job, job.plan, noted_part(job))


def warn_of_joins(graph: Graph, job: Job) -> None:
    for op, dtype in job.plan.types.items():
        if op.kind == "CONCATENATION" and op.origin.op_type == "Concat":
            widths, parts = [job.seen[x].width for x in op.inputs], [x.name for x in op.inputs if x.name]
            if warning := range_note(op.origin.name or op.origin.output, parts, widths, 8 * dtype.itemsize):
                graph.notes[warning] = None


def note_noise(graph: Graph, job: Job) -> None:
    figures = job.figures
    if figures:
        graph.notes[noise_note(figures)] = None
    if ruined := {name: figure for name, figure in figures.items() if figure < _LEAST_DECIBELS}:
        graph.notes[ruin_note(ruined, is_int8=job.dtype == INT8)] = None
