"""Chooses the operators that become integer kernels, and finds the nodes that must stay in float."""

from collections.abc import Collection, Iterable, Iterator

from encircle.analysis.masks import INFINITE
from encircle.analysis.patterns import is_weight, with_constant
from encircle.analysis.reach import downstream, producers_of, upstream, users_of
from encircle.errors import Cure
from encircle.ir import FLOAT32, INT16, DType, Graph, Op, Origin, Value, is_integer
from encircle.ir.operators import OPERATORS, Axes, kinds_with
from encircle.quantization.calibration.joins import body_of, ops_from_joins
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.heuristics import MAX_INPUT_RESOLUTION_LOSS, MIN_KINDS_IN_FORMULA
from encircle.quantization.kernels.accumulators import sum_can_overflow
from encircle.quantization.kernels.availability import IntegerSupport
from encircle.quantization.qparams import CHANNEL_AXES, REARRANGEMENTS, SELECTIONS, float_inputs, is_layer, meets_floats

LAYERS = (*CHANNEL_AXES, "BATCH_MATMUL")
ELEMENTWISE = kinds_with(Axes.ELEMENTWISE)
_DISCONTINUOUS = ("SIN", "COS", "FLOOR", "CEIL", "ROUND", "FLOOR_DIV", "FLOOR_MOD", "EQUAL", "NOT_EQUAL")
"""A rounding error in the input of these operators can change their result altogether."""


def choose_operators(graph: Graph, calib: Calibration) -> None:
    """Fill in the plan's types. Only the main graph is quantized, since no statistic comes from loops and branches."""
    support, fragile = IntegerSupport(calib.target.for_graph(graph), calib.dtype), fragile_nodes(graph)
    if calib.target.conventions:
        calib.plan.types = _all_operators(graph, calib, support)
        return
    normalization = _float_normalization(graph, calib)

    def is_chosen(op: Op) -> bool:
        if op.origin in calib.keep_float or op in normalization or (op.origin in fragile and not is_layer(op)):
            return False
        return _can_be_integer(op, calib) and support.takes(op)

    chosen = dict.fromkeys(filter(is_chosen, graph.ops), calib.dtype)
    _widen_from_joins(graph, calib, chosen)
    for selections, neighbours in list(_groups_of_selections(chosen)):
        has_integer_neighbour = any(op in chosen or op.kind in ("QUANTIZE", "DEQUANTIZE") for op in neighbours)
        if neighbours and not has_integer_neighbour and not any(map(_reads_table, selections)):
            for op in selections:  # Among float operators, quantizing these would only add noise.
                del chosen[op]
    calib.plan.types = chosen


def _all_operators(graph: Graph, calib: Calibration, support: IntegerSupport) -> dict[Op, DType]:
    """Choose each operator that meets floats, for a target that has none in float. Refuse one that has no range."""
    chosen = {}
    for op in graph.ops:
        reads_quantized_weights = all(is_weight(x) and not x.constant for x in op.inputs)
        if op.kind in ("QUANTIZE", "DEQUANTIZE") or not meets_floats(op) or reads_quantized_weights:
            continue
        if not _has_finite_ranges(op, calib):
            lacking = "operators in float, and this one meets infinite or huge numbers on the calibration data"
            raise calib.target.refusal(op.origin, lacking)
        if not support.takes(op):
            lacking = f"quantized {op.kind}, and no operators in float"
            raise calib.target.refusal(
                op.origin, lacking, hint=Cure("--outputs ends the model before that node", outputs=None)
            )
        chosen[op] = calib.dtype
    _widen_from_joins(graph, calib, chosen)
    return chosen


def _widen_from_joins(graph: Graph, calib: Calibration, chosen: dict[Op, DType]) -> None:
    """Leave the operators from an uneven join on in float, or give them int16 where floats are not wanted.

    That is so with integer outputs, and in the body of a model for an NPU, which a float operator would cut in two.
    """
    ops = [op for op in ops_from_joins(graph, calib.plan.uneven) if op in chosen]
    if not ops:
        return
    in_int16 = IntegerSupport(calib.target.for_graph(graph), INT16)
    on_npu = chosen if calib.target.conventions else body_of(graph) if calib.target.vela else ()
    for op in ops:
        if op in on_npu:
            chosen[op] = INT16 if in_int16.native.takes(op) else chosen[op]
        elif calib.output_type != "float32" and in_int16.takes(op):
            chosen[op] = INT16
        else:
            del chosen[op]


def _can_be_integer(op: Op, calib: Calibration) -> bool:
    if not OPERATORS[op.kind].scales or not float_inputs(op) or all(map(is_weight, op.inputs)):
        return False
    if op.kind in CHANNEL_AXES and not all(map(is_weight, op.inputs[1:])):
        return False
    return not sum_can_overflow(op, calib.dtype) and _has_finite_ranges(op, calib)


def _has_finite_ranges(op: Op, calib: Calibration) -> bool:
    tensors = [x for x in (*op.inputs, *op.outputs) if x.dtype == FLOAT32]
    if any(0 in x.shape for x in tensors):
        return False
    if op.kind in SELECTIONS:  # A huge constant that is only selected from may saturate.
        tensors = [x for x in tensors if not x.constant]
    return all(calib.plan.ranges[x].magnitude < INFINITE for x in tensors if x in calib.plan.ranges)


def _float_normalization(graph: Graph, calib: Calibration) -> set[Op]:
    """Return the shifts and scales of a float input that bring out digits which quantizing the input would lose."""
    if calib.input_type != "float32":
        return set()
    ranges = calib.observed_ranges
    widths = {x: ranges[x].width for x in graph.inputs if x in ranges}
    paths: dict[Value, list[Op]] = {x: [] for x in widths}
    found: set[Op] = set()
    for op in graph.ops:
        is_affine = op.kind in ("ADD", "SUB", "MUL") and with_constant(op)
        if not (is_affine or op.kind in REARRANGEMENTS) or op.inputs[0] not in widths:
            continue
        factor = float(abs(op.inputs[1].array).max(initial=0)) if op.kind == "MUL" else 1
        widths[op.output], paths[op.output] = factor * widths[op.inputs[0]], [*paths[op.inputs[0]], op]
        if widths[op.output] > MAX_INPUT_RESOLUTION_LOSS * ranges[op.output].width:
            found.update(paths[op.output])
    return found


def _reads_table(op: Op) -> bool:
    """Return whether `op` looks up an embedding, which is quantized for the file's size whatever reads it."""
    table = op.inputs[0].constant if op.kind == "GATHER" else None
    return bool(table and not table.small)


def _groups_of_selections(chosen: Collection[Op]) -> Iterator[tuple[list[Op], list[Op]]]:
    """Yield each connected group of chosen selections, with the other operators that compute or read its data."""
    left = {op for op in chosen if op.kind in SELECTIONS}
    for first in chosen:
        if first not in left:
            continue
        left.remove(first)
        group, neighbours = [first], []
        for op in group:
            for other in (*producers_of(float_inputs(op)), *users_of(op.outputs)):
                if other in left:
                    left.remove(other)
                    group.append(other)
                elif other.outputs and not (other in chosen and other.kind in SELECTIONS):
                    neighbours.append(other)
        yield group, neighbours


def fragile_nodes(graph: Graph) -> set[Origin]:
    """Return the nodes whose arithmetic quantization would break rather than blur.

    They compute indices or sizes after the last layer, angles or thresholds from the inputs alone (as a position
    embedding does), or a function that is spelled out as a formula.
    """
    learned = downstream([y for op in graph.ops if is_layer(op) for y in op.outputs], subgraphs=False)
    ends: list[Op] = []
    by_node: dict[Origin, list[Op]] = {}
    for op in graph.ops:
        by_node.setdefault(op.origin, []).append(op)
        makes_integers = op.kind == "CAST" and is_integer(op.output.dtype)
        if float_inputs(op) and (makes_integers or (op.kind in _DISCONTINUOUS and op.output not in learned)):
            ends.append(op)

    def is_float_arithmetic(x: Value) -> bool:
        return x.dtype == FLOAT32 and x.producer is not None and not is_layer(x.producer)

    computed = upstream([op.output for op in ends], only=is_float_arithmetic, subgraphs=False)
    return {op.origin for op in producers_of(computed)} | {node for node, ops in by_node.items() if is_formula(ops)}


def is_formula(ops: Iterable[Op]) -> bool:
    """Return whether the operators spell out a function, such as Erf, whose terms can dwarf its value."""
    kinds = {op.kind for op in ops if not op.erased}.difference(REARRANGEMENTS)
    return len(kinds) >= MIN_KINDS_IN_FORMULA and kinds <= ELEMENTWISE
