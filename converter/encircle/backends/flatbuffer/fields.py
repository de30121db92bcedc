"""The fields of unpacked tables that take more than an attribute access."""

from collections import Counter

from encircle.backends.flatbuffer.schema import Schema, Table

SEE_BUILTIN_CODE = 127
"""In the old one-byte field of an operator code: the code is in the new field."""


def text(value: bytes | str | None) -> str:
    """Strings are bytes in a table that was read, and may be absent."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def vector(values: Table) -> list[int]:
    """Vectors of numbers are arrays in a table that was read, and may be absent."""
    return [] if values is None else [int(value) for value in values]


def builtin_name(schema: Schema, code: Table) -> str:
    """Old files fill only the one-byte field, some writers only the new one, and Circle's own codes are negative."""
    return schema.name("BuiltinOperator", code.builtinCode or getattr(code, "deprecatedBuiltinCode", 0))


def operator_code(schema: Schema, name: str, version: int = 1, custom_name: bytes | None = None) -> Table:
    """An `OperatorCode` that old and new readers understand."""
    number = schema.number("BuiltinOperator", name)
    code = schema.new("OperatorCode", builtinCode=number, version=version, customCode=custom_name)
    if schema.field_name("OperatorCode", "deprecatedBuiltinCode"):
        code.deprecatedBuiltinCode = min(number, SEE_BUILTIN_CODE)
    return code


def operator_names(schema: Schema, model: Table) -> list[str]:
    """The name for each `opcodeIndex`. That of a custom operator is `CUSTOM` and its own name."""
    codes = [(builtin_name(schema, code), getattr(code, "customCode", None)) for code in model.operatorCodes or ()]
    return [f"CUSTOM {text(own_name)}" if name == "CUSTOM" else name for name, own_name in codes]


def operator_counts(schema: Schema, model: Table) -> Counter[str]:
    """The operators of all subgraphs, by name."""
    names = operator_names(schema, model)
    return Counter(names[operator.opcodeIndex] for graph in model.subgraphs for operator in graph.operators or ())


def dimensions(tensor: Table) -> list[int]:
    """The shape, with -1 for what is known only at run time."""
    return vector(getattr(tensor, "shapeSignature", None)) or vector(tensor.shape)
