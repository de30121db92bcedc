"""Chooses the operators that become integer kernels."""

from collections.abc import Iterator

from encircle.analysis.masks import INFINITE
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS
from encircle.passes.patterns import is_weight, with_constant
from encircle.quantization.calibration.job import Job
from encircle.quantization.calibration.kept_in_float import delicate_nodes, is_layer
from encircle.quantization.calibration.observations import KEEPING_ALL
from encircle.quantization.kernels.availability import Offer
from encircle.quantization.kernels.qparams import SELECTIONS, reals
from encircle.quantization.kernels.weighted_layers import CHANNEL_AXES

_LARGEST_LOSS = 4
"""An input's scale may be this much coarser than its shifted and scaled values would need."""


def choose_operators(graph: Graph, job: Job) -> None:
    """Only in the main graph, since calibration does not see into loops and branches."""
    offer, delicate = Offer(job.target.for_graph(graph), job.dtype), delicate_nodes(graph.ops)
    scalers = _input_scalers(graph, job)
    chosen = {
        op: None
        for op in graph.ops
        if _can_be_integer(op, job)
        and offer.takes(op)
        and op.origin not in job.kept
        and op not in scalers
        and (op.origin not in delicate or is_layer(op))
    }
    for moves, neighbours in list(_groups_of_selections(chosen)):
        computing = [op for op in neighbours if op.outputs]
        if (
            computing
            and not any(map(_reads_table, moves))
            and not any(op in chosen or op.kind in ("QUANTIZE", "DEQUANTIZE") for op in computing)
        ):
            for op in moves:  # among float operators, rounding would only cost
                del chosen[op]
    job.plan.types = dict.fromkeys(chosen, job.dtype)


def _input_scalers(graph: Graph, job: Job) -> set[Op]:
    """Return the shifts and scales of a float input that bring out digits which rounding the input would lose."""
    if job.input_type != "float32":
        return set()
    widths = {x: job.seen[x].width for x in graph.inputs if x in job.seen}
    paths: dict[Value, list[Op]] = {x: [] for x in widths}
    scalers: set[Op] = set()
    for op in graph.ops:
        affine = with_constant(op) if op.kind in ("ADD", "SUB", "MUL") else None
        if not (affine or op.kind in KEEPING_ALL) or op.inputs[0] not in widths:
            continue
        gain = float(abs(op.inputs[1].array).max(initial=0)) if op.kind == "MUL" else 1
        widths[op.output], paths[op.output] = gain * widths[op.inputs[0]], [*paths[op.inputs[0]], op]
        if widths[op.output] > _LARGEST_LOSS * job.seen[op.output].width:
            scalers.update(paths[op.output])
    return scalers


def _can_be_integer(op: Op, job: Job) -> bool:
    if not OPERATORS[op.kind].scales or not reals(op) or all(map(is_weight, op.inputs)):
        return False
    if op.kind in CHANNEL_AXES and not all(map(is_weight, op.inputs[1:])):
        return False
    tensors = [x for x in (*op.inputs, *op.outputs) if x.dtype == FLOAT32]
    if any(0 in x.shape for x in tensors):
        return False
    # A constant that is only selected from saturates.
    spans = [job.plan.ranges[x] for x in tensors if x in job.plan.ranges and not (x.constant and op.kind in SELECTIONS)]
    return all(span.reach < INFINITE for span in spans)


def _reads_table(op: Op) -> bool:
    """An embedding is rounded for the file's size, whatever reads it."""
    table = op.inputs[0].constant if op.kind == "GATHER" else None
    return bool(table and not table.small)


def _groups_of_selections(chosen: dict[Op, None]) -> Iterator[tuple[list[Op], list[Op]]]:
    """Each connected group of chosen selections, with the other operators that make and read its floats."""
    left = {op for op in chosen if op.kind in SELECTIONS}
    for first in chosen:
        if first not in left:
            continue
        left.remove(first)
        group, neighbours = [first], []
        for op in group:
            makers = [x.producer for x in reals(op) if x.producer]
            for other in (*makers, *(user for result in op.outputs for user in result.users)):
                if other in left:
                    left.remove(other)
                    group.append(other)
                elif other not in chosen or other.kind not in SELECTIONS:
                    neighbours.append(other)
        yield group, neighbours
