"""The operator table: TFLite's builtins under their own names, and a few that no target has and all rewrite."""

from encircle.ir.operators import (  # noqa: F401
    elementwise,
    indexing,
    movement,
    network,
    reductions,
    special,
)
from encircle.ir.operators.table import OPERATORS, Row, kinds_with, version_of
from encircle.ir.operators.traits import Axes, Effect, Role, Scales

__all__ = ["OPERATORS", "Axes", "Effect", "Role", "Row", "Scales", "kinds_with", "version_of"]
