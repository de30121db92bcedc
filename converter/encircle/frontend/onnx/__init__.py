"""This package reads, rewrites and writes ONNX models. Nothing here knows of TFLite or Circle."""
