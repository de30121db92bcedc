"""Operators that are not in ONNX's default set. They are imported only for a model that has one."""
