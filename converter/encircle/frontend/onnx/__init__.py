"""Reading, rewriting and writing ONNX models. Nothing here knows of TFLite or Circle."""
