import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import encircle
from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.schema import builtin_name
from encircle.ir.operators import OPERATORS
from helpers.checks import Fed, assert_same, floats, run_litert, run_onnx, single
from helpers.tflite_files import code, packed, product_model


def test_litert_has_every_listed_version():
    def load(versions):
        model = product_model()
        model.operatorCodes += [code(kind, version=version) for kind, version in versions]
        Interpreter(model_content=packed(model))

    load((kind, version) for kind, row in OPERATORS.items() for version in row.versions)
    with pytest.raises(ValueError, match="version '99'"):
        load([("ADD", 99)])


@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes", "kind", "version"),
    [
        ("Add", [floats(3), Fed(floats(3))], {}, "ADD", 1),
        ("Add", [np.arange(3), Fed(np.arange(3))], {}, "ADD", 4),
        ("Conv", [floats(1, 2, 7, 7), floats(2, 1, 3, 3)], {"group": 2, "dilations": [2, 2]}, "DEPTHWISE_CONV_2D", 2),
        ("Conv", [floats(1, 8, 5, 5), floats(8, 4, 3, 3)], {"group": 2}, "CONV_2D", 6),
        ("Transpose", [floats(2, 3, 4, 5, 6)], {}, "TRANSPOSE", 4),
    ],
)
def test_version_follows_types_and_settings(tmp_path, op_type, arguments, attributes, kind, version):
    source, feeds = single(op_type, *arguments, **attributes)
    encircle.convert(source, tmp_path / "m.tflite")
    schema, model, _ = container.read(tmp_path / "m.tflite")
    assert (kind, version) in [(builtin_name(schema, each), each.version) for each in model.operatorCodes]
    assert_same(run_litert(tmp_path / "m.tflite", feeds), run_onnx(source, feeds))
