"""ONNX to the IR. Lowerings know nothing of layout or target: they say plainly what a node computes."""
