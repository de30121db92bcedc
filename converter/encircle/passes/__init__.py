"""Rewrites of a graph that keep its results. None knows ONNX or the target."""
