"""Small TFLite files made with the makers' bindings alone, as another tool would write them."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tfl

WEIGHTS = np.arange(12, dtype=np.float32).reshape(1, 4, 3)


def code(name, **fields):
    number = getattr(tfl.BuiltinOperator, name)
    return tfl.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number, **fields)


def product_model():
    """y = x @ WEIGHTS.T, through `adjY`, which Circle calls otherwise."""
    tensors = [
        tfl.TensorT(name="x", shape=[1, 2, 3], shapeSignature=[-1, 2, 3]),
        tfl.TensorT(name="weights", shape=list(WEIGHTS.shape), buffer=1),
        tfl.TensorT(name="y", shape=[1, 2, 4], shapeSignature=[-1, 2, 4]),
    ]
    product = tfl.OperatorT(
        inputs=[0, 1],
        outputs=[2],
        builtinOptionsType=tfl.BuiltinOptions.BatchMatMulOptions,
        builtinOptions=tfl.BatchMatMulOptionsT(adjY=True),
    )
    signature = tfl.SignatureDefT([tfl.TensorMapT("x", 0)], [tfl.TensorMapT("y", 2)], "serving_default")
    return tfl.ModelT(
        version=3,
        operatorCodes=[code("BATCH_MATMUL")],
        subgraphs=[tfl.SubGraphT(tensors=tensors, inputs=[0], outputs=[2], operators=[product], name="main")],
        buffers=[tfl.BufferT(), tfl.BufferT(WEIGHTS.reshape(-1).view(np.uint8))],
        signatureDefs=[signature],
    )


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def saved(model, path):
    path.write_bytes(packed(model))
    return path


def plain(table):
    """A table as nested dicts and lists, to compare."""
    if hasattr(table, "Pack"):
        return {field: plain(value) for field, value in vars(table).items()}
    if isinstance(table, list):
        return [plain(item) for item in table]
    return table.tolist() if isinstance(table, np.ndarray) else table
