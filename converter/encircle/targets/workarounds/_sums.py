"""What the workarounds for sums and variances in float16 share."""

from encircle.ir import dims
from encircle.ir.graph import Op

ROUNDING = 2.0**-22
"""Two factors that differ by this share are equal but for float32's rounding, as 1 and 3 times a third are."""


def count_of(reduction: Op) -> int:
    """Return how many elements go into each result, or 0 if that is a dynamic dimension."""
    count = dims.product(reduction.inputs[0].shape[axis] for axis in reduction.attrs["axes"])
    return count if isinstance(count, int) else 0
