"""The frontend reads and edits ONNX, lowers it to the IR, and gives a decoder a cache of fixed size."""
