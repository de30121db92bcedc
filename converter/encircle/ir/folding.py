"""Folds constants: works out the results of an operator whose inputs are all known."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from encircle.errors import InvalidModelError, UnsupportedError
from encircle.ir.budget import Allowance
from encircle.ir.constants import SMALL_BYTES, Constant
from encircle.ir.dims import Expr, terms
from encircle.ir.dtypes import Array
from encircle.ir.graph import Origin
from encircle.ir.operators import OPERATORS
from encircle.ir.operators.table import Result, UndecidedError

GROWTH_LIMIT = 16 << 20
"""A result above this many bytes that is also larger than its inputs is left to the runtime."""
RECIPE_LIMIT = 48
"""A recipe of more steps is worked out at once, which bounds both recursion and repeated work."""
FREE_BYTES = 512
"""Folds as small as this are always made: they are the arithmetic of shapes."""
MAX_TERMS = 64
"""A longer sum of dynamic dimensions is left to the runtime, since each step on it costs as much as all its terms."""
_PYTHON_WORK = 256
"""Dynamic dimensions and math.erf go through Python, which is this much slower than NumPy."""


def holds_symbols(attribute: object) -> bool:
    """Return whether an attribute has a dynamic dimension, at any depth of tuples."""
    return isinstance(attribute, Expr) or (isinstance(attribute, tuple) and any(map(holds_symbols, attribute)))


def fold(
    kind: str,
    inputs: Sequence[Constant],
    attrs: Mapping[str, Any],
    results: Sequence[Result],
    origin: Origin,
    allowance: Allowance,
) -> list[Constant] | None:
    """Return the operator's results as constants, or None to leave it to the runtime."""
    if kind == "TRANSPOSE" and not inputs[0].small:
        return _transposed(inputs[0], attrs["perm"], allowance)
    symbolic = any(constant.symbolic for constant in inputs)
    rule = OPERATORS[kind].evaluate_dims if symbolic else OPERATORS[kind].evaluate
    if rule is None or holds_symbols(tuple(attrs.values())):
        return None
    forms = [(dtype, cast(tuple[int, ...], tuple(shape))) for dtype, shape in results]
    nbytes = sum(math.prod(shape) * dtype.itemsize for dtype, shape in forms)
    input_bytes = sum(constant.nbytes for constant in inputs)
    if nbytes > (SMALL_BYTES if symbolic else max(GROWTH_LIMIT, 4 * input_bytes)):
        return None
    if symbolic and any(map(_has_long_sum, inputs)):
        return None
    run = functools.partial(_evaluate, rule, inputs, attrs, origin, symbolic)
    cost = 1 + sum(constant.cost for constant in inputs)
    work = sum(constant.nbytes if constant.small else constant.work for constant in inputs)
    work += nbytes * (_PYTHON_WORK if symbolic else _work_per_byte(kind, inputs, attrs))
    if symbolic or cost > RECIPE_LIMIT or max(nbytes, input_bytes) <= SMALL_BYTES:
        is_free = nbytes <= FREE_BYTES and input_bytes <= SMALL_BYTES
        if not (is_free or allowance.pay_for_fold(nbytes, work)):
            return None
        try:
            return [Constant.of(array, dtype) for array, (dtype, _) in zip(run(), forms, strict=True)]
        except UndecidedError:
            return None

    def make(position: int) -> Array:
        return Constant.of(run()[position], forms[position][0]).load()

    recipe = (kind, *attrs.items(), *(constant.key for constant in inputs))
    if not allowance.pay_for_fold(nbytes, work * len(forms), recipe):  # Each result runs the whole recipe.
        return None
    return [
        Constant(dtype, shape, functools.partial(make, position), cost=cost, work=work, key=(recipe, position))
        for position, (dtype, shape) in enumerate(forms)
    ]


def _has_long_sum(constant: Constant) -> bool:
    return constant.symbolic and any(len(terms(dim)) > MAX_TERMS for dim in constant.load().flat)


def _work_per_byte(kind: str, inputs: Sequence[Constant], attrs: Mapping[str, Any]) -> int:
    """Estimate how much longer a result takes to compute than to write. NumPy multiplies only floats quickly."""
    if kind == "BATCH_MATMUL":
        depth = inputs[0].shape[-2 if attrs["adj_x"] else -1]
        return 1 + depth // (128 if inputs[0].dtype.kind == "f" else 2)
    return _PYTHON_WORK if kind == "ERF" else 1


def _transposed(constant: Constant, perm: tuple[int, ...], allowance: Allowance) -> list[Constant] | None:
    """Fold a transpose, merged with any before it, so that tied weights in one order are one constant again."""
    if constant.transposes:
        constant, first = constant.transposes
        perm = tuple(first[axis] for axis in perm)
    if list(perm) == sorted(perm):
        return [constant]
    if not allowance.pay_for_fold(constant.nbytes, constant.work, (constant, perm)):
        return None
    shape, key = tuple(constant.shape[axis] for axis in perm), None if constant.ends else (constant.key, perm)
    result = Constant(
        constant.dtype,
        shape,
        lambda: constant.load().transpose(perm),
        cost=constant.cost + 1,
        work=constant.work,
        key=key,
    )
    result.transposes, result.ends = (constant, perm), constant.ends
    return [result]


def _evaluate(
    rule: Callable[..., Any], inputs: Sequence[Constant], attrs: Mapping[str, Any], origin: Origin, symbolic: bool
) -> list[Array]:
    arrays = [constant.load().astype(object) if symbolic else constant.load() for constant in inputs]
    try:
        with np.errstate(all="ignore"):
            result = rule(*arrays, **attrs)
    except (IndexError, ZeroDivisionError) as error:
        raise InvalidModelError(f"{origin} cannot be computed: {error}") from error
    except ValueError as error:  # NumPy declines some things that runtimes define, such as the maximum of nothing.
        raise UnsupportedError(f"{origin} cannot be computed: {error}") from error
    return [np.asarray(part, object if symbolic else None) for part in (result if type(result) is list else [result])]
