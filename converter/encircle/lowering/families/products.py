"""Matrix products and determinants."""

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import INT32, is_float
from encircle.ir.graph import Value
from encircle.ir.operators.table import common_size
from encircle.lowering.arguments import fixed
from encircle.lowering.registry import lowering


@lowering("MatMul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    """As NumPy's: a vector is a row on the left and a column on the right."""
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
    """Gaussian elimination with partial pivoting. Each step takes away a row and a column."""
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
