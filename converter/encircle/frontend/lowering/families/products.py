"""Lowers matrix products, Einsum and determinants."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.helpers.arguments import fixed
from encircle.ir import INT32, Builder, Shape, Value, dims, is_float
from encircle.ir.operators.table import common_size


@lowering("MatMul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    """Multiply as NumPy does: a vector is a row on the left and a column on the right."""
    invalid_unless(x.rank and y.rank, "a scalar is no matrix")
    if y.rank == 1:
        return b.squeeze(matmul(b, x, b.unsqueeze(y, 1)), -1)
    if x.rank == 1:
        return b.squeeze(b.matmul(b.unsqueeze(x, 0), y), -2)
    return b.matmul(x, y)


@lowering("Gemm", limits="for integers, alpha and beta are whole numbers")
def gemm(
    b: Builder,
    x: Value,
    y: Value,
    addend: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    broadcast: int = 0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    invalid_unless(y.rank == 2, "the second factor must be a matrix, not {}", list(y.shape))
    whole = alpha.is_integer() and beta.is_integer()
    unsupported_unless(is_float(x.dtype) or whole, "alpha and beta must be whole numbers for integer matrices")
    if x.rank == 1:
        product = b.squeeze(b.matmul(b.unsqueeze(x, 0), y, adj_y=bool(transB)), 0)
    else:
        product = b.matmul(x, y, adj_x=bool(transA), adj_y=bool(transB))
    product = _scaled(b, product, alpha)
    return b.add(product, _scaled(b, addend, beta)) if addend and beta else product


def _scaled(b: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else b.mul(x, factor)


@lowering("GroupedMatMul")
def grouped_matmul(
    b: Builder, x: Value, weights: Value, group_indices: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    """Multiply by every group and then pick, since picking first would copy a matrix for each token."""
    matrices = weights if transB else b.transpose(weights, (0, 2, 1))
    (groups, columns, depth), tokens = matrices.shape, x.shape[0]
    products = b.matmul(x, b.reshape(matrices, (groups * columns, depth)), adj_y=True)
    if bias:
        products = b.add(products, b.reshape(bias, [groups * columns]))
    rows = b.add(b.unsqueeze(b.mul(b.arange(tokens), groups), 1), b.cast(group_indices, INT32))
    return b.gather(b.reshape(products, (tokens * groups, columns)), rows, 0)


@lowering("Det", limits="the matrices have a known size")
def determinant(b: Builder, x: Value) -> Value:
    """Compute determinants by Gaussian elimination with partial pivoting. Each step removes a row and a column."""
    [order] = fixed([common_size(x.shape[-2], x.shape[-1], "the sides of the matrix")], "the size of the matrix")
    rest = b.reshape(x, (dims.product(x.shape[:-2]), order, order))
    result = b.full((rest.shape[0], 1, 1), 1, x.dtype)
    for size in range(order, 1, -1):
        best = b.unsqueeze(b.emit("ARG_MAX", b.emit("ABS", b.slice(rest, 2, 0, 1)), axis=1), 1)
        chosen = b.equal(best, b.unsqueeze(b.arange(size), 1))
        pivot, pivot_row = b.split(b.reduce("SUM", b.select(chosen, rest, 0), [1]), 2, [1, size - 1])
        others = b.slice(b.select(chosen, b.slice(rest, 1, 0, 1), rest), 1, 1, size)
        column, block = b.split(others, 2, [1, size - 1])
        rest = b.sub(block, b.mul(b.div(column, b.select(b.equal(pivot, 0), 1, pivot)), pivot_row))
        result = b.mul(result, b.select(b.equal(best, 0), pivot, b.emit("NEG", pivot)))
    return b.reshape(b.mul(result, rest) if order else result, x.shape[:-2])


class _Term(NamedTuple):
    """Holds an operand of Einsum, with a label for each axis."""

    value: Value
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> Shape:
        """Return the size of each label's axis, and 1 for an absent label."""
        return tuple(self.value.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels)

    def arranged(self, b: Builder, labels: Sequence[str]) -> Value:
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return b.reshape(b.transpose(self.value, order), self.sizes(labels))


@lowering("Einsum")
def einsum(b: Builder, *operands: Value, equation: str) -> Value:
    spellings, wanted = _parse(equation, [operand.rank for operand in operands])
    result, *pending = (_distinct(b, operand, labels) for operand, labels in zip(operands, spellings, strict=True))
    while pending:
        other = pending.pop(0)
        needed = {*wanted, *(label for term in pending for label in term.labels)}
        result = _summed(b, result, needed.union(other.labels))
        result = _product(b, result, _summed(b, other, needed.union(result.labels)), needed)
    return _summed(b, result, wanted).arranged(b, wanted)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return the labels of each operand and of the result. The axes under an ellipsis are numbered from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    spellings = left.split(",")
    invalid_unless(len(spellings) == len(ranks), "'{}' does not have {} operands", equation, len(ranks))
    hidden = [rank - len(spelling.replace("...", "")) for spelling, rank in zip(spellings, ranks, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(mark for mark, count in Counter(left).items() if mark.isalpha() and count == 1))
    inputs, wanted = list(map(_labels, spellings, hidden)), _labels(right, max(hidden))
    fits = list(map(len, inputs)) == list(ranks) and set(wanted) <= {label for labels in inputs for label in labels}
    invalid_unless(
        fits and len(set(wanted)) == len(wanted), "'{}' does not fit operands of ranks {}", equation, list(ranks)
    )
    return inputs, wanted


def _labels(spelling: str, hidden: int) -> list[str]:
    before, ellipsis, after = spelling.partition("...")
    return [*before, *(f"#{index}" for index in range(hidden, 0, -1) if ellipsis), *after]


def _distinct(b: Builder, x: Value, labels: list[str]) -> _Term:
    """Take the diagonal where a label repeats. Axes of size 1 go, which settles their broadcasting."""
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(x.rank) if axis not in pair]
        size = common_size(x.shape[pair[0]], x.shape[pair[1]], f"the axes '{repeated[0]}'")
        flat = b.reshape(b.transpose(x, others + pair), [*(x.shape[axis] for axis in others), size * size])
        x = b.gather(flat, b.mul(b.arange(size), size + 1), -1)
        labels = [*(labels[axis] for axis in others), repeated[0]]
    kept = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    return _Term(b.reshape(x, [x.shape[axis] for axis in kept]), [labels[axis] for axis in kept])


def _summed(b: Builder, term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(
        b.reduce("SUM", term.value, axes, keep_dims=False), [label for label in term.labels if label in needed]
    )


def _product(b: Builder, left: _Term, right: _Term, needed: Collection[str]) -> _Term:
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
    labels = batch + rows + columns
    if not inner:
        return _Term(b.mul(left.arranged(b, labels), right.arranged(b, labels)), labels)
    product = b.matmul(_matrices(b, left, batch, rows, inner), _matrices(b, right, batch, inner, columns))
    return _Term(b.reshape(product, product.shape[:-2] + left.sizes(rows) + right.sizes(columns)), labels)


def _matrices(b: Builder, term: _Term, batch: list[str], rows: list[str], columns: list[str]) -> Value:
    shape = (*term.sizes(batch), dims.product(term.sizes(rows)), dims.product(term.sizes(columns)))
    return b.reshape(term.arranged(b, batch + rows + columns), shape)
