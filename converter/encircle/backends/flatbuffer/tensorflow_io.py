"""Carries a model's inputs and outputs through TensorFlow, which renames, sorts and merges them."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from encircle.backends.flatbuffer.schema import TFLITE, Schema, Table, new_operator, text, vector
from encircle.errors import UnsupportedError


@dataclass(frozen=True)
class Port:
    """An input or output: its ONNX name, its key in the SavedModel's signature, and its `TensorType`."""

    name: str
    key: str
    type: str


def signature_keys(names: Iterable[str], in_use: Container[str] = ()) -> dict[str, str]:
    """Give each name a key that TensorFlow accepts: itself where possible, else one that is not `in_use`."""
    keys: dict[str, str] = {}
    taken = set()  # These are in lower case, as TensorFlow's names must differ in more than case.
    for name in sorted(dict.fromkeys(names), key=lambda name: name != _plain(name)):
        key = _plain(name)
        while key.lower() in taken or (key != name and key in in_use):
            key += "_"
        taken.add(key.lower())
        keys[name] = key
    return keys


def _plain(name: str) -> str:
    key = re.sub(r"\W", "_", name, flags=re.ASCII)
    return key if key[:1].isalpha() else f"a_{key}"


def ports_of(schema: Schema, model: Table) -> tuple[list[Port], list[Port]]:
    """Return the inputs and the outputs of a model that encircle wrote."""
    main = model.subgraphs[0]
    inputs, outputs = ([main.tensors[index] for index in vector(side)] for side in (main.inputs, main.outputs))
    keys = signature_keys(text(tensor.name) for tensor in inputs + outputs)

    def port(tensor: Table) -> Port:
        return Port(text(tensor.name), keys[text(tensor.name)], schema.name("TensorType", tensor.type))

    return list(map(port, inputs)), list(map(port, outputs))


def restore_interface(model: Table, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    """Give a model from TensorFlow's converter these names, this order and these types, as tensors and signature."""
    main, signature = model.subgraphs[0], model.signatureDefs[0]
    given_inputs, given_outputs = (
        {text(entry.name): entry.tensorIndex for entry in side or ()} for side in (signature.inputs, signature.outputs)
    )
    index_by_name = {port.name: _find(port, given_inputs) for port in inputs}
    taken = set(index_by_name.values())
    for port in outputs:
        if port.name not in index_by_name:
            index = _find(port, given_outputs)
            if main.tensors[index].type != TFLITE.number("TensorType", port.type):
                index = _cast(model, index, port.type)
            elif index in taken:  # A tensor has only one name.
                index = _copy(model, index)
            index_by_name[port.name] = index
            taken.add(index)

    for name, index in index_by_name.items():
        main.tensors[index].name = name
    main.inputs, main.outputs = ([index_by_name[port.name] for port in side] for side in (inputs, outputs))

    def tensor_maps(ports: Sequence[Port]) -> list[Table]:
        names = dict.fromkeys(port.name for port in ports)
        return [TFLITE.new("TensorMap", name=name, tensorIndex=index_by_name[name]) for name in names]

    signature.inputs, signature.outputs = tensor_maps(inputs), tensor_maps(outputs)


def _find(port: Port, index_by_key: dict[str, int]) -> int:
    if port.key not in index_by_key:
        raise UnsupportedError(f"TensorFlow's converter lost the input or output {port.name!r}")
    return index_by_key[port.key]


def _cast(model: Table, index: int, type_name: str) -> int:
    result = _like(model.subgraphs[0].tensors[index])
    result.type = TFLITE.number("TensorType", type_name)
    return _append(model, "CAST", [index], result)


def _copy(model: Table, index: int) -> int:
    tensor = model.subgraphs[0].tensors[index]
    int32 = TFLITE.number("TensorType", "INT32")
    sizes = TFLITE.new("Tensor", name=f"{text(tensor.name)}/shape", type=int32, shape=[len(vector(tensor.shape))])
    shape = _append(model, "SHAPE", [index], sizes, "ShapeOptions", outType=int32)
    return _append(model, "RESHAPE", [index, shape], _like(tensor))


def _like(tensor: Table) -> Table:
    return TFLITE.new("Tensor", **vars(tensor) | {"buffer": 0})


def _append(model: Table, name: str, inputs: list[int], result: Table, options: str = "", **fields: object) -> int:
    """Add an operator to the end of the main subgraph, and return the index of its result."""
    main = model.subgraphs[0]
    main.tensors.append(result)
    operator = new_operator(TFLITE, model, name, inputs, len(main.tensors) - 1, options, **fields)
    main.operators = [*(main.operators or ()), operator]
    return len(main.tensors) - 1
