#!/usr/bin/env python3
"""Writes a small image classifier with seeded weights: the `model.onnx` of the demo and of the manual's examples."""

import sys

import numpy as np
import onnx

TEXT = """
<ir_version: 10, opset_import: ["": 21]>
example (float[1,3,32,32] image) => (float[1,10] scores) {
    [stem] stem = Conv <pads = [1,1,1,1]> (image, stem_weights)
    [norm] normed = BatchNormalization(stem, scale, shift, mean, variance)
    [relu] features = Relu(normed)
    [depthwise] spatial = Conv <group = 16, pads = [1,1,1,1]> (features, depthwise_weights)
    [swish] gated = HardSwish(spatial)
    [pointwise] mixed = Conv(gated, pointwise_weights, pointwise_bias)
    [residual] block = Add(features, mixed)
    [pool] pooled = MaxPool <kernel_shape = [4,4], strides = [4,4]> (block)
    [flatten] flat = Flatten(pooled)
    [classifier] logits = Gemm <transB = 1> (flat, classifier_weights)
    [softmax] scores = Softmax(logits)
}
"""
DETECTOR_TEXT = """
<ir_version: 10, opset_import: ["": 21], metadata_props: ["stride": "8", "names": "{0: 'cat', 1: 'dog'}"]>
detector (float[1,3,32,32] images) => (float[N,6] detections)
<int64[3] cells = {1,6,-1}, int64[2] parts = {4,2}, int64[1] most = {10}, float[1] overlap = {0.45},
 float[1] least = {0.25}, int64 first = {0}, int64 third = {2}, int64[1] one = {1}> {
    head = Conv <strides = [8,8]> (images, head_weights)
    squashed = Sigmoid(head)
    flat = Reshape(squashed, cells)
    places, classes = Split <axis = 1> (flat, parts)
    boxes = Transpose <perm = [0,2,1]> (places)
    scores, labels = TopK <axis = 1> (classes, one)
    picks = NonMaxSuppression <center_point_box = 1> (boxes, scores, most, overlap, least)
    numbers = Cast <to = 1> (labels)
    columns = Concat <axis = 1> (places, scores, numbers)
    rows = Transpose <perm = [0,2,1]> (columns)
    candidates = Gather(rows, first)
    kept = Gather <axis = 1> (picks, third)
    detections = Gather(candidates, kept)
}
"""
SHAPES = {
    "stem_weights": (16, 3, 3, 3),
    "depthwise_weights": (16, 1, 3, 3),
    "pointwise_weights": (16, 16, 1, 1),
    "classifier_weights": (10, 1024),
}


def example_model() -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape) for name, shape in SHAPES.items()}
    weights |= {name: rng.normal(0, 0.2, 16) for name in ("shift", "mean", "pointwise_bias")}
    weights |= {name: rng.uniform(0.5, 1.5, 16) for name in ("scale", "variance")}
    model = onnx.parser.parse_model(TEXT)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    return model


def example_detector() -> onnx.ModelProto:
    """Has the form of a YOLO export with its suppression: each row is a box, a score and a class."""
    model = onnx.parser.parse_model(DETECTOR_TEXT)
    weights = np.random.default_rng(0).normal(0, 0.2, (6, 3, 8, 8)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "head_weights"))
    return model


def example_speech_models() -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """An encoder and a merged decoder in the form of optimum's, which hold the same matrix."""
    encoder = "(float[batch_size,96] features) => (float[batch_size,96] hidden) { hidden = MatMul(features, w) }"
    decoder = """(float[batch_size,96] hidden, bool[1] use_cache_branch) => (float[batch_size,96] logits) {
        mixed = If(use_cache_branch) <then_branch = later () => (float[batch_size,96] a) { a = Tanh(hidden) },
                                      else_branch = first () => (float[batch_size,96] b) { b = Sin(hidden) }>
        logits = MatMul(mixed, w)
    }"""
    weights = onnx.numpy_helper.from_array(np.random.default_rng(0).normal(size=(96, 96)).astype(np.float32), "w")
    header = '<ir_version: 10, opset_import: ["": 21]> model '
    models = onnx.parser.parse_model(header + encoder), onnx.parser.parse_model(header + decoder)
    for model in models:
        model.graph.initializer.append(weights)
    return models


if __name__ == "__main__":
    onnx.save(example_model(), sys.argv[1] if len(sys.argv) > 1 else "model.onnx")
