"""Holds the operator table: TFLite's builtins under their own names, and a few that every target rewrites."""

from encircle.ir.operators import (  # noqa: F401
    elementwise,
    fourier,
    indexing,
    movement,
    network,
    reductions,
    special,
)
from encircle.ir.operators.table import OPERATORS, Axes, Effect, Role, Row, Scales, kinds_with, version_of

__all__ = ["OPERATORS", "Axes", "Effect", "Role", "Row", "Scales", "kinds_with", "version_of"]

LAYERS = kinds_with(Scales.WEIGHTED)
"""These are the 2D convolutions and FULLY_CONNECTED, whose inputs are the data, the weights and a bias."""
ELEMENTWISE = kinds_with(Axes.ELEMENTWISE)
MOVES = kinds_with(Effect.MOVES)
"""Each element of their results is an element of their data, or zero."""
COPYING = frozenset(kind for kind, row in OPERATORS.items() if row.copies)
"""Each element of their results is an element of their first input, as in slices, splits and GATHER."""
KEEPING_ALL = frozenset(kind for kind, row in OPERATORS.items() if row.keeps_all)
"""Each element of their data is an element of their result, as in padding, tiling and CONCATENATION."""
REORDERING = kinds_with(Axes.RESHAPED, Axes.PERMUTED)
"""These are RESHAPE and TRANSPOSE, whose result holds each element of their input exactly once."""
