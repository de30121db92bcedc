"""A row is what lies along the last axis: the channels of a pixel, or the features of a token."""

from encircle.ir.graph import Op

_SPATIAL = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")


def moves_rows(op: Op) -> bool:
    """Whether it only picks, joins or sums whole rows. Any linear map of the rows can then go before or after it."""
    if not op.inputs or not op.outputs or not op.inputs[0].rank:
        return False
    x, last = op.inputs[0], op.inputs[0].rank - 1
    match op.kind:
        case "RESHAPE":
            return x.shape[-1:] == op.output.shape[-1:]
        case "TRANSPOSE":
            return bool(op.attrs["perm"][-1] == last)
        case "CONCATENATION" | "SPLIT" | "SPLIT_V" | "GATHER":
            return bool(op.attrs["axis"] != last)
        case "MEAN" | "SUM":
            return last not in op.attrs["axes"]
        case "PAD":
            return bool(op.attrs["paddings"][-1] == (0, 0))
        case "STRIDED_SLICE":
            return x.shape[-1:] == op.output.shape[-1:] and op.attrs["strides"][-1] == 1
    return op.kind in _SPATIAL and not op.attrs.get("activation")
