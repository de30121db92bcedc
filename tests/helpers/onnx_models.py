"""Small ONNX models from text, and onnxruntime to run them, for the tests of the ONNX tools."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from encircle.frontend.onnx.walk import all_bodies


def parse_as_is(text, opset=17, ir_version=8, **weights):
    """A model from ONNX's text syntax. The domain `local` is for functions, and `weights` become initializers."""
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def uniform(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


def run(model, *inputs):
    """The outputs for a proto or a path. Integers are cast to the type that the model asks for."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    pairs = zip(session.get_inputs(), inputs, strict=True)
    feeds = {it.name: np.asarray(value, np.int32 if it.type == "tensor(int32)" else None) for it, value in pairs}
    return session.run(None, feeds)


def assert_equivalent(result, source, *inputs):
    """`result` is valid, and computes what `source` does."""
    onnx.checker.check_model(result, full_check=True)
    for found, expected in zip(run(result, *inputs), run(source, *inputs), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def op_types(model):
    return [node.op_type for body in all_bodies(model) for node in body.node]
