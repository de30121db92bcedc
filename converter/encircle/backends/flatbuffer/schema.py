"""Addresses a TFLite-derived flatbuffer schema by the names of its tables, fields and enums."""

import importlib
import importlib.util
import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import flatbuffers

from encircle.errors import OptionError, UnsupportedError

Table = Any
"""A table is an object of the generated API, such as a `ModelT`. Its class is known only once the bindings load."""

_RENAMED_FIELDS = {"adjX": "adjointLhs", "adjY": "adjointRhs", "adjointLhs": "adjX", "adjointRhs": "adjY"}
SEE_BUILTIN_CODE = 127
"""In the old one-byte field of an operator code, this says that the code is in the new field."""


class Schema(NamedTuple):
    """A schema. `bindings` is what `flatc --python --gen-object-api` made: a module's name, a .py file or a folder."""

    bindings: str
    identifier: str
    version: int

    def __str__(self) -> str:
        return f"the schema {self.identifier} ({self.bindings})"

    def new(self, kind: str, /, **fields: object) -> Table:
        """Return a new table of this kind. A field that the schema lacks may be given only with its default value."""
        table = self.table_class(kind)()
        if fields.keys() <= self.defaults(kind).keys():
            vars(table).update(fields)
            return table
        for field, value in fields.items():
            if own_name := self.field_name(kind, field):
                setattr(table, own_name, value)
            elif not is_default(value, _usual_default(kind, field)):
                raise UnsupportedError(f"{self} has no field {kind}.{field}")
        return table

    def table_class(self, kind: str) -> Any:
        table_class = _definition(self.bindings, kind, suffix="T")
        if table_class is None:
            raise UnsupportedError(f"{self} has no table {kind}")
        return table_class

    def reader_class(self, kind: str) -> Any:
        """Return the class that reads single fields of a table in place."""
        return _definition(self.bindings, kind)

    def slot_count(self, kind: str) -> int:
        """Count the fields of a table, retired ones included."""
        builder = flatbuffers.Builder(0)
        _definition(self.bindings, kind, suffix="Start")(builder)
        return len(builder.current_vtable)

    def defaults(self, kind: str) -> dict[str, object]:
        """Return the fields of a table with their default values, or none if there is no such table."""
        return _defaults(self.bindings, kind)

    def field_name(self, kind: str, field: str) -> str | None:
        """Return what this schema calls a field, if it has it."""
        fields = self.defaults(kind)
        if field in fields:
            return field
        renamed = _RENAMED_FIELDS.get(field)
        return renamed if renamed in fields else None

    def members(self, enum: str) -> dict[str, int]:
        """Return the members of an enum or union, or none if there is no such enum."""
        return _members(self.bindings, enum)

    def number(self, enum: str, name: str) -> int:
        try:
            return self.members(enum)[name]
        except KeyError:
            raise UnsupportedError(f"{self} has no {enum} {name}") from None

    def name(self, enum: str, number: int) -> str:
        try:
            return _names(self.bindings, enum)[number]
        except KeyError:
            raise UnsupportedError(f"{self} has no {enum} with the number {number}") from None


TFLITE = Schema("ai_edge_litert.schema_py_generated", "TFL3", 3)
CIRCLE = Schema("circle_schema.v0_10.circle", "CIR0", 0)


def is_default(value: object, default: object) -> bool:
    return value is None or (isinstance(value, int | float) and value == (default or 0))


def _usual_default(kind: str, field: str) -> object:
    schema = TFLITE if field in TFLITE.defaults(kind) else CIRCLE
    return schema.defaults(kind).get(field)


@cache
def _defaults(bindings: str, kind: str) -> dict[str, object]:
    table_class = _definition(bindings, kind, suffix="T")
    return vars(table_class()) if table_class else {}


@cache
def _members(bindings: str, enum: str) -> dict[str, int]:
    enum_class = _definition(bindings, enum)
    attributes = vars(enum_class) if enum_class else {}
    return {name: number for name, number in attributes.items() if isinstance(number, int) and name[0] != "_"}


@cache
def _names(bindings: str, enum: str) -> dict[int, str]:
    return {number: name for name, number in _members(bindings, enum).items()}


@cache
def _definition(bindings: str, name: str, suffix: str = "") -> Any:
    """Return a generated class or function, or None, from bindings of one module or of one per definition."""
    module = _load(bindings)
    if hasattr(module, "__path__"):
        if not importlib.util.find_spec(f"{module.__name__}.{name}"):
            return None
        module = importlib.import_module(f"{module.__name__}.{name}")
    return getattr(module, name + suffix, None)


@cache
def _load(bindings: str) -> ModuleType:
    name = Path(bindings).name  # A path was made absolute, and a refusal names no folder that the user did not give.
    try:
        if bindings.endswith(".py"):
            module = _load_file(Path(bindings))
        elif all(part.isidentifier() for part in bindings.split(".")):
            module = importlib.import_module(bindings)
        else:
            module = _load_folder(Path(bindings))
        model = importlib.import_module(f"{module.__name__}.Model") if hasattr(module, "__path__") else module
    except Exception as error:  # The user's own module may raise anything.
        raise OptionError(f"cannot load the schema bindings {name}: {error}") from error
    if not hasattr(model, "ModelT"):
        raise OptionError(f"the bindings {name} have no ModelT: make them with flatc --python --gen-object-api")
    return module


def _load_file(path: Path) -> ModuleType:
    module = ModuleType(path.stem)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _load_folder(folder: Path) -> ModuleType:
    """Load a folder of bindings under the schema's namespace, by which its modules import each other."""
    model = min(folder.rglob("Model.py"), default=None)
    if model is None:
        raise ImportError("there is no Model.py in it")
    comment = re.search(r"^# namespace: (\S+)", model.read_text(encoding="utf-8"), re.MULTILINE)
    if comment is None:
        raise ImportError("its schema has no namespace; make one file with flatc --gen-onefile")
    location = [str(model.parent.resolve())]
    name, package = "", None
    for part in comment[1].split("."):
        name, parent = f"{name}.{part}".lstrip("."), package
        package = sys.modules.setdefault(name, ModuleType(name))
        vars(package).setdefault("__path__", location)
        if parent:
            setattr(parent, part, package)
    if list(sys.modules[name].__path__) != location:
        raise ImportError(f"another package named {name} is in use; make one file with flatc --gen-onefile")
    return sys.modules[name]


def text(value: bytes | str | None) -> str:
    """Return a string field as text. In a table that was read it is bytes, and it may be absent."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def vector(values: Table) -> list[int]:
    """Return a vector field as a list. In a table that was read it is an array, and it may be absent."""
    return [] if values is None else [int(value) for value in values]


def builtin_name(schema: Schema, code: Table) -> str:
    """Return the name of an operator code.

    Old files fill only the one-byte field, some writers only the new one, and Circle's own codes are negative.
    """
    return schema.name("BuiltinOperator", code.builtinCode or getattr(code, "deprecatedBuiltinCode", 0))


def operator_code(schema: Schema, name: str, version: int = 1, custom_name: bytes | None = None) -> Table:
    """Return an `OperatorCode` that old and new readers understand."""
    number = schema.number("BuiltinOperator", name)
    code = schema.new("OperatorCode", builtinCode=number, version=version, customCode=custom_name)
    if schema.field_name("OperatorCode", "deprecatedBuiltinCode"):
        code.deprecatedBuiltinCode = min(number, SEE_BUILTIN_CODE)
    return code


def opcode_index(schema: Schema, model: Table, name: str, version: int = 1) -> int:
    """Return the index of this operator code in `model`, which gets a new list of codes if it lacks that one."""
    codes = list(model.operatorCodes or ())
    for index, code in enumerate(codes):
        if (builtin_name(schema, code), getattr(code, "version", 1)) == (name, version):
            return index
    model.operatorCodes = [*codes, operator_code(schema, name, version)]
    return len(codes)


def new_operator(
    schema: Schema, model: Table, name: str, inputs: list[int], output: int, options: str = "", **fields: object
) -> Table:
    """Return an operator for a finished `model`. `options` names its options table, which gets the `fields`."""
    operator = schema.new("Operator", opcodeIndex=opcode_index(schema, model, name), inputs=inputs, outputs=[output])
    if options:
        operator.builtinOptionsType = schema.number("BuiltinOptions", options)
        operator.builtinOptions = schema.new(options, **fields)
    return operator


def operator_names(schema: Schema, model: Table) -> list[str]:
    """Return the name for each `opcodeIndex`. That of a custom operator is `CUSTOM` and its own name."""
    codes = [(builtin_name(schema, code), getattr(code, "customCode", None)) for code in model.operatorCodes or ()]
    return [f"CUSTOM {text(own_name)}" if name == "CUSTOM" else name for name, own_name in codes]


def operator_counts(schema: Schema, model: Table) -> Counter[str]:
    """Count the operators of all subgraphs by name."""
    names = operator_names(schema, model)
    return Counter(names[operator.opcodeIndex] for graph in model.subgraphs for operator in graph.operators or ())


def dimensions(tensor: Table) -> list[int]:
    """Return a tensor's shape, with -1 for a dynamic dimension."""
    return vector(getattr(tensor, "shapeSignature", None)) or vector(tensor.shape)
