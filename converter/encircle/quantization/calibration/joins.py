"""Finds the tensors near the outputs that join parts of very different size, as a detector's boxes and scores.

Under one scale the small parts would round to 0. So the operators from such a join on compute in float, or in int16
where the outputs are integers. A join in front of a layer is left to equalization, as a layer takes one scale.
"""

import functools
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from encircle.analysis.masks import INFINITE, LARGEST_BIAS, SMALLEST_FILL
from encircle.analysis.reach import downstream, looking_through, producers_of, upstream, users_of
from encircle.errors import first_few
from encircle.fidelity.parts import group_by_magnitude, magnitudes_of
from encircle.ir import FLOAT32, INT8, INT16, Array, Builder, DType, Graph, Op, Origin, Value
from encircle.ir.operators import MOVES, OPERATORS
from encircle.ir.operators.value_rules import CLAMPS
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.calibration.state import Calibration, Range
from encircle.quantization.heuristics import INT16_HEADROOM, MAX_PART_FACTORS, MIN_PART_LEVELS, MIN_PART_ROWS
from encircle.quantization.kernels.by_scale_rule import FIXED_RESULTS
from encircle.quantization.measuring.statistics import Extremes
from encircle.quantization.qparams import CHANNEL_AXES, REARRANGEMENTS, SELECTIONS, along_axis, float_inputs, is_layer

_LEVELS = {INT8: 2**8, INT16: 2**15 / INT16_HEADROOM}
"""A range that starts at 0 gets this many quantized values."""
_MAX_FACTOR_GAP = _LEVELS[INT8] / MIN_PART_LEVELS


def uneven_tensors(
    graph: Graph, observed: Mapping[Value, Range], cut: Mapping[Value, Range], dtype: DType
) -> set[Value]:
    """Return the tensors of the head in which one scale of `dtype` would leave a part too few quantized values."""
    sizes, found = _PartSizes(observed, cut), set()
    for op in _head(graph):
        sizes.follow(op)
        for y in op.outputs:
            if y in sizes.known and _LEVELS[dtype] * _least(sizes.known[y]) < MIN_PART_LEVELS * sizes.width(y):
                found.add(y)
    return found


def ops_from_joins(graph: Graph, uneven: Collection[Value]) -> list[Op]:
    """Return the operators of the head that compute an uneven tensor, or anything from one."""
    if not uneven:
        return []
    head = _head(graph)
    reached = downstream(uneven, set(head).__contains__, subgraphs=False)
    return [op for op in head if op.output in reached and float_inputs(op)]


def body_of(graph: Graph) -> Collection[Op]:
    """Return the layers, and the operators on which a layer depends."""
    return producers_of(upstream([op.output for op in graph.ops if is_layer(op)], subgraphs=False))


def decoding_nodes(graph: Graph) -> set[Origin]:
    """Return the nodes that make a detector's output from its last layers and probabilities.

    They stay in float where suppression follows, so that no box is rounded again or shares a scale with a score.
    """
    body = body_of(graph)

    def decodes(op: Op) -> bool:
        return op not in body and op.kind not in ("LOGISTIC", "SOFTMAX")

    ops = producers_of(upstream(graph.outputs, decodes, subgraphs=False))
    return {op.origin for op in ops if decodes(op)} - {op.origin for op in graph.ops if not decodes(op)}


def _head(graph: Graph) -> list[Op]:
    """Return the operators behind the last layers, and those whose results are only moved on their way to an output."""
    body, moved = body_of(graph), upstream(graph.outputs, lambda op: op.kind in MOVES, subgraphs=False)
    return [op for op in graph.ops if op.outputs and (op not in body or (op.kind in MOVES and op.output in moved))]


def separate_uneven_channels(graph: Graph, calib: Calibration) -> None:
    """Let a last layer compute its parts at one size, if its channels fall into parts, and scale them behind it.

    The layer then stays an integer kernel, and the product is a join like any other.
    """
    extremes = calib.observations.extremes
    moved = upstream(graph.outputs, lambda op: op.kind in MOVES, subgraphs=False)

    def separate(b: Builder, op: Op) -> Replacement:
        if op.kind not in CHANNEL_AXES or op.output not in moved or op.output not in extremes:
            return None
        x, weights, *bias = op.inputs
        is_last = not any(map(is_layer, users_of(downstream(op.outputs, subgraphs=False))))
        is_editable = all(each.is_constant for each in (weights, *bias)) and len(weights.users) == 1
        if not is_last or not is_editable or op.activation not in (None, "RELU") or op.origin in calib.keep_float:
            return None
        found = extremes[op.output]
        if (factors := _factors_of_parts(found)) is None:
            return None
        stretched = b.mul(weights, along_axis(1 / factors, CHANNEL_AXES[op.kind], weights.rank))
        [even] = b.redo(op, x, stretched, *(b.mul(each, 1 / factors) for each in bias))
        result = b.mul(even, factors)
        extremes[even], extremes[result] = found.times(1 / factors), extremes.pop(op.output)
        return result

    rewrite(graph, separate)


def _factors_of_parts(extremes: Extremes) -> Array | None:
    """Return the size of each channel's part relative to the largest, or None if all channels are one part."""
    magnitudes = magnitudes_of(extremes.low, extremes.high)
    if extremes.rows < MIN_PART_ROWS or not magnitudes.max() < INFINITE:
        return None
    parts = group_by_magnitude(magnitudes)
    sizes = np.array([magnitudes[parts == part].max() for part in range(parts.max() + 1)])
    return sizes[parts] / sizes[0] if parts.any() else None


def widen_uneven_outputs(graph: Graph, calib: Calibration) -> None:
    """Give int16 to each integer output that is uneven, or refuse if the target lacks that type."""
    if calib.output_type == "float32":
        return
    host = calib.target.host
    has_int16 = INT16 in host.tensors.outputs and host.takes_quantized("QUANTIZE", INT16)
    is_wide = calib.output_type == "int16" or (calib.output_type == "integer" and calib.dtype == INT16)
    uneven = uneven_tensors(graph, calib.observed_ranges, calib.plan.ranges, INT8)
    for index, (name, y) in enumerate(zip(graph.output_names, graph.outputs, strict=True)):
        if y not in uneven or is_wide or index in calib.runner.states.values():
            continue
        if not has_int16:
            raise calib.target.refusal(
                f"output '{name}'",
                "int16 outputs, and in 8 bits the smallest parts of this one would round to 0",
                hint=f"use --output-type float32{_flag_for_parts(y, uneven)}",
            )
        calib.int16_outputs.add(index)
        graph.note(f"output '{name}' is int16, since it joins parts whose sizes differ too much for 8 bits")


def _flag_for_parts(y: Value, uneven: Collection[Value]) -> str:
    """Return advice to end the model at the parts that `y` joins, if they all have names in the source."""
    joined = upstream([y], only=uneven.__contains__, subgraphs=False)
    parts = [x for op in producers_of(joined) for x in float_inputs(op) if x not in joined and not x.constant]
    names = [x.name or looking_through(x, *REARRANGEMENTS).name for x in dict.fromkeys(parts)]
    if len(names) < 2 or not all(names):
        return ""
    return f", or end the model before the join with --outputs {','.join(filter(None, names))}"


def note_wide_joins(graph: Graph, calib: Calibration) -> None:
    """Note the nodes that stay in float for the sake of their parts, so that no other reason is given for them.

    Where the conventions promise one type for the whole file, note those that are int16 instead.
    """
    ops = ops_from_joins(graph, calib.plan.uneven)
    nodes = [op.origin for op in ops if op not in calib.plan.types]
    if names := _quoted(node for node in nodes if node not in calib.keep_float):
        graph.note(f"computed in float, so that parts of very different size share no scale: {names}")
    calib.keep_float.update(nodes)
    wide = _quoted(op.origin for op in ops if calib.plan.types.get(op, calib.dtype) != calib.dtype)
    if wide and calib.target.conventions:
        graph.note(
            f"computed in int16, so that parts of very different size keep their digits: {wide}; the precision is "
            "mixed, so one-quantize will stop at this file, and --outputs before the join gives one in 8 bits alone"
        )


def _quoted(nodes: Iterable[Origin]) -> str:
    return first_few([f"'{node.name or node.output}'" for node in dict.fromkeys(nodes)])


class _PartSizes:
    """Follows parts through operators. The size of an element is the width of the range of the part that it is from.

    Sizes broadcast to their tensor, and are 0 for padding. Where positions are not known, the least stands for all.
    """

    def __init__(self, observed: Mapping[Value, Range], cut: Mapping[Value, Range]) -> None:
        self.observed, self.cut = observed, cut
        self.known: dict[Value, Array] = {}

    def width(self, x: Value) -> float:
        """Return the width of the values that occur in `x` and that its readers tell apart, or 0 if it has no range."""
        if x not in self.observed:
            return 0
        width = min(self.observed[x].high, self.cut[x].high) - max(self.observed[x].low, self.cut[x].low)
        return width if 0 < width < INFINITE else 0

    def of(self, x: Value) -> Array:
        if x in self.known:
            return self.known[x]
        if x.constant and self._is_filler(x):
            return np.zeros((), np.float32)
        source = looking_through(x, *REARRANGEMENTS).producer
        fixed = FIXED_RESULTS.get((source.kind, INT8)) if source else None
        # Probabilities are no smaller a part for being low on the samples.
        return np.array(Range(*fixed.bounds).width if fixed else self.width(x), np.float32)

    def _is_filler(self, constant: Value) -> bool:
        """Return whether a constant only pads, or saturates unnoticed as a mask's fill does. It is then no part."""
        saturates = self.observed.get(constant) != self.cut.get(constant)
        return saturates or all(user.kind == "PADV2" for user in constant.users)

    def follow(self, op: Op) -> None:
        if op.output.dtype != FLOAT32 or all(x.constant for x in float_inputs(op)):
            return
        has_fill = any(self.width(x) >= SMALLEST_FILL - LARGEST_BIAS for x in op.inputs)
        if op.kind in MOVES and (has_fill or not _is_piecewise(op)):
            self.known |= zip(op.outputs, self._moved(op), strict=True)
        elif op.kind in ("ADD", "SUB") and has_fill:  # What a mask shows is one part, and what it hides is another.
            self.known[op.output] = np.array(min(_least(self.of(x)) for x in op.inputs if not x.constant), np.float32)
        elif op.kind in ("ADD", "SUB", "MUL"):
            self._compute(op)
        elif op.kind in SELECTIONS or op.kind in CLAMPS or op.kind == "TOPK_V2":
            inherited = [_least(self.known[x]) for x in float_inputs(op) if x in self.known]
            if len(inherited) == sum(not x.constant for x in float_inputs(op)) > 0:
                self.known[op.output] = np.array(max(inherited), np.float32)

    def _moved(self, op: Op) -> list[Array]:
        """Apply a move to the sizes themselves."""
        evaluate, data = OPERATORS[op.kind].evaluate, float_inputs(op)
        is_uniform = len(data) == 1 and not self.of(data[0]).ndim and op.kind != "PAD"
        is_static = all(x.is_static for x in (*op.inputs, *op.outputs))
        if is_uniform or not evaluate or not is_static or not all(x in data or x.is_constant for x in op.inputs):
            least = min(_least(self.of(x)) for x in data)
            return [np.array(min(least, self.width(y)), np.float32) for y in op.outputs]
        arrays = [np.broadcast_to(self.of(x), np.array(x.shape, int)) if x in data else x.array for x in op.inputs]
        results = evaluate(*arrays, **{name: value for name, value in op.attrs.items() if name != "activation"})
        return results if isinstance(results, list) else [results]

    def _compute(self, op: Op) -> None:
        """Add or multiply the sizes of the operands, each relative to the whole, as the result's range does."""
        computed = [x for x in op.inputs if not x.constant and self.width(x)]
        if not computed:
            return
        if op.kind == "MUL":
            factors = [_relative_factors(x) for x in op.inputs if x.is_constant]
            relative = functools.reduce(np.multiply, [*(self.of(x) / self.width(x) for x in computed), *factors])
        else:
            relative = functools.reduce(np.add, map(self.of, computed)) / sum(map(self.width, computed))
        self.known[op.output] = np.asarray(np.minimum(relative, 1) * self.width(op.output), np.float32)


def _is_piecewise(op: Op) -> bool:
    """Return whether `op` chooses by comparing floats. It then spells out a function, whose pieces are no parts."""
    if op.kind != "SELECT_V2":
        return False
    comparison = looking_through(op.inputs[0], "LOGICAL_NOT", "LOGICAL_AND", "LOGICAL_OR", *MOVES).producer
    return comparison is not None and bool(float_inputs(comparison))


def _relative_factors(constant: Value) -> Array:
    """Return each factor relative to the largest if they are a few units, as pixels and 1 are. Else they count as 1."""
    magnitudes = np.abs(constant.array)
    distinct = np.unique(magnitudes[magnitudes > 0])
    if not 0 < len(distinct) <= MAX_PART_FACTORS or distinct[-1] >= INFINITE:
        return np.array(1, np.float32)
    has_gap = (distinct[1:] > _MAX_FACTOR_GAP * distinct[:-1]).any()
    return np.asarray(magnitudes / distinct[-1] if has_gap else np.sign(magnitudes))


def _least(sizes: Array) -> float:
    return float(np.min(sizes, initial=np.inf, where=sizes > 0))
