"""Rewrites a graph in ways that keep its results. No pass knows ONNX or the target."""
