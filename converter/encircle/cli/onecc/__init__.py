"""What `one-import-onnx` needs to stand in for the command of that name in Samsung's ONE."""
