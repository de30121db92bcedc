"""Models of one node from outside ONNX's default set, whose result types ONNX cannot infer."""

import onnx
from onnx import helper

import encircle
from helpers.checks import check, run_litert, single


def foreign(qualified, *arguments, types=(), version=1, unused=(), **keywords):
    """As `single`, for `domain::Type`. Results are floats unless `types` says otherwise; `unused` ones get no name."""
    domain, _, op_type = qualified.rpartition("::")
    model, feeds = single("Identity", *arguments, **{"opset": 17} | keywords)
    node = model.graph.node[0]
    node.op_type, node.domain = op_type, domain
    if domain:
        model.opset_import.append(helper.make_opsetid(domain, version))
    for place, output in enumerate(model.graph.output):
        output.type.tensor_type.elem_type = dict(enumerate(types)).get(place, onnx.TensorProto.FLOAT)
    for place in sorted(unused, reverse=True):
        node.output[place] = ""
        del model.graph.output[place]
    return model, feeds


def microsoft(op_type, *arguments, **keywords):
    return foreign(f"com.microsoft::{op_type}", *arguments, **keywords)


def check_microsoft(op_type, *arguments, tolerance=1e-5, **keywords):
    return check(*microsoft(op_type, *arguments, **keywords), tolerance=tolerance)


def converted_results(model, feeds, folder, **options):
    """What the file gives, for a model that onnxruntime cannot run."""
    encircle.convert(model, folder / "model.tflite", **options)
    return run_litert(folder / "model.tflite", feeds)
