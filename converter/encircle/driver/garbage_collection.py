"""Keeps Python's cycle collector from walking objects that are only piling up."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_NOBODY_FROZE = 1000
"""Python 3.12 starts with some hundred frozen objects, and a call of `gc.freeze` makes it thousands."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector, which would spend a fifth of the time walking a growing graph again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def import_uncollected(name: str) -> ModuleType:
    """Import a module, and move its objects to the oldest generation without the cost of a collection."""
    is_new = name not in sys.modules
    with collector_paused():
        module = importlib.import_module(name)
        if is_new and gc.get_freeze_count() < _NOBODY_FROZE:  # What the caller has frozen must stay so.
            gc.freeze()
            gc.unfreeze()  # This moves them to the oldest generation.
    return module
