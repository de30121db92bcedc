"""Ways to damage a file: by its bytes, by the lines of a target, and by the structure of an ONNX model."""

import re

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from encircle.frontend.onnx.walk import all_bodies, all_graphs, all_tensors

INTEGERS = [*range(-2, 4), *range(-5, 8), 100, -100, 10**6, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [-1e30, -1.0, 0.0, 1e-30, 0.3, 1.0, 2.5, 1e6, 1e30, np.inf, np.nan]
WORDS = ["", "x", "SAME_LOWER", "VALID", "linear", "nearest", "edge", "wrap", "reverse", "max", "ii->i", "...,...", "é"]
TOML_VALUES = ['""', '"x"', "true", "false", "0", "-1", "1", "99", "1.5", "[]", '["int8"]', "[[1]]", "{}", "{ x = 1 }"]


def damage_bytes(rng, content):
    """Flips, overwrites, removes or repeats a few bytes, or cuts the end off."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        at, length = rng.randrange(len(data)), rng.randint(1, 16)
        match rng.choice(["bit", "bit", "bit", "byte", "byte", "word", "word", "remove", "repeat", "cut"]):
            case "bit":
                data[at] ^= 1 << rng.randrange(8)
            case "byte":
                data[at] = rng.randrange(256)
            case "word":
                data[at & ~3 : (at & ~3) + 4] = (rng.choice(INTEGERS) % 2**32).to_bytes(4, "little")
            case "remove":
                del data[at + 1 : at + length]
            case "repeat":
                data[at:at] = data[at : at + length]
            case "cut":
                del data[at + 1 :]
    return bytes(data)


def damage_target(rng, content):
    """Drops or repeats lines of a TOML file, or changes a value. The first lines describe the format."""
    lines = content.decode().splitlines()
    at = rng.randrange(rng.choice([20, len(lines)]))
    values = list(re.finditer(r'"[^"]*"|\[[^\]]*\]|\b(true|false|\d+)\b', lines[at]))
    if values and rng.random() < 0.7:
        start, end = rng.choice(values).span()
        lines[at] = lines[at][:start] + rng.choice(TOML_VALUES) + lines[at][end:]
    else:
        lines[at : at + rng.choice([1, 1, 30])] = rng.choice([[], [], [rng.choice(lines)]])
    return "\n".join(lines).encode()


def damage_structure(rng, content):
    """The result still parses, and is often still a valid model."""
    model = onnx.ModelProto.FromString(content)
    for _ in range(rng.choice([1, 1, 1, 2])):
        before = model.SerializeToString()
        while model.SerializeToString() == before:
            rng.choices(list(CHANGES), list(CHANGES.values()))[0](rng, model)
    return model.SerializeToString()


def _node(rng, model):
    return rng.choice([node for body in all_bodies(model) for node in body.node])


def _change_list(rng, items, choices):
    """In place: one item is replaced, dropped or added."""
    how = rng.choice(["replace", "replace", "replace", "drop", "add"]) if items else "add"
    if how == "replace":
        items[rng.randrange(len(items))] = rng.choice(choices)
    elif how == "drop":
        del items[rng.randrange(len(items))]
    else:
        items.append(rng.choice(choices))


def _attribute_value(rng, model):
    if attributes := _node(rng, model).attribute:
        attribute = rng.choice(attributes)
        match attribute.type:
            case AttributeProto.INT:
                attribute.i = rng.choice(INTEGERS)
            case AttributeProto.FLOAT:
                attribute.f = rng.choice(FLOATS)
            case AttributeProto.STRING:
                attribute.s = rng.choice(WORDS).encode()
            case AttributeProto.INTS:
                _change_list(rng, attribute.ints, INTEGERS)


def _attribute_type(rng, model):
    if attributes := _node(rng, model).attribute:
        attribute = rng.choice(attributes)
        value = rng.choice([1, 1.0, "1", [1, 1], [1.0, 1.0], ["1"], numpy_helper.from_array(np.ones(2))])
        attribute.CopyFrom(helper.make_attribute(attribute.name, value))


def _attribute_presence(rng, model):
    node = _node(rng, model)
    _change_list(
        rng, attributes := list(node.attribute), [*_node(rng, model).attribute, helper.make_attribute("axis", 1)]
    )
    node.CopyFrom(
        onnx.NodeProto(**{field.name: value for field, value in node.ListFields()} | {"attribute": attributes})
    )


def _wiring(rng, model):
    """Makes cycles, dangling names and doubled names too."""
    node, graph = _node(rng, model), model.graph
    names = [value.name for value in (*graph.input, *graph.initializer)]
    _change_list(rng, rng.choice([node.input] * 4 + [node.output]), [*names, *_node(rng, model).output, "", "nothing"])


def _input_order(rng, model):
    node = _node(rng, model)
    node.input[:] = rng.sample(list(node.input), len(node.input))


def _declared_shape(rng, model):
    if inputs := rng.choice(all_graphs(model.graph)).input:
        declared = rng.choice(inputs).type
        sizes = [dim.dim_param or dim.dim_value for dim in declared.tensor_type.shape.dim]
        _change_list(rng, sizes, [*INTEGERS, "open", "open"])
        declared.CopyFrom(helper.make_tensor_type_proto(declared.tensor_type.elem_type, sizes))


def _declared_type(rng, model):
    graph = rng.choice(all_graphs(model.graph))
    rng.choice([*graph.input, *graph.input, *graph.output]).type.tensor_type.elem_type = rng.randrange(28)
    if rng.random() < 0.7:
        for value in model.graph.output:
            value.ClearField("type")


def _stored_header(rng, model):
    if tensors := [tensor for _, tensor in all_tensors(model)]:
        tensor = rng.choice(tensors)
        if rng.random() < 0.5:
            tensor.data_type = rng.randrange(28)
        else:
            _change_list(rng, tensor.dims, INTEGERS)


def _stored_array(rng, model):
    """Another element, type or shape, with data that still fits the header."""
    if not model.graph.initializer:
        return
    tensor = rng.choice(model.graph.initializer)
    try:
        array = numpy_helper.to_array(tensor).copy()
    except (KeyError, TypeError, ValueError):  # an earlier change broke it
        return
    how = rng.choice(["element", "element", "type", "shape"])
    with np.errstate(all="ignore"):
        if how == "element" and array.size:
            numbers = FLOATS if array.dtype.kind == "f" else INTEGERS
            array.flat[rng.randrange(array.size)] = np.array(rng.choice(numbers)).astype(array.dtype)
        elif how == "type":
            array = array.astype(rng.choice(["f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "?", "c8"]))
        else:
            _change_list(rng, shape := list(array.shape), [0, 1, 1, 2, 3, 5])
            array = np.resize(array, shape)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _opset(rng, model):
    rng.choice(model.opset_import).version = rng.choice([*range(1, 31), -1, 0, 2**40])


def _op_type(rng, model):
    node = _node(rng, model)
    node.op_type = rng.choice(OP_TYPES)
    if rng.random() < 0.7:
        node.ClearField("attribute")
        for value in model.graph.output:
            value.ClearField("type")


OP_TYPES = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
CHANGES = {
    _attribute_value: 8,
    _attribute_type: 2,
    _attribute_presence: 2,
    _wiring: 4,
    _input_order: 1,
    _declared_shape: 4,
    _declared_type: 2,
    _stored_header: 1,
    _stored_array: 8,
    _opset: 1,
    _op_type: 3,
}
