"""Matrix products."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import is_float
from encircle.ir.graph import Value
from encircle.ir.operators.table import expect
from encircle.lowering.arguments import require
from encircle.lowering.registry import lowering


@lowering("MatMul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    """As NumPy's: a vector is a row on the left and a column on the right."""
    expect(x.rank and y.rank, "a scalar is no matrix")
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
    expect(x.rank == y.rank == 2, "the factors must be matrices, not {} and {}", list(x.shape), list(y.shape))
    whole = alpha.is_integer() and beta.is_integer()
    require(is_float(x.dtype) or whole, "alpha and beta must be whole numbers for integer matrices")
    product = _scaled(b, b.matmul(x, y, adj_x=bool(transA), adj_y=bool(transB)), alpha)
    return b.add(product, _scaled(b, addend, beta)) if addend and beta else product


def _scaled(b: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else b.mul(x, factor)
