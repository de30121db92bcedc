"""Sequences and optionals. They exist only during lowering: a sequence is a list, and an empty optional is None."""

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import dims
from encircle.ir.builder import Builder, axis_of
from encircle.ir.dims import Shape
from encircle.ir.dtypes import BOOL, INT64
from encircle.ir.graph import Value
from encircle.lowering.arguments import fixed, one_int, sizes
from encircle.lowering.families.slicing import cut
from encircle.lowering.indices import wrap_indices
from encircle.lowering.limits import limit_steps
from encircle.lowering.registry import lowering
from encircle.lowering.scope import Body, Item, Node


@lowering("SequenceEmpty")
def sequence_empty(b: Builder, *, dtype: int = 1) -> list[Value]:
    return []


@lowering("SequenceConstruct")
def sequence_construct(b: Builder, *tensors: Value) -> list[Value]:
    return list(tensors)


@lowering("SequenceLength")
def sequence_length(b: Builder, sequence: list[Value]) -> Value:
    return b.constant(len(sequence), INT64)


@lowering("SequenceAt", limits="a constant position, unless all the tensors have one shape")
def sequence_at(b: Builder, sequence: list[Value], position: Value) -> Value:
    if position.is_constant:
        return sequence[_place(position, len(sequence), len(sequence) - 1)]
    unsupported_unless(
        len({x.shape for x in sequence}) == 1, "among tensors of different shapes, the position must be constant"
    )
    return b.gather(b.stack(sequence, 0), wrap_indices(b, b.reshape(position, ()), len(sequence)), 0)


@lowering("SequenceInsert", limits="a constant position")
def sequence_insert(b: Builder, sequence: list[Value], x: Value, position: Value | None = None) -> list[Value]:
    place = _place(position, len(sequence), len(sequence)) if position else len(sequence)
    return [*sequence[:place], x, *sequence[place:]]


@lowering("SequenceErase", limits="a constant position")
def sequence_erase(b: Builder, sequence: list[Value], position: Value | None = None) -> list[Value]:
    place = _place(position or b.constant(-1, INT64), len(sequence), len(sequence) - 1)
    return [*sequence[:place], *sequence[place + 1 :]]


def _place(position: Value, length: int, last: int) -> int:
    place = one_int(position, "the position")
    invalid_unless(-length <= place <= last, "position {} is outside a sequence of {}", place, length)
    return place + length if place < 0 else place


@lowering("SplitToSequence", limits="the number of parts must be known")
def split_to_sequence(
    b: Builder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    if split and split.rank:
        return cut(b, x, axis, sizes(b, split))
    parts = cut(b, x, axis, _chunks(x.shape[axis_of(axis, x.rank)], *(sizes(b, split) if split else [1])))
    return parts if split or keepdims else [b.squeeze(part, axis) for part in parts]


def _chunks(size: dims.Dim, most: dims.Dim) -> Shape:
    invalid_unless(not dims.at_least(0, most), "parts of size {} are none", most)
    (count,) = fixed([dims.ceil_divide(size, most)], "the number of parts")
    limit_steps(count)
    return tuple(most if place < count - 1 else size - most * place for place in range(count))


@lowering("ConcatFromSequence")
def concat_from_sequence(b: Builder, sequence: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    invalid_unless(sequence, "the sequence is empty")
    return b.stack(sequence, axis) if new_axis else b.concat(sequence, axis)


@lowering("SequenceMap")
def sequence_map(b: Builder, sequence: list[Value], *others: Item, body: Body, node: Node) -> tuple[list[Item], ...]:
    columns = [other if isinstance(other, list) else [other] * len(sequence) for other in others]
    rows = [body(b, *inputs) for inputs in zip(sequence, *columns, strict=True)]
    return tuple([row[place] for row in rows] for place in range(len(node.outputs)))


@lowering("Optional")
def optional(b: Builder, item: Item = None, *, type: object = None) -> Item:
    return item


@lowering("OptionalHasElement")
def optional_has_element(b: Builder, item: Item = None) -> Value:
    return b.constant(item is not None, BOOL)


@lowering("OptionalGetElement")
def optional_get_element(b: Builder, item: Item = None) -> Item:
    invalid_unless(item is not None, "the optional is empty")
    return item
