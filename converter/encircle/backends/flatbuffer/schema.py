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

# A TFLite-derived flatbuffer schema, addressed by the names of its tables, fields and enums.

Table = Any
"""An object of the generated object API, such as a `ModelT`. Its class is known only once the bindings are loaded."""

_RENAMED_FIELDS = {"adjX": "adjointLhs", "adjY": "adjointRhs", "adjointLhs": "adjX", "adjointRhs": "adjY"}


class Schema(NamedTuple):
    """`bindings` is what `flatc --python --gen-object-api` made: a module's name, a .py file or a package folder."""

    bindings: str
    identifier: str
    version: int

    def __str__(self) -> str:
        return f"the schema {self.identifier} ({self.bindings})"

    def new(self, kind: str, /, **fields: object) -> Table:
        """A table of this kind. A field that the schema lacks may be given only with its default value."""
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
        """The class that reads single fields of a table in place."""
        return _definition(self.bindings, kind)

    def slot_count(self, kind: str) -> int:
        """How many fields a table has, retired ones included."""
        builder = flatbuffers.Builder(0)
        _definition(self.bindings, kind, suffix="Start")(builder)
        return len(builder.current_vtable)

    def defaults(self, kind: str) -> dict[str, object]:
        """The fields of a table with their default values; none if there is no such table."""
        return _defaults(self.bindings, kind)

    def field_name(self, kind: str, field: str) -> str | None:
        """What this schema calls a field, if it has it."""
        fields = self.defaults(kind)
        if field in fields:
            return field
        renamed = _RENAMED_FIELDS.get(field)
        return renamed if renamed in fields else None

    def members(self, enum: str) -> dict[str, int]:
        """The members of an enum or union; none if there is no such enum."""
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
    """A generated class or function, or None, whether the bindings are one module or a module per definition."""
    module = _load(bindings)
    if hasattr(module, "__path__"):
        if not importlib.util.find_spec(f"{module.__name__}.{name}"):
            return None
        module = importlib.import_module(f"{module.__name__}.{name}")
    return getattr(module, name + suffix, None)


@cache
def _load(bindings: str) -> ModuleType:
    try:
        if bindings.endswith(".py"):
            module = _load_file(Path(bindings))
        elif all(part.isidentifier() for part in bindings.split(".")):
            module = importlib.import_module(bindings)
        else:
            module = _load_folder(Path(bindings))
        model = importlib.import_module(f"{module.__name__}.Model") if hasattr(module, "__path__") else module
    except Exception as error:  # the user's own module may raise anything
        raise OptionError(f"cannot load the schema bindings {bindings}: {error}") from error
    if not hasattr(model, "ModelT"):
        raise OptionError(f"the bindings {bindings} have no ModelT: make them with flatc --python --gen-object-api")
    return module


def _load_file(path: Path) -> ModuleType:
    module = ModuleType(path.stem)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _load_folder(folder: Path) -> ModuleType:
    """The modules import each other under the schema's namespace, so the folder has to take that name."""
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


# The fields of unpacked tables that take more than an attribute access.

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
