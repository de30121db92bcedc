"""Finding fields from a later schema. The bindings skip them, so a copy would lose them in silence."""

from collections.abc import Iterator
from functools import cache

from encircle.backends.flatbuffer.schema import Schema, Table
from encircle.errors import UnsupportedError

_HEADER_SIZE = 4  # a vtable starts with its own size and that of its table
_SLOT_SIZE = 2


def refuse_unknown_fields(schema: Schema, root: Table) -> None:
    slot_count = cache(schema.slot_count)
    for kind, table in _tables(schema, root):
        slots = _slots(table)
        for slot in range(slot_count(kind), len(slots)):
            if slots[slot]:
                raise UnsupportedError(f"the file sets field {slot} of {kind}, which {schema} does not have")


def _slots(table: Table) -> memoryview:
    """Where each field lies in the table; 0 for those that are not set."""
    contents = memoryview(table.Bytes)
    start = table.Pos - contents[table.Pos : table.Pos + 4].cast("i")[0]
    size = contents[start : start + _SLOT_SIZE].cast("H")[0]
    return contents[start + _HEADER_SIZE : start + size].cast("H")


def _tables(schema: Schema, root: Table) -> Iterator[tuple[str, Table]]:
    """The tables that say what a model computes, each with its kind."""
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
