"""onnxruntime's own operators. Where its documents leave room, its CPU kernels decide."""
