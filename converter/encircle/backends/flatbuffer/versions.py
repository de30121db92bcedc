"""The version of each operator: the oldest kernel that knows its types and options."""

from encircle.ir.graph import Op


def operator_version(op: Op) -> int:
    return 2 if op.kind == "BROADCAST_TO" else 1
