"""Runs one ONNX node by itself on onnxruntime."""

import onnx
import onnxruntime
from onnx import helper

from helpers.checks import IR_VERSION


def reads(node):
    """The names that a node or its subgraphs read."""
    return {*node.input, *(name for attribute in node.attribute for inner in attribute.g.node for name in inner.input)}


def session_for(node, opset, feed):
    """The session takes inputs of the types and ranks that `feed` has, in any size."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
        for name, array in feed.items()
    ]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
