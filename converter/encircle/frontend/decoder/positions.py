"""Evaluates the part of a decoder that depends only on the length of the past: masks, angles, learned positions.

Exporters spell that part in many ways. So it is not matched against patterns, but computed for every length.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from encircle.analysis.reach import downstream, producers_of, upstream
from encircle.errors import UnsupportedError
from encircle.ir import INT32, Array, Builder, Constant, Dim, Graph, Op, Value
from encircle.ir.dims import Atom, Expr, evaluate
from encircle.ir.operators import OPERATORS
from encircle.ir.operators.table import ValueRule


class Evaluator:
    """Evaluates a `graph` that reads `count` tokens after `past` earlier ones, for each past that fits `context`."""

    def __init__(self, graph: Graph, past: Expr, count: int, context: int) -> None:
        assert past.atom
        self.count, self.context = count, context
        self._known: list[dict[Atom, int | None]] = [{past.atom: each} for each in range(context - count + 1)]
        self._sizes: dict[Dim, list[int | None]] = {}
        self._order = {op: index for index, op in enumerate(graph.ops)}
        random = [value for op in graph.ops if OPERATORS[op.kind].random for value in op.outputs]
        self._fed = downstream([*graph.inputs, *random], subgraphs=False)
        for op in graph.ops:
            if op.kind == "NAME_VALUES" and all(map(self.is_positional, op.inputs)):
                for known, [array] in zip(self._known, self.arrays(*op.inputs), strict=True):
                    known.update(zip((name.atom for name in op.attrs["names"]), array.ravel().tolist(), strict=True))

    def is_positional(self, value: Value) -> bool:
        """Return whether `value` depends on neither the tokens nor the cache."""
        return value not in self._fed

    def fixed(self, dim: Dim) -> int | None:
        """Return the size of `dim` if it is the same for every length of the past, else None."""
        if isinstance(dim, int):
            return dim
        sizes = self._sizes_of(dim)
        return sizes[0] if len(set(sizes)) == 1 else None

    def is_total(self, dim: Dim) -> bool:
        """Return whether `dim` is the number of all tokens so far."""
        return self._sizes_of(dim) == list(range(self.count, self.context + 1))

    def _sizes_of(self, dim: Dim) -> list[int | None]:
        if dim not in self._sizes:
            self._sizes[dim] = [evaluate(dim, known) for known in self._known]
        return self._sizes[dim]

    def arrays(self, *values: Value) -> Iterator[list[Array]]:
        """Yield the contents of `values` after a past of 0 tokens, of 1 token, and so on."""
        ops = self._ops_behind(values)
        operands = [*values, *(value for op in ops for value in op.inputs)]
        loaded = {value: value.array for value in operands if value.constant}
        symbolic = [value for value in loaded if not value.is_constant]
        for past, known in enumerate(self._known):
            held = dict(loaded)
            for value in symbolic:
                numbers = _at(tuple(loaded[value].flat), known)
                held[value] = np.array(numbers, value.dtype).reshape(loaded[value].shape)
            for op in ops:
                try:
                    held.update(zip(op.outputs, _results(op, [held[x] for x in op.inputs], known), strict=True))
                except (IndexError, ValueError):
                    raise self.refusal(f"{op.origin} runs out of positions", past) from None
            yield [held[value] for value in values]

    def refusal(self, cause: str, past: int) -> UnsupportedError:
        """Return the error for a fault that first shows after `past` tokens."""
        hint = f"--context {past} is the largest that works" if past > 1 and self.count == 1 else ""
        return UnsupportedError(f"--context {self.context}: {cause}", hint=hint)

    def _ops_behind(self, values: tuple[Value, ...]) -> list[Op]:
        ops = sorted(producers_of(upstream(values, subgraphs=False)), key=self._order.__getitem__)
        for op in reversed(ops):
            if not _rule(op) or any(value.quantization for value in op.inputs):
                raise UnsupportedError(f"--context cannot work out what {op.origin} gives at each position")
        return ops


def _rule(op: Op) -> ValueRule | None:
    """Return the operator's value rule. TOPK_V2 needs one here, as the ScatterND in many masks sorts its indices."""
    if op.kind == "TOPK_V2" and op.output.dtype == INT32:
        return _largest
    return OPERATORS[op.kind].evaluate


def _largest(x: Array, k: int) -> list[Array]:
    order = np.argsort(~x, kind="stable")[..., :k]
    return [np.take_along_axis(x, order, -1), order]


def _results(op: Op, arrays: list[Array], known: dict[Atom, int | None]) -> list[Array]:
    rule = _rule(op)
    assert rule
    if op.kind == "FLOOR_MOD" and "wraps_indices" in op.tags and (arrays[0] >= arrays[1]).any():
        raise IndexError  # The remainder wraps negative indices, and would hide one beyond the table.
    with np.errstate(all="ignore"):
        result = rule(*arrays, **{name: _at(attribute, known) for name, attribute in op.attrs.items()})
    parts = result if isinstance(result, list) else [result]
    return [np.asarray(part, value.dtype) for part, value in zip(parts, op.outputs, strict=True)]


def _at(attribute: Any, known: dict[Atom, int | None]) -> Any:
    if isinstance(attribute, tuple):
        return tuple(_at(each, known) for each in attribute)
    if not isinstance(attribute, Expr):
        return attribute
    if (size := evaluate(attribute, known)) is None:
        raise UnsupportedError("--context needs sizes that follow from the number of tokens, not from their values")
    return size


def appends(evaluator: Evaluator, sources: Value, past_at: int, new_at: int) -> bool:
    """Return whether `sources` index the whole past, which starts at `past_at`, and then the new rows at `new_at`."""
    return all(
        np.array_equal(picked, np.r_[past_at : past_at + past, new_at : new_at + evaluator.count])
        for past, [picked] in enumerate(evaluator.arrays(sources))
    )


def looked_up(b: Builder, evaluator: Evaluator, value: Value, positions: Value, reader: Op) -> Value:
    """Return `value` as a constant, or as a lookup in a table with a row for each position."""
    first, *_ = next(evaluator.arrays(value))
    if all(np.array_equal(array, first) for [array] in evaluator.arrays(value)):
        return b.constant(first, value.dtype)
    count, longest = evaluator.count, 0
    spread = first[None] if count == 1 else first
    for axis in (axis for axis, size in enumerate(spread.shape) if size == count):
        table = _table(evaluator, value, axis)
        if len(table) == evaluator.context:
            rows = rows_of(b, table, positions)
            moved = b.move_axis(b.reshape(rows, np.moveaxis(spread, axis, 0).shape), 0, axis)
            return b.reshape(moved, first.shape)
        longest = max(longest, len(table))
    cause = f"what {reader.origin} reads for a token depends on the text's length, as with a rescaled rotary embedding"
    error = evaluator.refusal(cause, 0)
    if longest > count:
        error.hints.append(f"try --context {longest}")
    raise error


def rows_of(b: Builder, table: Array, indices: Value) -> Value:
    """Look rows up in a table that the converter has made. Its key lets the signatures share it."""
    table = np.ascontiguousarray(table)
    key = table.dtype, table.shape, hashlib.blake2b(table.data).digest()
    rows = b.gather(Value.holding(Constant(table.dtype, table.shape, table.view, key=key)), indices, 0)
    return b.tagged(rows, "position_table")


def _table(evaluator: Evaluator, value: Value, axis: int) -> Array:
    """Return a row of `value` along `axis` for each position, up to the first whose row changes with the past."""
    parts: list[Array] = []
    before = None
    for [array] in evaluator.arrays(value):
        rows = (
            array.reshape(1, -1) if evaluator.count == 1 else np.moveaxis(array, axis, 0).reshape(evaluator.count, -1)
        )
        if before is not None and not np.array_equal(rows[:-1], before[1:]):
            break
        parts.append(rows if before is None else rows[-1:].copy())
        before = rows
    return np.concatenate(parts)
