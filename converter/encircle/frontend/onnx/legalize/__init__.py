"""The legalizer, which rewrites ONNX into ONNX that simpler consumers take."""
