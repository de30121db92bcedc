"""x * gate(x), where a depthwise layer works out the gate. It is 0 below a floor that differs by channel."""

import numpy as np

from encircle.ir.dtypes import Array
from encircle.ir.graph import Value

HARD_SWISH_FLOOR = -3.0


def floor_of(x: Value) -> Array:
    """For each channel, the value below which all give the same. It is -inf where that is not known."""
    if [user.kind for user in x.users] == ["HARD_SWISH"]:
        return np.array(HARD_SWISH_FLOOR)
    by_kind = {user.kind: user for user in x.users}
    gate, product = by_kind.get("DEPTHWISE_CONV_2D"), by_kind.get("MUL")
    if gate and product and len(x.users) == 2 and product.inputs == [x, gate.output] and len(gate.output.users) == 1:
        _, slopes, offsets = gate.inputs
        is_pointwise = slopes.size == x.shape[-1] and gate.output.shape == x.shape
        is_known = slopes.is_constant and offsets.is_constant
        if is_pointwise and is_known and gate.attrs.get("activation") == "RELU6" and (slopes.array > 0).all():
            return np.minimum(-offsets.array / slopes.array.ravel(), 0)
    return np.array(-np.inf)
