"""Copies a decoder's graph so that each axis over all tokens so far gets the fixed length `context`.

The positions after the last token hold stale data. Only operators that keep positions apart may touch such an axis,
until the mask gives the stale positions a weight of zero and the product with the values sums the axis away.
"""

from enum import Enum, auto
from typing import Any

from encircle.analysis.masks import SMALLEST_FILL
from encircle.errors import UnsupportedError
from encircle.frontend.decoder.biases import Bias, looked_up_by_distance, read_bias
from encircle.frontend.decoder.positions import Evaluator, appends, looked_up
from encircle.ir import FLOAT32, Builder, Graph, Op, Origin, Value, dims
from encircle.ir.dims import Expr

_MOVERS = ("TRANSPOSE", "BROADCAST_TO", "TILE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "RESHAPE", "CAST")
_KEEPING_FINITE = ("ADD", "SUB", "MUL", "DIV", "TANH", "MAXIMUM", "MINIMUM")
_POSITIONS = Origin("", "", "input_pos")


class Tail(Enum):
    """Says what a tensor holds at the positions after the last token."""

    STALE = auto()
    MASKED = auto()
    """The tensor is stale scores to which the source has applied its causal mask. The softmax adds the new mask."""
    ZEROS = auto()


class FixedCache:
    """Builds the graph with a fixed cache from the source's graph.

    `buffers` maps each past of the source to its new input, and `written` maps it to the buffer after the step.
    """

    def __init__(
        self, b: Builder, evaluator: Evaluator, positions: Value, mask: Value, buffers: dict[Value, Value]
    ) -> None:
        self.b, self.evaluator, self.positions, self.mask, self.buffers = b, evaluator, positions, mask, buffers
        self.written: dict[Value, Value] = {}
        self._copies: dict[Value, Value] = {}
        self._tails: dict[Value, Tail] = {}
        self.biases: dict[tuple[object, ...], Bias] = {}
        self._narrowed: dict[Value, Value] = {}
        """The softmax of these scores adds a mask that also has a sliding window."""
        self._appending: dict[Value, bool] = {}
        self._reader = b.graph.sink

    def copy(self, source: Graph, inputs: dict[Value, Value]) -> None:
        self._copies |= inputs
        for op in source.ops:
            if not op.outputs or self.evaluator.is_positional(op.output):
                continue
            self._reader, self.b.origin = op, op.origin
            if op.graphs:
                raise UnsupportedError(f"--context cannot follow {op.origin}")
            if op.kind == "CONCATENATION" and not self.buffers.keys().isdisjoint(op.inputs):
                if len(op.inputs) == 2 and op.inputs[0] in self.buffers:
                    self._write(op, *op.inputs)
            elif op.kind == "GATHER" and (join := op.inputs[0].made_by("CONCATENATION")) and self._picks(op, join):
                self._write(op, join.inputs[2], join.inputs[1])
            elif self._tails.keys().isdisjoint(op.inputs):
                self._copy_plain(op)
            else:
                self._copy_long(op)

    def copy_of(self, value: Value) -> Value:
        if value not in self._copies:
            if value.constant and value.is_constant:
                copy = Value.holding(value.constant)
                copy.quantization, copy.name = value.quantization, value.name
            elif self.evaluator.is_positional(value) and self._is_fixed(value):
                copy = looked_up(Builder(self.b.graph, _POSITIONS), self.evaluator, value, self.positions, self._reader)
            else:
                raise self._unproven(self._reader)
            self._copies[value] = copy
        return self._copies[value]

    def _write(self, op: Op, past: Value, new: Value) -> None:
        b, axis, buffer = self.b, op.attrs["axis"], self.buffers[past]
        if past in self.written or self._long_axis(op.output) != axis or not self._is_fixed(new):
            raise self._unproven(op)
        begin = b.pad(b.slice(self.positions, 0, 0, 1), [(axis, buffer.rank - axis - 1)])
        self.written[past] = self._copies[op.output] = b.emit("DYNAMIC_UPDATE_SLICE", buffer, self.copy_of(new), begin)
        self._tails[op.output] = Tail.STALE

    def _picks(self, op: Op, join: Op) -> bool:
        """Return whether the GATHER `op` appends to a cache, as GroupQueryAttention does from [zeros, new, past]."""
        axis, sources, count = op.attrs["axis"], op.inputs[1], self.evaluator.count
        if [value in self.buffers for value in join.inputs] != [False, False, True] or join.attrs["axis"] != axis:
            return False
        if [value.shape[axis] for value in join.inputs[:2]] != [1, count] or not self.evaluator.is_positional(sources):
            return False
        if sources not in self._appending:
            self._appending[sources] = appends(self.evaluator, sources, 1 + count, 1)
        return self._appending[sources]

    def _copy_plain(self, op: Op) -> None:
        if not all(map(self._is_fixed, op.outputs)):
            raise self._unproven(op)
        for old, new in zip(op.outputs, self._redone(op, is_long=False), strict=True):
            new.quantization, new.name = old.quantization, old.name
            self._copies[old] = new

    def _copy_long(self, op: Op) -> None:
        long = [value for value in op.inputs if value in self._tails]
        x, tail, b = long[0], self._tails[long[0]], self.b
        if op.kind == "BATCH_MATMUL":
            self._multiply(op)
        elif op.kind == "SOFTMAX":
            self._softmax(op, x)
        elif op.kind == "NOT_EQUAL" and op.inputs == [x, x] and tail is Tail.ZEROS:
            # This is PyTorch's guard against fully masked rows. Every token sees itself, so there are none.
            self._copies[op.output], self._tails[op.output] = b.constant(False, op.output.dtype), Tail.ZEROS
        elif op.kind == "SELECT_V2" and op.inputs[0] is x and x.made_by("NOT_EQUAL") and op.inputs[2] in long:
            self._pass_on(op, op.inputs[2], self._tails[op.inputs[2]])
        elif len(long) > 1:
            raise self._unproven(op)
        elif self._is_masking(op, x):
            self._mask(op, x)
        elif tail is Tail.MASKED or x in self._narrowed:
            self._keep_masked(op, x)
        elif op.kind in _MOVERS and self._keeps_positions(op, x):
            self._set(op, self._redone(op), tail)
        elif op.kind in _KEEPING_FINITE and not (op.kind == "DIV" and op.inputs[1] is x):
            self._set(op, self._redone(op), tail if op.kind in ("MUL", "DIV") else Tail.STALE)
        else:
            raise self._unproven(op)

    def _is_masking(self, op: Op, x: Value) -> bool:
        others = [value for value in op.inputs if value is not x]
        return (
            op.kind in ("ADD", "SELECT_V2")
            and x.dtype == FLOAT32
            and self._tails[x] is not Tail.ZEROS
            and self._are_scores(x)
            and all(map(self.evaluator.is_positional, others))
            and not all(map(self._is_fixed, others))
        )

    def _mask(self, op: Op, x: Value) -> None:
        """Leave what `op` hides to the mask that the softmax adds, and add its bias from a table."""
        key = (op.kind, *(None if value is x else value for value in op.inputs))
        if key not in self.biases:
            self.biases[key] = read_bias(self.evaluator, op, x)
        bias, b = self.biases[key], Builder(self.b.graph, _POSITIONS)
        window, rest = bias.window_and_rest()
        self._pass_on(op, x, Tail.MASKED if bias.hides_the_future else self._tails[x])
        if window.any():
            hiding = looked_up_by_distance(b, window, self.positions)
            self._narrowed[op.output] = b.minimum(self._narrowed.get(x, self.mask), hiding)
        if rest.any():
            added = looked_up_by_distance(b, rest, self.positions)
            self._copies[op.output] = self.b.add(self._copies[op.output], added)

    def _are_scores(self, x: Value) -> bool:
        return (
            x.rank > 1
            and self._long_axis(x) == x.rank - 1
            and self.evaluator.fixed(x.shape[-2]) == self.evaluator.count
        )

    def _keep_masked(self, op: Op, x: Value) -> None:
        """Copy an operator between the mask and the softmax, or refuse it if it could unmask a score."""
        floor = op.inputs[-1].scalar if op.kind == "MAXIMUM" else None
        if floor is not None and floor <= -SMALLEST_FILL:
            self._pass_on(op, x, self._tails[x])
        elif op.kind == "RESHAPE" and self._are_scores(op.output):
            self._set(op, self._redone(op), self._tails[x])
        else:
            raise self._unproven(op)

    def _softmax(self, op: Op, x: Value) -> None:
        if self._long_axis(x) != x.rank - 1:
            raise self._unproven(op)
        if self._tails[x] is not Tail.MASKED and self.evaluator.count > 1:
            raise self.evaluator.refusal(f"{op.origin} lets a token see the later ones", 0)
        b, scores = self.b, self._copies[x]
        mask = b.reshape(self._narrowed.get(x, self.mask), self.mask.shape[-scores.rank :])
        self._set(op, b.redo(op, b.add(scores, mask)), Tail.ZEROS)

    def _multiply(self, op: Op) -> None:
        (x, y), tails = op.inputs, [self._tails.get(value) for value in op.inputs]
        inner = x.rank - (2 if op.attrs["adj_x"] else 1), y.rank - (1 if op.attrs["adj_y"] else 2)
        summed = [self._long_axis(value) == axis for value, axis in zip(op.inputs, inner, strict=True)]
        if Tail.MASKED in tails or not self._narrowed.keys().isdisjoint(op.inputs):
            raise self._unproven(op)
        if all(summed) and Tail.ZEROS in tails and self._is_fixed(op.output):
            self._copy_plain(op)
        elif not any(summed) and None in tails:
            self._set(op, self._redone(op), Tail.STALE)
        else:
            raise self._unproven(op)

    def _keeps_positions(self, op: Op, x: Value) -> bool:
        before, after = self._long_axis(x), self._long_axis(op.output)
        if before is None or after is None or op.output.dtype.kind != "f":
            return False
        if op.kind == "RESHAPE":
            return self.evaluator.fixed(dims.product(x.shape[:before]) - dims.product(op.output.shape[:after])) == 0
        return True

    def _pass_on(self, op: Op, x: Value, tail: Tail) -> None:
        """Leave `op` out, and let `x` stand for its result."""
        shape = self._sized(op.output.shape, op, is_long=True)
        self._set(op, [self.b.broadcast_to(self._copies[x], shape)], tail)

    def _set(self, op: Op, results: list[Value], tail: Tail) -> None:
        for old, new in zip(op.outputs, results, strict=True):
            if self._long_axis(old) is None:
                raise self._unproven(op)
            is_whole = op.kind == "STRIDED_SLICE" and new.shape == self._copies[op.inputs[0]].shape
            self._copies[old] = self._copies[op.inputs[0]] if is_whole else new
            self._tails[old] = tail
            if tail is not Tail.ZEROS:
                self._narrowed.update((old, self._narrowed[x]) for x in op.inputs if x in self._narrowed)

    def _redone(self, op: Op, *, is_long: bool = True) -> list[Value]:
        attrs = {name: self._sized(attribute, op, is_long=is_long) for name, attribute in op.attrs.items()}
        return self.b.redo(op, *map(self.copy_of, op.inputs), **attrs)

    def _sized(self, attribute: Any, op: Op, *, is_long: bool) -> Any:
        if type(attribute) is tuple:
            return tuple(self._sized(each, op, is_long=is_long) for each in attribute)
        if not isinstance(attribute, Expr):
            return attribute
        if is_long and self.evaluator.is_total(attribute):
            return self.evaluator.context
        if (size := self.evaluator.fixed(attribute)) is None:
            raise self._unproven(op)
        return size

    def _is_fixed(self, value: Value) -> bool:
        return all(self.evaluator.fixed(size) is not None for size in value.shape)

    def _long_axis(self, value: Value) -> int | None:
        """Return the axis over all tokens so far, or None unless it is the only dynamic one."""
        changing = [axis for axis, size in enumerate(value.shape) if self.evaluator.fixed(size) is None]
        return changing[0] if len(changing) == 1 and self.evaluator.is_total(value.shape[changing[0]]) else None

    def _unproven(self, op: Op) -> UnsupportedError:
        what = op.origin if op.outputs else "an output"
        return self.evaluator.refusal(f"it cannot be proven that {what} gives the same with a fixed cache", 0)
