"""Converts ONNX models to TensorFlow Lite and Circle. docs/python.md describes the names below.

Each is imported when it is first used, so that a command pays only for what it runs.
"""

import logging
from typing import TYPE_CHECKING

from encircle.errors import ConversionError
from encircle.pipeline.collector import import_uncollected
from encircle.version import __version__

if TYPE_CHECKING:
    from encircle.pipeline.convert import convert
    from encircle.pipeline.inspect import inspect
    from encircle.pipeline.legalize import legalize
    from encircle.pipeline.onnx_files import list_tensors, load_onnx, load_tensors, save_onnx
    from encircle.pipeline.rewrite import rewrite
    from encircle.pipeline.strip import strip
    from encircle.pipeline.verify import verify
    from encircle.report.report import Report

__all__ = [
    "ConversionError",
    "Report",
    "__version__",
    "convert",
    "inspect",
    "legalize",
    "list_tensors",
    "load_onnx",
    "load_tensors",
    "rewrite",
    "save_onnx",
    "strip",
    "verify",
]
_MODULES = {"Report": "report.report"} | dict.fromkeys(
    ["list_tensors", "load_onnx", "load_tensors", "save_onnx"], "pipeline.onnx_files"
)

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, f"pipeline.{name}")
    return getattr(import_uncollected(f"{__name__}.{module}"), name)
