"""Large constants are compared and written in slabs."""

import numpy as np
import pytest

from encircle.ir.constants import contiguous_slabs


@pytest.mark.parametrize("shape", [(70_001,), (300, 1001), (70_001, 3), (3, 70_001), (5, 130, 3, 70)])
def test_slabs_hold_the_bytes_of_any_view_in_order(shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    for view in (array, array.T, array[::-1], np.broadcast_to(array[:1], shape)):
        assert b"".join(slab.data.cast("B") for slab in contiguous_slabs(view)) == view.tobytes()
