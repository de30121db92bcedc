"""Finds the role of each input of a decoder (tokens, positions, mask, cache or state) from its readers."""

from collections.abc import Callable, Container, Iterator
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


class State(NamedTuple):
    """Describes a tensor of fixed size that each step replaces, such as a recurrent or a convolution's state."""

    past: str
    name: str
    shape: tuple[int, ...]

    def shape_at(self, length: int) -> tuple[int, ...]:
        return self.shape


class InputRoles(NamedTuple):
    """Names the source's inputs by role. `positions` maps each name to the input's rank."""

    tokens: str
    positions: dict[str, int]
    masks: list[str]
    caches: list[Cache]
    states: list[State]
    masks_span_past: bool
    """Without a cache, a mask may cover only the new tokens."""
    reads_one_token: bool
    """The source is written for one token at a time, so it can have no prefill."""

    @property
    def carried(self) -> list[Cache | State]:
        """Each step hands these on to the next."""
        return [*self.caches, *self.states]

    @property
    def knows_positions(self) -> bool:
        """A decoder that has only states cannot tell how many tokens came before."""
        return bool(self.caches or self.positions or self.masks_span_past)


def find_roles(graph: Graph, crossing: Container[str] = ()) -> InputRoles:
    """Return the roles of the inputs of `graph`, which is the source lowered with its dynamic dimensions.

    The inputs named in `crossing` come from an encoder, and have no role here.
    """
    inputs = [value for value in graph.inputs if value.name not in crossing]
    joins = {value: join for value in inputs if (join := _growing_join(value))}
    states = [value for value in inputs if value not in joins and _may_be_state(value)]
    others = [value for value in inputs if value not in joins and value not in states]
    counting = [value for value in others if is_index(value)]
    if not joins and not (states and counting):
        raise UnsupportedError(
            "--context needs a decoder whose cache grows, or that has a state",
            hint="export it with its past keys and values, and give an encoder-decoder by its folder",
        )
    for value in others:
        if value.rank not in (1, 2):
            raise unknown_input(_name(value))
    tokens = _tokens(graph, [value for value in counting if value.rank == 2])
    positions = [value for value in counting if value is not tokens]
    masks = [value for value in others if value not in counting]
    if unknown := [*positions[1:], *masks[1:], *(value for value in masks if value.rank != 2)]:
        raise unknown_input(_name(unknown[0]))
    return InputRoles(
        _name(tokens),
        {_name(value): value.rank for value in positions},
        list(map(_name, masks)),
        _caches(graph, joins),
        [State(_name(value), f"state_{number}", _for_one_text(value)) for number, value in enumerate(states)],
        masks_span_past=any(joins or _length_of(mask) != _length_of(tokens) for mask in masks),
        reads_one_token=tokens.shape[1] == 1,
    )


def _name(value: Value) -> str:
    return value.name or ""


def _length_of(value: Value) -> int | str:
    """Return the size of the last axis, or what the source calls it."""
    size = value.shape[-1]
    return size if isinstance(size, int) else "".join(atom.name for atom in dims.symbols(size))


def unknown_input(name: str) -> UnsupportedError:
    roles = "tokens, positions, a mask, a cache that grows and a state that an output gives back"
    hint = "give an encoder-decoder by its folder" if "encoder" in name else ""
    return UnsupportedError(f"--context: input '{name}' is none of {roles}", hint=hint)


def _may_be_state(value: Value) -> bool:
    """Return whether `value` holds floats, and its one dynamic dimension, if any, is where exporters put the batch."""
    dynamic = [axis for axis, size in enumerate(value.shape) if not isinstance(size, int)]
    return is_float(value.dtype) and (dynamic in ([], [0]) or (dynamic == [1] and value.rank > 2))


def _for_one_text(state: Value) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 1 for size in state.shape)


def _growing_join(past: Value) -> Op | None:
    """Return the CONCATENATION that appends to `past` along a dynamic axis, if it is a cache."""
    if past.rank != 4 or not is_float(past.dtype):
        return None
    readers = _first_readers(past, lambda op, _: op.kind != "CAST")
    join = next((op for op in readers if op.kind == "CONCATENATION"), None)
    return join if join and not isinstance(past.shape[join.attrs["axis"]], int) else None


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
        shape = [1, *join.output.shape[1:]]
        shape[axis] = 0
        if not axis or not dims.is_static(shape) or dims.differ(past.shape[0], 1):
            raise UnsupportedError(f"--context needs a batch of 1 and known heads, but '{past.name}' is {past}")
        sizes = tuple(size for size in shape if isinstance(size, int))
        caches.append(Cache(_name(past), f"kv_cache_{'kv'[number % 2]}_{number // 2}", sizes, axis))
    return caches
