"""Seeded nodes of `ai.onnx.ml` and `com.microsoft`, which cross the attributes and optional inputs of each operator."""

from helpers.operator_cases import attention, classical, layers, quantized  # noqa: F401
from helpers.operator_cases.drawing import GENERATORS, drawn_case

__all__ = ["GENERATORS", "drawn_case"]
