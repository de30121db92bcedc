"""Represents a sequence whose length or order is known only at run time by two tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from encircle.errors import invalid_unless, needs_fixed_sizes, unsupported_unless
from encircle.frontend.lowering.engine.branch_joining import Item
from encircle.ir import INT32, Builder, Dim, DType, Shape, Value, control_flow, dims
from encircle.ir.builder import axis_of
from encircle.ir.control_flow import Turn, iterate
from encircle.ir.operators.table import replaced

Step = Callable[[Builder, Value, Sequence[Item]], tuple[Sequence[Item], Sequence[Value], Value | None]]
"""A step takes its index and the state. It returns the next state, the rows, and whether to go on, as in `Turn`."""


class Form(NamedTuple):
    """Holds what the tensors of a sequence have in common. A size in which they may differ is None."""

    dtype: DType
    sizes: tuple[Dim | None, ...]
    leading_axis: int = 0
    """Each tensor is stored with this axis first, so that splitting and joining along it is a reshape."""

    def covering(self, other: Form) -> Form:
        is_alike = (self.dtype, len(self.sizes)) == (other.dtype, len(other.sizes))
        unsupported_unless(is_alike, "a sequence that depends on the data needs tensors of one type and rank")
        sizes = tuple(size if size == found else None for size, found in zip(self.sizes, other.sizes, strict=True))
        return self._replace(sizes=sizes)


class DynamicSequence(list[Value]):
    """Holds a sequence as its flat `elements` and a `table` with each tensor's number of elements and shape.

    It is a list only to count as a sequence. Whatever asks for its tensors one by one is refused.
    """

    def __init__(self, form: Form, elements: Value, table: Value) -> None:
        self.form, self.elements, self.table = form, elements, table

    def _refuse(self, *_: object) -> NoReturn:
        raise needs_fixed_sizes("the length of the sequence must be known here, and so must any size that decides it")

    __iter__ = __len__ = __getitem__ = _refuse

    @property
    def length(self) -> Dim:
        return self.table.shape[0]

    def at(self, b: Builder, index: Dim) -> Value:
        shape, start = self._shape_at(b, index), self._start(b, index)
        return self._unflattened(b, b.slice(self.elements, 0, start, start + dims.product(shape)), shape)

    def spliced(self, b: Builder, begin: Dim, end: Dim, tensors: Sequence[Value]) -> DynamicSequence:
        """Return the sequence with `tensors` in place of those from `begin` to `end`."""
        new = _packed_list(b, tensors, self.form)
        elements = _spliced(b, self.elements, self._start(b, begin), self._start(b, end), new.elements)
        return DynamicSequence(new.form, elements, _spliced(b, self.table, begin, end, new.table))

    def stacked(self, b: Builder, axis: int) -> Value:
        shape, leading = self._shape_at(b, 0), self.form.leading_axis
        rows = b.reshape(self.elements, (self.length, *_leading_first(shape, leading)))
        return b.move_axis(b.move_axis(rows, 1, 1 + leading) if leading else rows, 0, axis)

    def concatenated(self, b: Builder, axis: int) -> Value:
        axis, shape = axis_of(axis, len(self.form.sizes)), self._shape_at(b, 0)
        size = self.form.sizes[axis]
        total = self._sum(b, 1 + axis, self.length) if size is None else size * self.length
        joined = replaced(shape, axis, total)
        if axis == self.form.leading_axis:
            return self._unflattened(b, self.elements, joined)
        if size is not None:
            return b.reshape(self.stacked(b, axis), joined)

        def append(body: Builder, index: Value, state: Sequence[Value]) -> Turn:
            part = body.move_axis(self.at(body, body.as_dims(index)[0]), axis, 0)
            return Turn([body.concat([state[0], body.reshape(part, [part.size])], 0)])

        [flat], _ = iterate(b, self.length, [b.constant([], self.form.dtype)], append)
        return b.move_axis(b.reshape(flat, _leading_first(joined, axis)), 0, axis)

    def _shape_at(self, b: Builder, index: Dim) -> Shape:
        sizes = self.form.sizes
        found = b.as_dims(b.gather(self.table, b.constant(index, INT32), 0))[1:] if None in sizes else [0] * len(sizes)
        return tuple(dims.maximum(own, 0) if size is None else size for size, own in zip(sizes, found, strict=True))

    def _start(self, b: Builder, index: Dim) -> Dim:
        """Return the number of elements in the tensors before `index`."""
        if index == self.length:
            return self.elements.size
        if None not in self.form.sizes:
            return index * dims.product(self._shape_at(b, index))
        return 0 if index == 0 else self._sum(b, 0, index)

    def _sum(self, b: Builder, column: int, rows: Dim) -> Dim:
        is_counted = b.cast(b.less(b.arange(self.length), rows), INT32)
        total = b.reduce("SUM", b.mul(b.gather(self.table, column, 1), is_counted), [0])
        return dims.maximum(b.as_dims(total)[0], 0)

    def _unflattened(self, b: Builder, flat: Value, shape: Shape) -> Value:
        leading = self.form.leading_axis
        stored = b.reshape(flat, _leading_first(shape, leading))
        return b.move_axis(stored, 0, leading) if leading else stored


def _leading_first(shape: Shape, axis: int) -> Shape:
    return (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])


def _flattened(b: Builder, x: Value, leading_axis: int) -> Value:
    return b.reshape(b.move_axis(x, leading_axis, 0) if leading_axis else x, [x.size])


def _spliced(b: Builder, x: Value, begin: Dim, end: Dim, new: Value) -> Value:
    after = [] if end == x.shape[0] else [b.slice(x, 0, end, x.shape[0])]
    return b.concat([b.slice(x, 0, 0, begin), new, *after], 0)


def _form_of(sequence: list[Value], known: Form | None = None) -> Form | None:
    """Return the form that covers both `known` and the sequence. An empty list has none."""
    forms = [sequence.form] if isinstance(sequence, DynamicSequence) else [Form(x.dtype, x.shape) for x in sequence]
    for form in forms:
        known = known.covering(form) if known else form
    return known


def _packed_list(b: Builder, tensors: Sequence[Value], form: Form) -> DynamicSequence:
    for x in tensors:
        form = form.covering(Form(x.dtype, x.shape))
    elements = b.concat([b.constant([], form.dtype), *(_flattened(b, x, form.leading_axis) for x in tensors)], 0)
    table = b.sizes([size for x in tensors for size in (x.size, *x.shape)])
    return DynamicSequence(form, elements, b.reshape(table, (len(tensors), 1 + len(form.sizes))))


def packed(b: Builder, sequence: list[Value], form: Form | None = None) -> DynamicSequence:
    """Return any sequence as a dynamic one, whose tensors are stored as `form` says."""
    form = _form_of(sequence, form)
    invalid_unless(form, "the sequence is empty")
    assert form
    if not isinstance(sequence, DynamicSequence):
        return _packed_list(b, sequence, form)
    is_alike = sequence.form.leading_axis == form.leading_axis
    unsupported_unless(is_alike, "a loop cannot replace its sequence by one that is split along another axis")
    return sequence


def split_evenly(b: Builder, x: Value, axis: int, size: Dim, *, keep_axis: bool = True) -> DynamicSequence:
    """Split `x` into parts of one `size`, which divides the axis."""
    shape = replaced(x.shape, axis, size) if keep_axis else (*x.shape[:axis], *x.shape[axis + 1 :])
    table = b.broadcast_to(b.sizes([dims.product(shape), *shape]), (x.shape[axis] // size, 1 + len(shape)))
    return DynamicSequence(Form(x.dtype, shape, axis if keep_axis else 0), _flattened(b, x, axis), table)


def split_by_sizes(b: Builder, x: Value, axis: int, sizes: Value) -> DynamicSequence:
    others = replaced(x.shape, axis, 1)
    per_index = b.sizes([dims.product(others), *(int(index == axis) for index in range(x.rank))])
    common = b.sizes([0, *replaced(x.shape, axis, 0)])
    table = b.add(b.mul(b.unsqueeze(b.cast(sizes, INT32), 1), per_index), common)
    form = Form(x.dtype, (*x.shape[:axis], None, *x.shape[axis + 1 :]), axis)
    return DynamicSequence(form, _flattened(b, x, axis), table)


def iterate_sequences(b: Builder, count: Dim, state: Sequence[Item], step: Step, proceed: Value | None) -> list[Item]:
    """Return the last state and the stacked rows of a loop whose state holds sequences.

    Only the body shows what a sequence will hold, so it is lowered again until the forms cover all that it makes.
    """
    start = dims.Moment()
    forms = [_form_of(item) if isinstance(item, list) else None for item in state]
    widened = forms

    def turn(body: Builder, index: Value, before: Sequence[Value]) -> Turn:
        nonlocal widened
        after, rows, again = step(body, index, _regrouped(before, state, forms))
        widened = [_widened(*each, start) for each in zip(state, after, forms, strict=True)]
        return Turn(_tensors(body, after, forms), rows, again)

    while True:
        attempt = b.nested()
        last, stacks = iterate(attempt, count, _tensors(attempt, state, forms), turn, proceed=proceed)
        if widened == forms:
            control_flow.inline(b, attempt)
            return [*_regrouped(last, state, forms), *stacks]
        control_flow.discard(attempt)
        forms = widened


def _widened(before: Item, after: Item, form: Form | None, start: dims.Moment) -> Form | None:
    """Return the form after a step. A size that the step computes may differ in the next one, and becomes None."""
    is_alike = any(isinstance(before, kind) and isinstance(after, kind) for kind in (Value, list))
    unsupported_unless(is_alike, "a loop that carries an empty optional needs a known number of steps")
    form = _form_of(after, form) if isinstance(after, list) else None
    if form is None:
        return None
    return form._replace(sizes=tuple(size if size is not None and start.knows(size) else None for size in form.sizes))


def _tensors(b: Builder, items: Sequence[Item], forms: Sequence[Form | None]) -> list[Value]:
    tensors = []
    for item, form in zip(items, forms, strict=True):
        if isinstance(item, Value):
            tensors.append(item)
        elif form and item is not None:
            sequence = packed(b, item, form)
            tensors += [sequence.elements, sequence.table]
    return tensors


def _regrouped(tensors: Sequence[Value], like: Sequence[Item], forms: Sequence[Form | None]) -> list[Item]:
    rest = iter(tensors)
    items: list[Item] = []
    for item, form in zip(like, forms, strict=True):
        if form:
            items.append(DynamicSequence(form, next(rest), next(rest)))
        else:
            items.append(next(rest) if isinstance(item, Value) else item)
    return items
