"""An operator's inputs as TFLite lists them, with its settings as int32 tensors among them."""

import numpy as np

from encircle.ir.constant_settings import spelled_settings
from encircle.ir.constants import Constant
from encircle.ir.dtypes import INT32
from encircle.ir.graph import Op, Value
from encircle.ir.operators import OPERATORS


def operands(op: Op) -> list[Value]:
    """For backends, so only after the pass that computes open sizes."""
    order = OPERATORS[op.kind].operands
    if not order:
        return op.inputs
    settings = spelled_settings(op)
    computed = dict(zip(reversed(op.computed), reversed(op.inputs), strict=False))
    return [
        op.inputs[place]
        if isinstance(place, int)
        else computed.get(place) or Value.holding(Constant.of(np.array(settings[place], INT32)))
        for place in order
    ]
