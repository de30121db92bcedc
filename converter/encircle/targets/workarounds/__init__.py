"""Faults of consumers that no single operator shows, and the rewrites or refusals that avoid them.

Each module is one workaround, and has a function `apply(graph, target)`. A target file lists it under the module's
name, and `pipeline/passes.py` gives it its place. A module is imported only for a target that lists it.
"""

import importlib
import os
from collections.abc import Callable

NAMES = sorted(file.removesuffix(".py") for file in os.listdir(__path__[0]) if file.endswith(".py") and file[0] != "_")


def workaround(name: str) -> Callable[..., None]:
    apply: Callable[..., None] = importlib.import_module(f"{__name__}.{name}").apply
    return apply
