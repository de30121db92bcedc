"""Checks that a file's tables agree with each other, and hold no fields of a later schema."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from encircle.backends.flatbuffer.schema import Schema, Table, text, vector
from encircle.errors import UnsupportedError

_OFFSET_SIZE = 4
_HIGHEST_RANK = 64
_ABSENT = -1
_HEADER_SIZE = 4  # A vtable starts with its own size and that of its table.
_SLOT_SIZE = 2


def check_counts(root: Table, file_size: int) -> None:
    """Raise a ValueError if a small file lists one long subgraph many times, which would be slow to unpack."""
    room = file_size // _OFFSET_SIZE - root.SubgraphsLength()
    for index in range(root.SubgraphsLength() if room >= 0 else 0):
        subgraph = root.Subgraphs(index)
        room -= subgraph.TensorsLength() + subgraph.OperatorsLength()
    for index in range(root.SignatureDefsLength() if hasattr(root, "SignatureDefs") else 0):
        signature = root.SignatureDefs(index)
        room -= signature.InputsLength() + signature.OutputsLength()
    if room < 0:
        raise ValueError("it lists more tables than it has room for")


def check_model(schema: Schema, model: Table, buffer_sizes: Sequence[int]) -> None:
    """Raise a ValueError that says what is wrong if the model's tables do not agree with each other."""
    if not model.subgraphs:
        raise ValueError("it has no subgraph")
    for subgraph in model.subgraphs:
        tensor_count = len(subgraph.tensors or ())
        for tensor in subgraph.tensors or ():
            _check_tensor(schema, tensor, buffer_sizes)
        _check_indices("tensor", vector(subgraph.inputs) + vector(subgraph.outputs), tensor_count)
        for operator in subgraph.operators or ():
            _check_operator(operator, model, tensor_count)
    _check_indices("buffer", [entry.buffer for entry in getattr(model, "metadata", None) or ()], len(buffer_sizes))
    for signature in getattr(model, "signatureDefs", None) or ():
        index = getattr(signature, "subgraphIndex", 0)
        _check_indices("subgraph", [index], len(model.subgraphs))
        entries = [*(signature.inputs or ()), *(signature.outputs or ())]
        _check_indices("tensor", [entry.tensorIndex for entry in entries], len(model.subgraphs[index].tensors or ()))


def _check_tensor(schema: Schema, tensor: Table, buffer_sizes: Sequence[int]) -> None:
    if tensor.shape is not None and len(tensor.shape) > _HIGHEST_RANK:
        raise ValueError(f"tensor {text(tensor.name)!r} has {len(tensor.shape)} dimensions")
    if not tensor.buffer:
        return
    _check_indices("buffer", [tensor.buffer], len(buffer_sizes))
    size = buffer_sizes[tensor.buffer]
    is_packed = getattr(tensor, "sparsity", None) or getattr(tensor, "compressionType", 0)
    plain_type = re.fullmatch(r"(?:U?INT|B?FLOAT|COMPLEX)(\d+)|BOOL", schema.name("TensorType", tensor.type))
    if size and plain_type and not is_packed:
        shape = vector(tensor.shape)
        if min(shape, default=0) < 0 or size * 8 < math.prod(shape) * int(plain_type[1] or 8):
            raise ValueError(f"tensor {text(tensor.name)!r} has {size} bytes, which do not fill its shape {shape}")


def _check_operator(operator: Table, model: Table, tensor_count: int) -> None:
    _check_indices("operator code", [operator.opcodeIndex], len(model.operatorCodes or ()))
    for tensors in (operator.inputs, operator.outputs, getattr(operator, "intermediates", None)):
        _check_indices("tensor", [index for index in vector(tensors) if index != _ABSENT], tensor_count)
    for options in filter(None, (operator.builtinOptions, getattr(operator, "builtinOptions2", None))):
        called = [index for field, index in vars(options).items() if field.endswith("SubgraphIndex")]
        _check_indices("subgraph", called, len(model.subgraphs))


def _check_indices(what: str, indices: Iterable[int], count: int) -> None:
    for index in indices:
        if not 0 <= index < count:
            raise ValueError(f"it refers to {what} {index}, and has {count}")


def refuse_unknown_fields(schema: Schema, root: Table) -> None:
    """Refuse a field of a later schema. The bindings skip it, so a copy would lose it in silence."""
    slot_count = cache(schema.slot_count)
    for kind, table in _tables(schema, root):
        slots = _slots(table)
        for slot in range(slot_count(kind), len(slots)):
            if slots[slot]:
                raise UnsupportedError(f"the file sets field {slot} of {kind}, which {schema} does not have")


def _slots(table: Table) -> memoryview:
    """Return the offset of each field in the table, or 0 for one that is not set."""
    contents = memoryview(table.Bytes)
    start = table.Pos - contents[table.Pos : table.Pos + 4].cast("i")[0]
    size = contents[start : start + _SLOT_SIZE].cast("H")[0]
    return contents[start + _HEADER_SIZE : start + size].cast("H")


def _tables(schema: Schema, root: Table) -> Iterator[tuple[str, Table]]:
    """Yield the tables that say what a model computes, each with its kind."""
    yield "Model", root._tab
    for buffer in map(root.Buffers, range(root.BuffersLength())):
        yield "Buffer", buffer._tab
    for subgraph in map(root.Subgraphs, range(root.SubgraphsLength())):
        yield "SubGraph", subgraph._tab
        for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
            yield "Tensor", tensor._tab
            if quantization := tensor.Quantization():
                yield "QuantizationParameters", quantization._tab
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
            yield "Operator", operator._tab
            for union in ("BuiltinOptions", "BuiltinOptions2"):
                number = getattr(operator, f"{union}Type")() if hasattr(operator, union) else 0
                if number and (options := getattr(operator, union)()):
                    yield schema.name(union, number), options
