"""Stores each compact constant in the smallest form that the target runs right and fast, and says what that costs."""

from encircle.errors import Caution, first_few
from encircle.ir import FLOAT16, INT8, Builder, Graph, Op, Origin, Quantization, Value
from encircle.ir.compact_weights import Codes, Halves, compact_of
from encircle.ir.operators import OPERATORS
from encircle.ir.quantize_in_float import from_quantized
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.quantization.qparams import quantized_constant
from encircle.quantization.weights.hybrid_kernels import hybrid_layer, rows_of_codes, rows_of_halves
from encircle.quantization.weights.kernel_forms import has_channel_scales, quantization_of
from encircle.quantization.weights.rounding import to_channels, to_halves
from encircle.targets.fit.fit_graph import fit
from encircle.targets.spec.target import Target

_ROUNDED_INPUT = "integer weights run on the fast kernels, which round each row or image of their input to 8 bits"
_AS_INT8 = "no kernel takes these blocks, so the weights are rounded again, to int8 with a scale for each channel"
_AS_FLOAT16 = "no kernel takes these scales, so the weights are rounded to float16, and take 2 bytes each"
_AT_RUN_TIME = "no kernel takes these scales, so the weights are multiplied by them in each run, which takes time"


def store_small_weights(graph: Graph, target: Target, *, asked: bool) -> None:
    """Replace each compact constant by what the file stores. This follows `fit`, whose decompositions need floats.

    Hybrid kernels get no note if the user `asked` for them.
    """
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
            note = f"{first_few([str(node) for node in nodes], 1)}: {text}"
            graph.note(note if text == _ROUNDED_INPUT else Caution(note))


class _Storage:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.costs: dict[str, dict[Origin, None]] = {}

    def read_directly(self, b: Builder, op: Op) -> Replacement:
        """Replace a layer or a lookup by a kernel that reads its small weights as they are stored."""
        if op.kind == "GATHER" and (table := compact_of(op.inputs[0])):
            if isinstance(table, Halves):
                return rows_of_halves(b, op, table, self.target)
            return rows_of_codes(b, op, table, self.target)
        axis = OPERATORS[op.kind].channel_axis
        if axis is None or not isinstance(given := compact_of(op.inputs[1]), Codes) or not given.rounds_input:
            return None
        if result := hybrid_layer(b, op, given, axis, self.target):
            self._record_cost(b, _ROUNDED_INPUT)
            return result
        if not has_channel_scales(given, axis) and (as_int8 := to_channels(given.widened(), axis)):
            self._record_cost(b, _AS_INT8)
            return b.redo(op, op.inputs[0], Value.holding(as_int8.widened()), *op.inputs[2:])
        return None

    def widened(self, b: Builder, x: Value) -> Value:
        """Emit operators that compute `x` from its small parts. Return `x` itself if the target has none."""
        given, has_halves = compact_of(x), self.target.takes_quantized("DEQUANTIZE", FLOAT16)
        if isinstance(given, Codes):
            if result := self._dequantized(b, given):
                return result
            if has_halves and (given := to_halves(given.widened())):
                self._record_cost(b, _AS_FLOAT16)
        return b.emit("DEQUANTIZE", Value.holding(given.numbers)) if isinstance(given, Halves) and has_halves else x

    def _dequantized(self, b: Builder, given: Codes) -> Value | None:
        axis = given.axes[0] if given.axes else 0
        if not has_channel_scales(given, axis) or not self.target.takes_quantized("DEQUANTIZE", INT8):
            return None
        if quantization := quantization_of(given, axis):
            result = _dequantize(b, given, quantization)
            if result.producer and self.target.takes(result.producer):
                return result
        self._record_cost(b, _AT_RUN_TIME)
        integers = _dequantize(b, given, Quantization((1.0,), (0,)))
        return from_quantized(b, integers, given.scales.load(), given.zero_points.load() if given.zero_points else 0)

    def _record_cost(self, b: Builder, cost: str) -> None:
        self.costs.setdefault(cost, {})[b.origin] = None


def _dequantize(b: Builder, given: Codes, quantization: Quantization) -> Value:
    return b.emit("DEQUANTIZE", quantized_constant(given.codes, quantization), quantization=quantization)
