"""Constant folding: the results of an operator whose inputs are all known."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from encircle.errors import InvalidModelError
from encircle.ir.allowance import FREE_BYTES, Allowance
from encircle.ir.constants import SMALL_BYTES, Constant
from encircle.ir.dims import Expr
from encircle.ir.dtypes import Array
from encircle.ir.graph import Origin
from encircle.ir.operators import OPERATORS
from encircle.ir.operators.table import Result, UndecidedError

GROWTH_LIMIT = 16 << 20
"""A result above this many bytes that is also larger than its inputs is left to the runtime."""
RECIPE_LIMIT = 48
"""A recipe of more steps is worked out at once, which bounds both recursion and repeated work."""
_SYMBOL_WORK = 256  # open dimensions are Python objects, and that much slower than numbers


def holds_symbols(setting: object) -> bool:
    return isinstance(setting, Expr) or (isinstance(setting, tuple) and any(map(holds_symbols, setting)))


def fold(
    kind: str,
    inputs: Sequence[Constant],
    attrs: Mapping[str, Any],
    results: Sequence[Result],
    origin: Origin,
    allowance: Allowance,
) -> list[Constant] | None:
    """None leaves the operator to the runtime."""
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
    run = functools.partial(_evaluate, rule, inputs, attrs, origin, symbolic)
    cost = 1 + sum(constant.cost for constant in inputs)
    work = nbytes + sum(constant.nbytes if constant.small else constant.work for constant in inputs)
    if kind == "BATCH_MATMUL":
        work += _product_work(inputs[0], forms[0][1], attrs["adj_x"])
    if symbolic or cost > RECIPE_LIMIT or max(nbytes, input_bytes) <= SMALL_BYTES:
        is_free = nbytes <= FREE_BYTES and input_bytes <= SMALL_BYTES
        if not (is_free or allowance.spend(nbytes, work * _SYMBOL_WORK if symbolic else work)):
            return None
        try:
            return [Constant.of(array, dtype) for array, (dtype, _) in zip(run(), forms, strict=True)]
        except UndecidedError:
            return None

    def make(place: int) -> Array:
        return Constant.of(run()[place], forms[place][0]).load()

    recipe = (kind, *attrs.items(), *(constant.key for constant in inputs))
    if not allowance.spend(nbytes, work * len(forms), recipe):  # each result runs the whole recipe
        return None
    return [
        Constant(dtype, shape, functools.partial(make, place), cost=cost, work=work, key=(recipe, place))
        for place, (dtype, shape) in enumerate(forms)
    ]


def _product_work(x: Constant, shape: tuple[int, ...], adj_x: bool) -> int:
    """The one rule that takes longer than reading and writing. NumPy is quick at it only for floats."""
    products = math.prod(shape) * x.shape[-2 if adj_x else -1]
    return products // 32 if x.dtype.kind == "f" else products * 2


def _transposed(constant: Constant, perm: tuple[int, ...], allowance: Allowance) -> list[Constant] | None:
    """Transposes in a row are merged, so that tied weights that come back to one order are one constant again."""
    if constant.transposes:
        constant, first = constant.transposes
        perm = tuple(first[axis] for axis in perm)
    if list(perm) == sorted(perm):
        return [constant]
    if not allowance.spend(constant.nbytes, constant.work, (constant, perm)):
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
    except (IndexError, ValueError, ZeroDivisionError) as error:
        raise InvalidModelError(f"{origin} cannot be computed: {error}") from error
    return [np.asarray(part, object if symbolic else None) for part in (result if type(result) is list else [result])]
