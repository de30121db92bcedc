#!/usr/bin/env python3
"""Times single ONNX operators on LiteRT against a copy of the same tensor, to find the slow kernels that we emit.

Each reads float32[1,64,64,64]. The time is the best of interleaved runs with XNNPACK on one thread.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert.interpreter import Interpreter

import encircle

UNARY = "Atan Elu Erf Exp Gelu HardSigmoid Log LogSoftmax Mish Round Sign Sin Softmax Softplus ThresholdedRelu"
NODES = [
    *(f"y = {op_type}(x)" for op_type in UNARY.split()),
    *(f"y = Reduce{kind}(x, {axis})" for kind in ("Sum", "Max", "Prod") for axis in ("one", "three")),
    *(f"y = Gather<axis={axis}>(x, order)" for axis in (1, 3)),
    *(f"y = ArgMax<axis={axis}>(x)" for axis in (1, 3)),
    *(f"y = Slice(x, zero, end, {axis}, three)" for axis in ("one", "three")),
    *(f"s = Slice(x, zero, one, {axis}) y = Expand(s, whole)" for axis in ("one", "three")),
    *(f'y = Pad<mode="{mode}">(x, pads)' for mode in ("constant", "edge", "reflect")),
    *(f'y = Resize<mode="{mode}">(x, , scales)' for mode in ("nearest", "linear")),
    "y = LRN<size=5>(x)",
    "y = Mod<fmod=1>(x, number)",
    "y = Pow(x, number)",
    "y = Transpose<perm=[0,3,1,2]>(x)",
    "y, places = TopK(x, three)",
    "y, rest = Split<axis=3>(x, parts)",
    "large = Greater(x, number) y = Where(large, x, number)",
]
CONSTANTS = {"zero": [0], "one": [1], "three": [3], "end": [64], "parts": [40, 24], "whole": [1, 64, 64, 64]}
CONSTANTS |= {"pads": [0, 1, 1, 0] * 2, "order": np.arange(64) * 27 % 64}
CONSTANTS |= {"number": np.float32(1.3), "scales": np.float32([1, 1, 2, 2])}


def loaded(nodes: str, path: Path) -> Interpreter:
    model = onnx.parser.parse_model(f'<opset_import: ["": 20]> model (float[1,64,64,64] x) => (y) {{ {nodes} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in CONSTANTS.items())
    encircle.convert(onnx.shape_inference.infer_shapes(model), path)
    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
    interpreter.allocate_tensors()
    [slot] = interpreter.get_input_details()
    interpreter.set_tensor(slot["index"], np.random.default_rng(0).uniform(0.1, 2, slot["shape"]).astype(np.float32))
    return interpreter


def seconds(interpreter: Interpreter) -> float:
    start = time.perf_counter()
    interpreter.invoke()
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        copy = loaded("y = Neg(x)", path)
        for nodes in NODES:
            kernel = loaded(nodes, path)
            ours, least = map(min, zip(*[(seconds(kernel), seconds(copy)) for _ in range(50)], strict=True))
            print(f"{ours / least:6.1f} x  {nodes}")


if __name__ == "__main__":
    main()
