"""Lowers the operators on sequences and optionals, which exist only during lowering.

A sequence is a list, or a `DynamicSequence` if only the run tells what it holds. An empty optional is None.
"""

from collections.abc import Sequence

from encircle.errors import invalid_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Body, Item, Node
from encircle.frontend.lowering.families.slicing import cut
from encircle.frontend.lowering.helpers.arguments import one_int, one_size, sizes, wrap_indices
from encircle.frontend.lowering.helpers.dynamic_sequences import (
    DynamicSequence,
    iterate_sequences,
    packed,
    split_by_sizes,
    split_evenly,
)
from encircle.frontend.onnx.work_limits import limit_steps
from encircle.ir import BOOL, INT64, Builder, Dim, Value, dims
from encircle.ir.builder import axis_of

_ONE_RANK = "tensors of different ranks need a constant position and a known length"


@lowering("SequenceEmpty")
def sequence_empty(b: Builder, *, dtype: int = 1) -> list[Value]:
    return []


@lowering("SequenceConstruct")
def sequence_construct(b: Builder, *tensors: Value) -> list[Value]:
    return list(tensors)


@lowering("SequenceLength")
def sequence_length(b: Builder, sequence: list[Value]) -> Value:
    return b.constant(_length(sequence), INT64)


@lowering("SequenceAt", limits=_ONE_RANK)
def sequence_at(b: Builder, sequence: list[Value], position: Value) -> Value:
    length = _length(sequence)
    if not isinstance(sequence, DynamicSequence):
        if position.is_constant:
            return sequence[_constant_index(position, len(sequence), len(sequence) - 1)]
        if len({x.shape for x in sequence}) == 1:
            return b.gather(b.stack(sequence, 0), wrap_indices(b, b.reshape(position, ()), length), 0)
    return packed(b, sequence).at(b, _index(b, position, length))


@lowering("SequenceInsert", limits=_ONE_RANK)
def sequence_insert(b: Builder, sequence: list[Value], x: Value, position: Value | None = None) -> list[Value]:
    position = position or b.constant(_length(sequence), INT64)
    if isinstance(sequence, DynamicSequence) or (sequence and not position.is_constant):
        index = _index(b, position, _length(sequence))
        return packed(b, sequence).spliced(b, index, index, [x])
    index = _constant_index(position, len(sequence), len(sequence)) if position.is_constant else 0
    return [*sequence[:index], x, *sequence[index:]]


@lowering("SequenceErase", limits=_ONE_RANK)
def sequence_erase(b: Builder, sequence: list[Value], position: Value | None = None) -> list[Value]:
    position = position or b.constant(-1, INT64)
    if isinstance(sequence, DynamicSequence) or not position.is_constant:
        index = _index(b, position, _length(sequence))
        return packed(b, sequence).spliced(b, index, index + 1, [])
    index = _constant_index(position, len(sequence), len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


def _length(sequence: list[Value]) -> Dim:
    return sequence.length if isinstance(sequence, DynamicSequence) else len(sequence)


def _index(b: Builder, position: Value, length: Dim) -> Dim:
    index = one_size(b, position, "the position")
    return dims.if_negative(index, index + length, index)


def _constant_index(position: Value, length: int, last: int) -> int:
    index = one_int(position, "the position")
    invalid_unless(-length <= index <= last, "position {} is outside a sequence of {}", index, length)
    return index + length if index < 0 else index


@lowering("SplitToSequence")
def split_to_sequence(
    b: Builder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis = axis_of(axis, x.rank)
    if split and split.rank:
        return _split_by_list(b, x, axis, split)
    size, most = x.shape[axis], one_size(b, split, "split") if split else 1
    invalid_unless(not dims.at_least(0, most), "parts of size {} are none", most)
    count, keep_axis = dims.ceil_divide(size, most), bool(split or keepdims)
    if isinstance(count, int):
        limit_steps(count)
        parts = cut(b, x, axis, [most if index < count - 1 else size - most * index for index in range(count)])
        return parts if keep_axis else [b.squeeze(part, axis) for part in parts]
    if size % most == 0:
        return split_evenly(b, x, axis, most, keep_axis=keep_axis)
    remaining = b.sub(size, b.mul(b.arange(dims.maximum(count, 0)), most))
    return split_by_sizes(b, x, axis, b.minimum(remaining, most))


def _split_by_list(b: Builder, x: Value, axis: int, split: Value) -> list[Value]:
    if split.is_static:
        return cut(b, x, axis, sizes(b, split))
    # PyTorch's repeat_interleave splits by a list of ones, and then relies on the shape of the parts.
    repeated = split.made_by("BROADCAST_TO")
    size = repeated.inputs[0].scalar if repeated else None
    return split_evenly(b, x, axis, int(size)) if size else split_by_sizes(b, x, axis, split)


@lowering("ConcatFromSequence")
def concat_from_sequence(b: Builder, sequence: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, DynamicSequence):
        return sequence.stacked(b, axis) if new_axis else sequence.concatenated(b, axis)
    invalid_unless(sequence, "the sequence is empty")
    return b.stack(sequence, axis) if new_axis else b.concat(sequence, axis)


@lowering("SequenceMap")
def sequence_map(b: Builder, sequence: list[Value], *others: Item, body: Body, node: Node) -> tuple[Item, ...]:
    inputs, empty = (sequence, *others), [list[Value]() for _ in node.outputs]

    def step(b: Builder, index: Value, before: Sequence[Item]) -> tuple[list[Item], list[Value], None]:
        results = body(b, *(sequence_at(b, item, index) if isinstance(item, list) else item for item in inputs))
        after: list[Item] = []
        for collected, result in zip(before, results, strict=True):
            invalid_unless(isinstance(result, Value), "its body must give tensors")
            assert isinstance(collected, list) and isinstance(result, Value)
            after.append(sequence_insert(b, collected, result))
        return after, [], None

    if isinstance(sequence, DynamicSequence):
        return tuple(iterate_sequences(b, sequence.length, empty, step, None))
    mapped: Sequence[Item] = empty
    for position in range(len(sequence)):
        mapped = step(b, b.constant(position, INT64), mapped)[0]
    return tuple(mapped)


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
