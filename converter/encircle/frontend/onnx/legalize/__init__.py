"""This package is the legalizer, which rewrites ONNX into ONNX that simpler consumers take."""
