"""Writes operators in terms of others. Each decomposition is exact and knows no target; `fit` tries them in order."""

from encircle.targets.decompositions import (  # noqa: F401
    constant_bases,
    elementwise,
    indexing,
    integers,
    movement,
    network,
    npu_limits,
    reductions,
    sorting,
)
from encircle.targets.decompositions.registry import decompositions_of, has_decomposition

__all__ = ["decompositions_of", "has_decomposition"]
