"""Finds the role of each input of a decoder (tokens, positions, mask or cache) from the operators that read it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from encircle.errors import UnsupportedError
from encircle.ir import BOOL, Graph, Op, Value, dims, is_float

_SUMS = ("SUM", "CUMSUM")
_USES = ("GATHER", "COS", "SIN", "SOFTMAX", *_SUMS)


class Cache(NamedTuple):
    """Describes the keys or the values of one layer. `shape` has 0 on the `axis` that grows."""

    past: str
    name: str
    shape: tuple[int, ...]
    axis: int

    def shape_at(self, length: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])


class InputRoles(NamedTuple):
    """Names the source's inputs by role. `positions` maps each name to the input's rank."""

    tokens: str
    positions: dict[str, int]
    masks: list[str]
    caches: list[Cache]


def find_roles(graph: Graph) -> InputRoles:
    """Return the roles of the inputs of `graph`, which is the source lowered with its dynamic dimensions."""
    joins = {value: _join_of(value) for value in graph.inputs if value.rank == 4 and is_float(value.dtype)}
    if not any(joins.values()):
        is_merged = any(op.kind == "IF" for op in graph.ops)
        advice = "choose that branch with --constant" if is_merged else "export it with its past keys and values"
        raise UnsupportedError("--context needs a decoder whose cache grows", hint=advice)
    others = [value for value in graph.inputs if not joins.get(value)]
    for value in others:
        if value.rank not in (1, 2):
            raise _unknown(value)
    counting = [value for value in others if is_index(value)]
    tokens = _tokens(graph, [value for value in counting if value.rank == 2])
    positions = [value for value in counting if value is not tokens]
    masks = [value for value in others if value not in counting]
    if unknown := [*positions[1:], *masks[1:], *(value for value in masks if value.rank != 2)]:
        raise _unknown(unknown[0])
    caches = _caches(graph, {past: join for past, join in joins.items() if join})
    return InputRoles(_name(tokens), {_name(value): value.rank for value in positions}, list(map(_name, masks)), caches)


def _name(value: Value) -> str:
    return value.name or ""


def _unknown(value: Value) -> UnsupportedError:
    return UnsupportedError(
        f"--context: input '{value.name}' is none of tokens, positions, a mask and a cache that grows",
        hint="give it a value with --constant",
    )


def _join_of(past: Value) -> Op | None:
    readers = _first_readers(past, lambda op, _: op.kind != "CAST")
    return next((op for op in readers if op.kind == "CONCATENATION"), None)


def _first_readers(start: Value, is_end: Callable[[Op, Value], bool]) -> Iterator[Op]:
    """Yield the first operator on each path from `start` for which `is_end` holds. Paths stop at booleans."""
    pending, seen = [start], {start}
    while pending:
        value = pending.pop()
        for op in value.users:
            if is_end(op, value):
                yield op
            else:
                fresh = [result for result in op.outputs if result not in seen and result.dtype != BOOL]
                seen.update(fresh)
                pending += fresh


def _uses(value: Value) -> list[Op]:
    """Return the first operators that sum `value`, index a table with it, take it as an angle or apply a softmax."""

    def is_end(op: Op, operand: Value) -> bool:
        return op.kind in _USES and not (op.kind == "GATHER" and operand is op.inputs[0])

    return list(_first_readers(value, is_end))


def is_index(value: Value) -> bool:
    """Return whether `value` holds tokens or positions: it picks rows or gives angles, and is not summed."""
    kinds = {op.kind for op in _uses(value)}
    return value.dtype.kind in "iu" and kinds.isdisjoint(_SUMS) and not kinds.isdisjoint(("GATHER", "COS", "SIN"))


def _tokens(graph: Graph, candidates: list[Value]) -> Value:
    found, _ = token_candidates(graph, candidates)
    if len(found) != 1:
        raise UnsupportedError("--context cannot tell which input holds the tokens that the embedding looks up")
    return found[0]


def token_candidates(graph: Graph, candidates: list[Value]) -> tuple[list[Value], int]:
    """Return the inputs that index a table with a row for each logit, or else the longest table, and its length."""
    widths = {value.shape[-1] for value in graph.outputs if value.rank in (2, 3)}

    def claim(value: Value) -> tuple[bool, int]:
        rows = [op.inputs[0].shape[op.attrs["axis"]] for op in _uses(value) if op.kind == "GATHER"]
        return max(((count in widths, count) for count in rows if isinstance(count, int)), default=(False, 0))

    best = max(map(claim, candidates), default=(False, 0))
    found = [value for value in candidates if claim(value) == best and best[1]]
    if len(found) > 1:  # With two tables of one length, only the names can tell.
        found = [value for value in found if "pos" not in _name(value).lower()]
    return found, best[1]


def _caches(graph: Graph, joins: dict[Value, Op]) -> list[Cache]:
    """Return the caches in the order of their first products, which in each layer is keys and then values."""
    order = {op: index for index, op in enumerate(graph.ops)}

    def first_product(past: Value) -> int:
        products = _first_readers(past, lambda op, _: op.kind == "BATCH_MATMUL")
        return min((order[op] for op in products), default=len(order))

    caches = []
    for number, past in enumerate(sorted(joins, key=first_product)):
        join = joins[past]
        axis = join.attrs["axis"]
        if isinstance(past.shape[axis], int):
            raise UnsupportedError(f"--context needs a dynamic length of '{past.name}', but it is {past.shape[axis]}")
        shape = [1, *join.output.shape[1:]]
        shape[axis] = 0
        if not axis or not dims.is_static(shape) or dims.differ(past.shape[0], 1):
            raise UnsupportedError(f"--context needs a batch of 1 and known heads, but '{past.name}' is {past}")
        sizes = tuple(size for size in shape if isinstance(size, int))
        caches.append(Cache(_name(past), f"kv_cache_{'kv'[number % 2]}_{number // 2}", sizes, axis))
    return caches
