"""Operators written in terms of others. Each is exact, and none knows the target: `search` tries them in order."""

from encircle.targets.decompositions import elementwise, indexing, integers, movement, network, reductions  # noqa: F401
from encircle.targets.decompositions.registry import decompositions_of

__all__ = ["decompositions_of"]
