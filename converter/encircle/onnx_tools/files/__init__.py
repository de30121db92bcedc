"""Reading and writing ONNX files, with large weights left on disk."""
