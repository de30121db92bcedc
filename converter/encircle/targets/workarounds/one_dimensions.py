"""Keeps ONE from taking a dynamic dimension for a fixed one.

ONE infers all shapes again as it imports a file. Many of its rules give 1 or 0 for a size that they do not know, and
O1 then folds a SHAPE, drops a RESHAPE or turns a TRANSPOSE into one, all for that size.
"""

from encircle.ir import INT32, Builder, Graph, Op, Value, dims
from encircle.ir.operators import ELEMENTWISE
from encircle.ir.operators.elementwise import COMPARISONS
from encircle.ir.operators.reductions import REDUCTIONS
from encircle.passes.rewriting import reemitted
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import unfolded_copy

_GUESS_ONE = {*COMPARISONS, "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "POW", "PRELU", "SELECT_V2"}
_GUESS_ONE |= {"BROADCAST_TO", "SQUARED_DIFFERENCE", "SUB", "WHERE", "WHILE"}
_GUESS_ANYTHING = {"DEPTH_TO_SPACE", "MIRROR_PAD", "PADV2", "SLICE", "SPACE_TO_DEPTH", "SPLIT", "TILE"}
_HANDING_ON = {*ELEMENTWISE, *REDUCTIONS, "ARG_MAX", "ARG_MIN", "BROADCAST_TO", "CUMSUM", "FULLY_CONNECTED", "GATHER"}
_HANDING_ON |= {"LOG_SOFTMAX", "SOFTMAX", "TOPK_V2"}
"""These only pass their operands' sizes on, so a size that was guessed to be 1 does no harm in them."""
_ON_IMAGES = {"AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"}
_SLICED_AXES = 5


def guessed_dimensions(graph: Graph, target: Target) -> None:
    """Hide a size that ONE has guessed behind a slice of the whole tensor, before an operator that would rely on it.

    ONE infers 1 or 0 for many dynamic dimensions, and optimizes for that size.
    """
    for each in graph.walk():
        if not all(x.is_static for op in each.ops for x in (*op.inputs, *op.outputs)):
            _Beliefs(each).correct()


class _Beliefs:
    """Follows what ONE believes of each tensor's shape. It knows just the fixed sizes of a tensor in neither set."""

    def __init__(self, graph: Graph) -> None:
        self.b = Builder(graph)
        self.vague: set[Value] = set()
        """ONE may not know even the fixed sizes of these."""
        self.guessed: set[Value] = set()
        """ONE may believe that the sizes which it does not know of these are 1."""
        self.wrong: set[Value] = set()
        """ONE may believe anything of these."""
        self.copies: dict[Value, Value] = {}

    def correct(self) -> None:
        graph = self.b.graph
        for op in reemitted(graph):
            self.b.origin = op.origin
            op.set_inputs([self._copy(x) if self._misleads(op, x) else x for x in op.inputs])
            self._follow(op)
        misjudged = (self.wrong | self.guessed) & self.vague  # The importer checks only the fixed sizes of an output.
        graph.sink.set_inputs([self._copy(x, shared=False) if x in misjudged else x for x in graph.outputs])

    def _misleads(self, op: Op, x: Value) -> bool:
        needs_sizes = op.kind in _ON_IMAGES or (op.kind == "FULLY_CONNECTED" and x in op.inputs[1:])
        if self._only_adds_sizes(op):
            return False
        if x in self.wrong or (needs_sizes and x in self.vague):
            return True
        if x not in self.guessed or op.kind in _HANDING_ON or op.graphs or _has_computed_shape(op):
            return False
        return not (self.vague.isdisjoint(op.inputs) and _keeps_batch(op, x))

    def _only_adds_sizes(self, op: Op) -> bool:
        """Return whether `op` joins tensors along their only dynamic axis, where ONE has no sizes to compare."""
        if op.kind != "CONCATENATION" or not self.vague.isdisjoint(op.inputs):
            return False
        return all(isinstance(size, int) != (axis == op.attrs["axis"]) for axis, size in enumerate(op.output.shape))

    def _follow(self, op: Op) -> None:
        if self._only_adds_sizes(op) and any(x in self.guessed or x in self.wrong for x in op.inputs):
            self.wrong.add(op.output)
            return
        is_stated = op.kind in ("BROADCAST_TO", "IF", "RANGE", "SHAPE", "WHERE", "WHILE")
        is_stated |= op.kind == "GATHER" and op.inputs[1].rank == 0
        is_vague = not is_stated and _loses_sizes(op, not self.vague.isdisjoint(op.inputs))
        guesses = op.kind in _GUESS_ONE or (op.kind == "GATHER" and is_stated)
        inherits = not (is_stated or _has_computed_shape(op) or self.guessed.isdisjoint(op.inputs))
        for result in op.outputs:
            if result.rank == 0 or (result.is_static and not is_vague):
                continue
            if is_vague:
                self.vague.add(result)
            if guesses or inherits:
                self.guessed.add(result)
            if op.kind in _GUESS_ANYTHING and (is_vague or not _splits_fixed_axis(op)):
                self.wrong.add(result)

    def _copy(self, x: Value, *, shared: bool = True) -> Value:
        """Return a copy of `x` whose sizes ONE either knows or knows to be unknown."""
        if shared and x in self.copies:
            return self.copies[x]
        if sum(not isinstance(size, int) for size in x.shape) > 1 or 0 in x.shape:
            copy = _unknown(self.b, x)
            self.vague.add(copy)
        else:
            elements = (
                x if x.is_static else _unknown(self.b, self.b.reshape(x, [x.size]) if x.rank > _SLICED_AXES else x)
            )
            copy = self.b.emit("RESHAPE", elements, shape=x.shape)
        self.copies[x] = copy
        return copy


def _has_computed_shape(op: Op) -> bool:
    return op.kind in ("RESHAPE", "STRIDED_SLICE") and bool(op.computed)


def _loses_sizes(op: Op, has_vague_input: bool) -> bool:
    """Return whether ONE may not know a fixed size of the operator's result."""
    if op.computed or op.kind == "RESHAPE":
        return bool(op.computed)
    if op.kind == "STRIDED_SLICE":
        pairs = zip(op.inputs[0].shape, op.output.shape, strict=True)
        return has_vague_input or any(isinstance(after, int) and not isinstance(size, int) for size, after in pairs)
    return has_vague_input


def _splits_fixed_axis(op: Op) -> bool:
    return op.kind == "SPLIT" and isinstance(op.inputs[0].shape[op.attrs["axis"]], int)


def _keeps_batch(op: Op, x: Value) -> bool:
    """Return whether the only dynamic dimension is the first, before and after `op`. Then no rewrite depends on it.

    The exception is a TRANSPOSE, a RESHAPE and a TRANSPOSE, which may become one RESHAPE to a fixed shape.
    """
    reshape = x.made_by("RESHAPE")
    if op.kind == "TRANSPOSE" and reshape and reshape.inputs[0].made_by("TRANSPOSE"):
        return False
    return all(y.shape[:1] == x.shape[:1] and dims.is_static(y.shape[1:]) for y in (x, *op.outputs))


def _unknown(b: Builder, x: Value) -> Value:
    """Slice all of `x`, from a start that O1 does not fold. ONE then knows no size of the result."""
    start = unfolded_copy(b, b.constant([0] * x.rank, INT32))
    whole = b.emit("STRIDED_SLICE", x, begin=(0,) * x.rank, end=x.shape, strides=(1,) * x.rank)
    assert whole.producer
    whole.producer.set_inputs([x, start])
    whole.producer.computed = ("begin",)
    return whole
