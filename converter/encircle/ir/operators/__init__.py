"""The operator table: TFLite's builtins under their own names, and a few that no target has and all rewrite."""

from encircle.ir.operators import elementwise, indexing, movement, network, reductions, special  # noqa: F401
from encircle.ir.operators.table import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator"]
