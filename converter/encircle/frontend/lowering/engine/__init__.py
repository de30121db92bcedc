"""This package walks an ONNX graph, checks each node and calls the lowering that is registered for it."""
