"""Which float operators a target has an integer kernel for, in the form and at the rank that they have."""

from collections.abc import Collection
from dataclasses import replace

from encircle.ir.dtypes import FLOAT32, DType
from encircle.ir.graph import Op
from encircle.ir.operators import OPERATORS
from encircle.targets.spec.target import Target


class Offer:
    """`views` are targets that take an operator in float exactly where the real one takes it in one of `dtypes`.

    So `fit`'s rewrites can lead to integer kernels before there are any scales. A fallback has the second view.
    """

    def __init__(self, target: Target, *dtypes: DType) -> None:
        self.views = [_view(target, dtypes, OPERATORS)]
        if target.fallback:
            spare = {kind for kind in OPERATORS if leaves_to_fallback(target, kind)}
            self.views.append(_view(target.fallback, dtypes, spare))

    def takes(self, op: Op) -> bool:
        return any(view.takes(op) for view in self.views)


def leaves_to_fallback(target: Target, kind: str) -> bool:
    """A delegate's float kernel is worth more than the CPU's integer one."""
    return kind not in target.operators or FLOAT32 not in target.operators[kind].types


def _view(target: Target, dtypes: Collection[DType], kinds: Collection[str]) -> Target:
    operators = {}
    for kind, kernel in target.operators.items():
        types = tuple(dtype for dtype in kernel.types if dtype != FLOAT32)
        is_offered = kind in kinds and OPERATORS[kind].scales and any(dtype in kernel.quantized for dtype in dtypes)
        operators[kind] = replace(kernel, types=(*types, FLOAT32) if is_offered else types)
    return replace(target, operators=operators, fallback=None)
