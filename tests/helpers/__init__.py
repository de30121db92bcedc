"""What the tests share: small models, the consumers that run a file, and the comparisons with onnxruntime."""
