"""Copies a decoder's graph so that each axis over all tokens so far gets the fixed length `context`.

The positions after the last token hold stale data. Only operators that keep positions apart may touch such an axis,
until the mask gives the stale positions a weight of zero and the product with the values sums the axis away.
"""

from enum import Enum, auto
from typing import Any

from encircle.errors import UnsupportedError
from encircle.frontend.decoder.positions import HIDES, Places, appends, hides_the_future, looked_up
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Expr
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Origin, Value

_MOVERS = ("TRANSPOSE", "BROADCAST_TO", "TILE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "RESHAPE", "CAST")
_KEEPING_FINITE = ("ADD", "SUB", "MUL", "DIV", "TANH", "MAXIMUM", "MINIMUM")
_POSITIONS = Origin("", "", "input_pos")


class Spare(Enum):
    """Says what a tensor holds at the positions after the last token."""

    LEFTOVERS = auto()
    MASKED = auto()
    """The tensor is stale scores to which the source has applied its causal mask. The softmax adds the new mask."""
    ZEROS = auto()


class FixedCache:
    """Builds the graph with a fixed cache from the source's graph.

    `buffers` maps each past of the source to its new input, and `written` maps it to the buffer after the step.
    """

    def __init__(self, b: Builder, places: Places, positions: Value, mask: Value, rooms: dict[Value, Value]) -> None:
        self.b, self.places, self.positions, self.mask, self.rooms = b, places, positions, mask, rooms
        self.written: dict[Value, Value] = {}
        self._twins: dict[Value, Value] = {}
        self._spare: dict[Value, Spare] = {}
        self._proven: dict[tuple[object, ...], bool] = {}
        self._reader = b.graph.sink

    def copy(self, source: Graph, inputs: dict[Value, Value]) -> None:
        self._twins |= inputs
        for op in source.ops:
            if not op.outputs or self.places.decide(op.output):
                continue
            self._reader, self.b.origin = op, op.origin
            if op.graphs:
                raise UnsupportedError(f"--context cannot follow {op.origin}; --constant may choose its branch")
            if op.kind == "CONCATENATION" and not self.rooms.keys().isdisjoint(op.inputs):
                if len(op.inputs) == 2 and op.inputs[0] in self.rooms:
                    self._write(op, *op.inputs)
            elif op.kind == "GATHER" and (join := op.inputs[0].made_by("CONCATENATION")) and self._picks(op, join):
                self._write(op, join.inputs[2], join.inputs[1])
            elif self._spare.keys().isdisjoint(op.inputs):
                self._copy_plain(op)
            else:
                self._copy_long(op)

    def twin_of(self, value: Value) -> Value:
        if value not in self._twins:
            if value.constant and value.is_constant:
                twin = Value.holding(value.constant)
                twin.quantization, twin.name = value.quantization, value.name
            elif self.places.decide(value) and self._is_fixed(value):
                twin = looked_up(Builder(self.b.graph, _POSITIONS), self.places, value, self.positions, self._reader)
            else:
                raise self._unproven(self._reader)
            self._twins[value] = twin
        return self._twins[value]

    def _write(self, op: Op, past: Value, new: Value) -> None:
        b, axis, room = self.b, op.attrs["axis"], self.rooms[past]
        if past in self.written or self._long_axis(op.output) != axis or not self._is_fixed(new):
            raise self._unproven(op)
        begin = b.pad(b.slice(self.positions, 0, 0, 1), [(axis, room.rank - axis - 1)])
        self.written[past] = self._twins[op.output] = b.emit("DYNAMIC_UPDATE_SLICE", room, self.twin_of(new), begin)
        self._spare[op.output] = Spare.LEFTOVERS

    def _picks(self, op: Op, join: Op) -> bool:
        """Return whether the GATHER `op` appends to a cache, as GroupQueryAttention does from [zeros, new, past]."""
        axis, sources, count = op.attrs["axis"], op.inputs[1], self.places.count
        if [value in self.rooms for value in join.inputs] != [False, False, True] or join.attrs["axis"] != axis:
            return False
        if [value.shape[axis] for value in join.inputs[:2]] != [1, count] or not self.places.decide(sources):
            return False
        if (sources,) not in self._proven:
            self._proven[sources,] = appends(self.places, sources, 1 + count, 1)
        return self._proven[sources,]

    def _copy_plain(self, op: Op) -> None:
        if not all(map(self._is_fixed, op.outputs)):
            raise self._unproven(op)
        for old, new in zip(op.outputs, self._redone(op, is_long=False), strict=True):
            new.quantization, new.name = old.quantization, old.name
            self._twins[old] = new

    def _copy_long(self, op: Op) -> None:
        long = [value for value in op.inputs if value in self._spare]
        x, spare, b = long[0], self._spare[long[0]], self.b
        if op.kind == "BATCH_MATMUL":
            self._multiply(op)
        elif op.kind == "SOFTMAX":
            self._softmax(op, x)
        elif op.kind == "NOT_EQUAL" and op.inputs == [x, x] and spare is Spare.ZEROS:
            # This is PyTorch's guard against fully masked rows. Every token sees itself, so there are none.
            self._twins[op.output], self._spare[op.output] = b.constant(False, op.output.dtype), Spare.ZEROS
        elif op.kind == "SELECT_V2" and op.inputs[0] is x and x.made_by("NOT_EQUAL") and op.inputs[2] in long:
            self._pass_on(op, op.inputs[2], self._spare[op.inputs[2]])
        elif len(long) > 1:
            raise self._unproven(op)
        elif self._is_masking(op, x):
            key = (op.kind, *(None if value is x else value for value in op.inputs))
            if key not in self._proven:
                self._proven[key] = hides_the_future(self.places, op, x)
            self._pass_on(op, x, Spare.MASKED if self._proven[key] else spare)
        elif spare is Spare.MASKED:
            self._keep_masked(op, x)
        elif op.kind in _MOVERS and self._keeps_places(op, x):
            self._set(op, self._redone(op), spare)
        elif op.kind in _KEEPING_FINITE and not (op.kind == "DIV" and op.inputs[1] is x):
            self._set(op, self._redone(op), spare if op.kind in ("MUL", "DIV") else Spare.LEFTOVERS)
        else:
            raise self._unproven(op)

    def _is_masking(self, op: Op, x: Value) -> bool:
        others = [value for value in op.inputs if value is not x]
        return (
            op.kind in ("ADD", "SELECT_V2")
            and x.dtype == FLOAT32
            and self._spare[x] is not Spare.ZEROS
            and self._are_scores(x)
            and all(map(self.places.decide, others))
            and not all(map(self._is_fixed, others))
        )

    def _are_scores(self, x: Value) -> bool:
        return x.rank > 1 and self._long_axis(x) == x.rank - 1 and self.places.fixed(x.shape[-2]) == self.places.count

    def _keep_masked(self, op: Op, x: Value) -> None:
        """Copy an operator between the mask and the softmax, or refuse it if it could unmask a score."""
        floor = op.inputs[-1].scalar if op.kind == "MAXIMUM" else None
        if floor is not None and floor <= HIDES:
            self._pass_on(op, x, Spare.MASKED)
        elif op.kind == "RESHAPE" and self._are_scores(op.output):
            self._set(op, self._redone(op), Spare.MASKED)
        else:
            raise self._unproven(op)

    def _softmax(self, op: Op, x: Value) -> None:
        if self._long_axis(x) != x.rank - 1:
            raise self._unproven(op)
        if self._spare[x] is not Spare.MASKED and self.places.count > 1:
            raise self.places.refusal(f"{op.origin} lets a token see the later ones", 0)
        b, scores = self.b, self._twins[x]
        mask = b.reshape(self.mask, self.mask.shape[-scores.rank :])
        self._set(op, b.redo(op, b.add(scores, mask)), Spare.ZEROS)

    def _multiply(self, op: Op) -> None:
        (x, y), spares = op.inputs, [self._spare.get(value) for value in op.inputs]
        inner = x.rank - 1 - op.attrs["adj_x"], y.rank - 2 + op.attrs["adj_y"]
        summed = [self._long_axis(value) == axis for value, axis in zip(op.inputs, inner, strict=True)]
        if Spare.MASKED in spares:
            raise self._unproven(op)
        if all(summed) and Spare.ZEROS in spares and self._is_fixed(op.output):
            self._copy_plain(op)
        elif not any(summed) and None in spares:
            self._set(op, self._redone(op), Spare.LEFTOVERS)
        else:
            raise self._unproven(op)

    def _keeps_places(self, op: Op, x: Value) -> bool:
        before, after = self._long_axis(x), self._long_axis(op.output)
        if before is None or after is None or op.output.dtype.kind != "f":
            return False
        if op.kind == "RESHAPE":
            return self.places.fixed(dims.product(x.shape[:before]) - dims.product(op.output.shape[:after])) == 0
        return True

    def _pass_on(self, op: Op, x: Value, spare: Spare) -> None:
        """Leave `op` out, and let `x` stand for its result."""
        shape = self._sized(op.output.shape, op, is_long=True)
        self._set(op, [self.b.broadcast_to(self._twins[x], shape)], spare)

    def _set(self, op: Op, results: list[Value], spare: Spare) -> None:
        for old, new in zip(op.outputs, results, strict=True):
            if self._long_axis(old) is None:
                raise self._unproven(op)
            is_whole = op.kind == "STRIDED_SLICE" and new.shape == self._twins[op.inputs[0]].shape
            self._twins[old], self._spare[old] = self._twins[op.inputs[0]] if is_whole else new, spare

    def _redone(self, op: Op, *, is_long: bool = True) -> list[Value]:
        attrs = {name: self._sized(setting, op, is_long=is_long) for name, setting in op.attrs.items()}
        return self.b.emit_all(op.kind, *map(self.twin_of, op.inputs), **attrs)

    def _sized(self, setting: Any, op: Op, *, is_long: bool) -> Any:
        if type(setting) is tuple:
            return tuple(self._sized(each, op, is_long=is_long) for each in setting)
        if not isinstance(setting, Expr):
            return setting
        if is_long and self.places.is_total(setting):
            return self.places.context
        if (size := self.places.fixed(setting)) is None:
            raise self._unproven(op)
        return size

    def _is_fixed(self, value: Value) -> bool:
        return all(self.places.fixed(size) is not None for size in value.shape)

    def _long_axis(self, value: Value) -> int | None:
        """Return the axis over all tokens so far, or None unless it is the only dynamic one."""
        changing = [axis for axis, size in enumerate(value.shape) if self.places.fixed(size) is None]
        return changing[0] if len(changing) == 1 and self.places.is_total(value.shape[changing[0]]) else None

    def _unproven(self, op: Op) -> UnsupportedError:
        what = op.origin if op.outputs else "an output"
        return self.places.refusal(f"it cannot be proven that {what} gives the same with a fixed cache", 0)
