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
    """It would walk a growing graph again and again, for a fifth of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def import_uncollected(name: str) -> ModuleType:
    """Import a module, and count what that makes as long-lived without the walk that would find it so."""
    is_new = name not in sys.modules
    with collector_paused():
        module = importlib.import_module(name)
        if is_new and gc.get_freeze_count() < _NOBODY_FROZE:  # what the caller has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # into the oldest generation
    return module
