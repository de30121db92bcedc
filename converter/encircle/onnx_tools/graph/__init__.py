"""Walking, editing, typing and checking ONNX graphs: what the rewrites share."""
