"""`python -m encircle.backends.tensorflow GRAPH FOLDER` exports a graph, given as a flatbuffer, as a SavedModel."""

import sys
from pathlib import Path

import tensorflow as tf

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.tensorflow_io import ports_of
from encircle.backends.tensorflow.exporters import Tensor
from encircle.backends.tensorflow.tracing import Tracer


def export(source: Path, folder: Path) -> None:
    schema, model, buffers = container.read(source)
    main = Tracer(schema, model, buffers).subgraph(0)
    inputs, outputs = ports_of(schema, model)

    def serve(*values: Tensor) -> dict[str, Tensor]:
        return {port.key: result for port, result in zip(outputs, main.call(values), strict=True)}

    signature = [
        tf.TensorSpec(shape, port.type.lower(), port.key) for port, shape in zip(inputs, main.input_shapes, strict=True)
    ]
    module = tf.Module()
    module.serve = tf.function(serve, input_signature=signature, autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), signatures={"serving_default": module.serve}, options=options)


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))
