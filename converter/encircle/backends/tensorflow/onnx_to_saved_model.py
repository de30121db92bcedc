"""Runs onnx-tf on an ONNX model."""

import argparse

import onnx
from onnx_tf.backend import prepare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("folder")
    arguments = parser.parse_args()

    model = onnx.load(arguments.source)
    # Current exporters write IR versions that this onnx refuses by their number alone.
    model.ir_version = min(model.ir_version, onnx.IR_VERSION)
    for output in model.graph.output:  # The checker of onnx-tf wants a shape there, and nothing reads it.
        output.type.tensor_type.shape.SetInParent()
    prepare(model).export_graph(arguments.folder)


if __name__ == "__main__":
    main()
