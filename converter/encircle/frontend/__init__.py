"""From an ONNX file to the IR: reading and editing ONNX, lowering it, and giving a decoder a fixed cache."""
