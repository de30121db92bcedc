"""Stores each compact constant in the smallest form that the target runs right and fast, and says what that costs."""

from encircle.ir.builder import Builder
from encircle.ir.compact_weights import Codes, Halves, compact_of
from encircle.ir.dtypes import FLOAT16, INT8
from encircle.ir.graph import Graph, Op, Origin, Quantization, Value
from encircle.ir.operators import OPERATORS
from encircle.ir.quantize_in_float import from_steps
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.quantization.weights.hybrid_kernels import integer_layer, rows_of_codes, rows_of_halves
from encircle.quantization.weights.kernel_forms import has_channel_scales, quantization_of
from encircle.quantization.weights.rounding import to_channels, to_halves
from encircle.targets.fit.fit_graph import fit
from encircle.targets.spec.target import Target

_ROUNDED_INPUT = "integer weights run on the fast kernels, which round each row or image of their input to 8 bits"
_AS_INT8 = "no kernel takes these blocks, so the weights are rounded again, to int8 with a scale for each channel"
_AS_FLOAT16 = "no kernel takes these scales, so the weights are rounded to float16, and take 2 bytes each"
_AT_RUN_TIME = "no kernel takes these scales, so the weights are multiplied by them in each run, which takes time"


def store_small_weights(graph: Graph, target: Target, *, asked: bool) -> None:
    """Comes after `fit`, whose decompositions work on floats. Kernels that the user `asked` for get no note."""
    storage = _Storage(target.for_graph(graph))
    rewrite(graph, storage.read_directly)
    for each in graph.walk():
        for op in reemitted(each):
            for x in [x for x in dict.fromkeys(op.inputs) if compact_of(x)]:
                op.replace_input(x, storage.widened(Builder(each, op.origin), x))
    merge_duplicates(graph)
    fit(graph, target)
    for text, nodes in storage.costs.items():
        if not (asked and text == _ROUNDED_INPUT):
            others = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
            graph.notes[f"{next(iter(nodes))}{others}: {text}"] = None


class _Storage:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.costs: dict[str, dict[Origin, None]] = {}

    def read_directly(self, b: Builder, op: Op) -> Replacement:
        if op.kind == "GATHER" and (table := compact_of(op.inputs[0])):
            if isinstance(table, Halves):
                return rows_of_halves(b, op, table, self.target)
            return rows_of_codes(b, op, table, self.target)
        axis = OPERATORS[op.kind].channel_axis
        if axis is None or not isinstance(given := compact_of(op.inputs[1]), Codes) or not given.rounds_input:
            return None
        result = integer_layer(b, op, given, axis, self.target)
        if not result and not has_channel_scales(given, axis) and (again := to_channels(given.widened(), axis)):
            self._charge(b, _AS_INT8)
            return b.redo(op, op.inputs[0], Value.holding(again.widened()), *op.inputs[2:])
        if result:
            self._charge(b, _ROUNDED_INPUT)
        return result

    def widened(self, b: Builder, x: Value) -> Value:
        """Operators that give the floats of `x`. It stays as it is if the target has none."""
        given, has_halves = compact_of(x), self.target.takes_quantized("DEQUANTIZE", FLOAT16)
        if isinstance(given, Codes):
            if result := self._dequantized(b, given):
                return result
            if has_halves and (given := to_halves(given.widened())):
                self._charge(b, _AS_FLOAT16)
        return b.emit("DEQUANTIZE", Value.holding(given.numbers)) if isinstance(given, Halves) and has_halves else x

    def _dequantized(self, b: Builder, given: Codes) -> Value | None:
        axis = given.axes[0] if given.axes else 0
        if not has_channel_scales(given, axis) or not self.target.takes_quantized("DEQUANTIZE", INT8):
            return None
        if quantization := quantization_of(given, axis):
            result = _dequantize(b, given, quantization)
            if result.producer and self.target.takes(result.producer):
                return result
        self._charge(b, _AT_RUN_TIME)
        steps = _dequantize(b, given, Quantization((1.0,), (0,)))
        return from_steps(b, steps, given.scales.load(), given.zero_points.load() if given.zero_points else 0)

    def _charge(self, b: Builder, cost: str) -> None:
        self.costs.setdefault(cost, {})[b.origin] = None


def _dequantize(b: Builder, given: Codes, quantization: Quantization) -> Value:
    codes = Value.holding(given.codes)
    codes.quantization = quantization
    return b.emit("DEQUANTIZE", codes, quantization=quantization)
