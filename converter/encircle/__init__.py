"""Converts ONNX models to TensorFlow Lite and Circle. docs/python.md describes the names below.

Each is imported when it is first used, so that a command pays only for what it runs.
"""

import importlib
import logging
from typing import TYPE_CHECKING

from encircle.errors import ConversionError
from encircle.version import __version__

if TYPE_CHECKING:
    from encircle.pipeline.convert import convert
    from encircle.pipeline.report import Report

__all__ = ["ConversionError", "Report", "__version__", "convert"]
_HOMES = {"convert": "pipeline.convert", "Report": "pipeline.report"}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
