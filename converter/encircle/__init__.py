"""Converts ONNX models to TensorFlow Lite and Circle. docs/python.md describes the names below.

Each is imported when it is first used, so that a command pays only for what it runs.
"""

import logging
from typing import TYPE_CHECKING

from encircle.driver.garbage_collection import import_uncollected
from encircle.errors import ConversionError
from encircle.version import __version__

if TYPE_CHECKING:
    from encircle.driver.bench import bench
    from encircle.driver.build import build
    from encircle.driver.check import check
    from encircle.driver.convert import convert
    from encircle.driver.inspect import inspect
    from encircle.driver.onnx_commands import legalize, list_tensors, load_onnx, load_tensors, save_onnx, strip
    from encircle.driver.rewrite import rewrite
    from encircle.driver.verify import verify
    from encircle.report.check_report import CheckReport
    from encircle.report.report import Report

__all__ = [
    "CheckReport",
    "ConversionError",
    "Report",
    "__version__",
    "bench",
    "build",
    "check",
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
_MODULES = {"Report": "report.report", "CheckReport": "report.check_report"} | dict.fromkeys(
    ["legalize", "strip", "list_tensors", "load_onnx", "load_tensors", "save_onnx"], "driver.onnx_commands"
)

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, f"driver.{name}")
    return getattr(import_uncollected(f"{__name__}.{module}"), name)
