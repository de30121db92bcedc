"""Reads a target file and those that it extends. Each mistake is reported with its file and key."""

import importlib.util
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from encircle.errors import OptionError
from encircle.files import StrPath, note_read
from encircle.ir.operators import OPERATORS
from encircle.targets.migration import AVOIDABLE, migrated
from encircle.targets.spec.forms import WEIGHT_FORMS
from encircle.targets.spec.target import (
    ANY_RANK,
    ANY_VERSION,
    FORMS,
    TYPES,
    Conventions,
    Kernel,
    Mixed,
    Target,
    Tensors,
)
from encircle.targets.spec.tightening import tightened
from encircle.targets.workarounds import schedule

BUILT_IN = Path(__file__).parents[1] / "schemas"
CIRCLE_SCHEMAS = {f"0.{minor}": f"circle_schema.v0_{minor}.circle" for minor in range(6, 11)}
_FIRST_LARGE_CIRCLE = 7
_ACCELERATORS = [
    *(f"ethos-u55-{size}" for size in (32, 64, 128, 256)),
    *(f"ethos-u65-{size}" for size in (256, 512)),
    *(f"ethos-u85-{size}" for size in (128, 256, 512, 1024, 2048)),
]
_CONVENTIONAL_TYPES = ("uint8", "int16")
_CONSUMER_KEYS = ("activations", "every_operator", "fallback", "operators", "tensors", "vela")
"""A file with any of these keys describes another consumer than its base, and inherits no `delegate` or `mixed`."""

Description: TypeAlias = dict[str, Any]
"""A description holds the fields of a `Target`."""
Reader: TypeAlias = Callable[[Any], object]
"""A reader checks and converts one TOML value, or raises ValueError with what is wrong."""
Keys: TypeAlias = "Mapping[str, Reader | Keys]"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load_target(name: StrPath, circle_schema: str | None = None, *, for_bundle: bool = False) -> Target:
    """Return the built-in target of this name, or the one that this file describes."""
    target = _target(_describe_target(name, for_bundle))
    return target if circle_schema is None else _with_circle_schema(target, str(circle_schema))


def _target(description: Description) -> Target:
    fields = dict(description)
    fallback, prefer, delegate = fields.pop("fallback"), fields.pop("prefer"), fields.pop("delegate", None)
    if prefer is not None:
        fields["preferred"] = Target(**tightened(fields, prefer), fallback=None)
    fields["delegate"] = delegate and _target(delegate)
    return Target(**fields, fallback=fallback and _behind(fields["tensors"], _target(fallback)))


def _behind(limits: Tensors, fallback: Target) -> Target:
    """Return the fallback under the target's limits on tensors, since the operators of both lie in one file."""
    if not limits.bind_fallback:
        limits = replace(limits, types=fallback.tensors.types, rank=fallback.tensors.rank)
    return replace(fallback, tensors=limits)


def _with_circle_schema(target: Target, version: str) -> Target:
    if version not in CIRCLE_SCHEMAS:
        raise OptionError(f"unknown version '{version}': --circle-schema takes {', '.join(CIRCLE_SCHEMAS)}")
    if target.bindings not in CIRCLE_SCHEMAS.values():
        raise OptionError(f"--circle-schema does not apply to target '{target.name}', which does not write Circle")
    large_files = target.large_files and int(version.removeprefix("0.")) >= _FIRST_LARGE_CIRCLE
    return replace(target, bindings=CIRCLE_SCHEMAS[version], large_files=large_files)


def _describe_target(name: StrPath, for_bundle: bool) -> Description:
    try:
        path = _locate(name, Path())
    except ValueError as error:
        raise OptionError(f"--target {error}") from None
    tables = _read_tables(path, ())
    if for_bundle:
        tables = _merged(tables, tables.get("bundle", {}))
    return _describe(path, tables) | {"delegate": _describe_delegate(path, tables.get("delegate"))}


def _describe_fallback(path: Path, readers: tuple[Path, ...]) -> Description:
    return _describe(path, _read_tables(path, readers))


def _describe_delegate(path: Path, table: dict[str, Any] | None) -> Description | None:
    """Describe the target that the table `delegate` names, with only the faults that a file for the CPU avoids."""
    if table is None:
        return None
    if "target" not in table:
        raise _mistake(path, "delegate.target", "is missing")
    changes = {"workarounds": dict.fromkeys(table.get("workarounds", ()), True), "fallback": None, "prefer": None}
    return _describe(table["target"], _read_tables(table["target"], ()) | changes, avoids_risks=False)


def _describe(path: Path, tables: dict[str, Any], *, avoids_risks: bool = True) -> Description:
    written: Description = {"version": 3, "large_files": False, "signatures": False, "lean": False}
    written |= tables.get("format", {})
    for key in ("bindings", "identifier"):
        if key not in written:
            raise _mistake(path, f"format.{key}", "is missing")
    if not (listed := tables.get("operators")):
        raise _mistake(path, "operators", "is missing")
    kernel_of = partial(_kernel, common=tables.get("every_operator", {}), avoids_risks=avoids_risks)
    describe_fallback = tables.get("fallback")
    return written | {
        "name": path.stem,
        "runtime": tables.get("runtime", "litert"),
        "vela": tables.get("vela"),
        "activations": tables.get("activations", ()),
        "workarounds": tuple(name for name, is_on in tables["workarounds"].items() if is_on),
        "tensors": Tensors(**tables.get("tensors", {})),
        "mixed": Mixed(**tables.get("mixed", {})),
        "conventions": Conventions(**tables["quantization"]) if tables.get("quantization") else None,
        "operators": {kind: kernel_of(kernel) for kind, kernel in listed.items() if kernel is not None},
        "fallback": describe_fallback and describe_fallback(),
        "prefer": tables.get("prefer"),
    }


def _kernel(own: dict[str, Any], common: dict[str, tuple[str, ...]], avoids_risks: bool) -> Kernel:
    """Build one operator's kernel from its own keys and those of the table `every_operator`."""
    fields = own | {key: own.get(key, ()) + forms for key, forms in common.items()}
    risky = fields.pop("risky", ())
    if avoids_risks:
        fields["wrong"] = fields.get("wrong", ()) + risky
    return Kernel(**fields)


def _read_tables(path: Path, readers: tuple[Path, ...]) -> dict[str, Any]:
    """Return the checked tables of a file, laid over those of its base. `readers` are the files that led here."""
    note_read(path)
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"cannot read the target file {path}: {error}") from error
    readers = (*readers, path.resolve())

    def other_file(name: object) -> Path:
        other = _locate(_text(name), path.parent)
        if other.resolve() in readers:
            raise ValueError(f"leads back to {other.name}")
        return other

    delegate_keys: Keys = {
        "target": lambda name: _locate(_text(name), path.parent),
        "workarounds": _list_of(_one_of(sorted(schedule.ALL))),
    }
    keys: Keys = {
        "extends": lambda name: _read_tables(other_file(name), readers),
        "fallback": lambda name: partial(_describe_fallback, other_file(name), readers),
        "delegate": lambda table: None if table is False else _table(path, "delegate", table, delegate_keys),
        "runtime": _one_of(("litert", "onert", "micro", "gpu", "web")),
        "vela": _one_of(_ACCELERATORS),
        "activations": _list_of(_one_of(("RELU", "RELU6", "RELU_N1_TO_1"))),
        "workarounds": dict.fromkeys(sorted(schedule.ALL), _truth),
        "avoid": _list_of(_one_of(AVOIDABLE)),
        "format": {
            "bindings": lambda name: _bindings(_text(name), path.parent),
            "identifier": _identifier,
            "version": _integer(0, 2**32 - 1),
            **dict.fromkeys(("large_files", "signatures", "lean"), _truth),
        },
        "tensors": {
            **dict.fromkeys(("types", "inputs", "outputs", "constants"), _types),
            "rank": _rank,
            **dict.fromkeys(("open_sizes", "half_precision", "bind_fallback"), _truth),
        },
        "mixed": {
            "widen_to": lambda name: TYPES[_one_of(("int16", "float32"))(name)],
            "slow_in_int8": _list_of(_one_of(OPERATORS)),
        },
        "quantization": {
            "types": _list_of(lambda name: TYPES[_one_of(_CONVENTIONAL_TYPES)(name)]),
            "fixed_results": dict.fromkeys(OPERATORS, lambda table: _fixed_results(path, table)),
            **dict.fromkeys(("whole_scales", "channel_scales"), _list_of(_one_of(OPERATORS))),
        },
        "every_operator": dict.fromkeys(("without", "wrong", "risky"), _forms),
        "operators": lambda table: _operators(path, "operators", table),
        "prefer": lambda table: None if table is False else _preferences(path, table),
    }
    own = _table(path, "", document, {**keys, "bundle": {key: keys[key] for key in ("operators", "workarounds")}})
    base = own.pop("extends", {})
    has_base_runtime = bool(base) and _runtime_and_format(_merged(base, own)) == _runtime_and_format(base)
    if not (has_base_runtime and own.keys().isdisjoint(_CONSUMER_KEYS)):
        base.pop("delegate", None)
        base.pop("mixed", None)
    return _merged(base, migrated(own, has_base_runtime=has_base_runtime))


def _runtime_and_format(tables: dict[str, Any]) -> tuple[object, ...]:
    written = tables.get("format", {})
    return tables.get("runtime", "litert"), written.get("bindings"), written.get("identifier")


def _preferences(path: Path, table: object) -> dict[str, Any]:
    keys: Keys = {
        "tool": _text,
        "types": _types,
        "open_inputs": _truth,
        "without": _list_of(_one_of(FORMS)),
        "operators": lambda table: _operators(path, "prefer.operators", table),
    }
    return _table(path, "prefer", table, keys)


def _fixed_results(path: Path, table: object) -> dict[object, tuple[float, int]]:
    """Read the parameters of one operator's result for each type. The inverse of a scale can be written exactly."""
    name, keys = "quantization.fixed_results", {"inverse_scale": _integer(1, 2**31), "zero_point": _integer(0, 255)}
    results: dict[object, tuple[float, int]] = {}
    for type_name, given in _table(path, name, table, dict.fromkeys(_CONVENTIONAL_TYPES, keys)).items():
        if given.keys() != keys.keys():
            raise ValueError(f"needs both {' and '.join(keys)} for {type_name}")
        results[TYPES[type_name]] = 1 / given["inverse_scale"], given["zero_point"]
    return results


def _operators(path: Path, name: str, table: object) -> dict[str, Any]:
    """Read a table of operators, in which `true` stands for the defaults and `false` removes an operator."""
    if not isinstance(table, dict):
        raise ValueError("must be a table")
    keys: Keys = {
        "types": _types,
        "quantized": _types,
        "weights": _list_of(_one_of(WEIGHT_FORMS)),
        "rank": _rank,
        "version": _integer(1, ANY_VERSION),
        "without": _forms,
        "wrong": _forms,
        "risky": _forms,
        "open_sizes": _truth,
    }
    kernels: dict[str, Any] = {}
    for kind, kernel in table.items():
        if kind not in OPERATORS and path.parent != BUILT_IN and kind not in _builtins():
            raise _mistake(path, f"{name}.{kind}", f"is no builtin operator{_nearest(kind.upper(), _builtins())}")
        stated = {} if kernel is True else kernel
        kernels[kind] = None if kernel is False else _table(path, f"{name}.{kind}", stated, keys)
    return kernels


def _builtins() -> set[str]:
    """Return every builtin of TFLite and Circle, since a file from elsewhere may hold operators that the IR lacks."""
    modules = ("ai_edge_litert.schema_py_generated", "circle_schema.v0_10.circle.BuiltinOperator")
    return {name for module in modules for name in vars(importlib.import_module(module).BuiltinOperator)}


def _table(path: Path, name: str, table: object, keys: Keys) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise _mistake(path, name, "must be a table")
    tables = {}
    for key, value in table.items():
        full_name, reader = f"{name}.{key}" if name else key, keys.get(key)
        if reader is None:
            raise _mistake(path, full_name, f"is none of the keys {', '.join(keys)}")
        try:
            tables[key] = reader(value) if callable(reader) else _table(path, full_name, value, reader)
        except ValueError as error:
            raise _mistake(path, full_name, str(error)) from None
    return tables


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Lay the tables of a file over those of its base, key by key."""
    both = [key for key in own if isinstance(own[key], dict) and isinstance(base.get(key), dict)]
    return base | own | {key: _merged(base[key], own[key]) for key in both}


def _mistake(path: Path, key: str, complaint: str) -> OptionError:
    return OptionError(f"target file {path}: '{key}' {complaint}")


def _locate(name: StrPath, folder: Path) -> Path:
    if name in built_in_names():
        return BUILT_IN / f"{name}.toml"
    if not os.path.isfile(folder / name):
        raise ValueError(f"names '{name}', which is neither a file nor one of {', '.join(built_in_names())}")
    return folder / name


def _bindings(name: str, folder: Path) -> str:
    """Return the path that `name` gives from the target file's folder, or else the name of an installed module."""
    if name and os.path.exists(folder / name):
        note_read(folder / name, *(folder / name).rglob("*.py"))
        return str((folder / name).resolve())
    parts = name.split(".")
    if name.endswith(".py") or not all(map(str.isidentifier, parts)) or not importlib.util.find_spec(parts[0]):
        raise ValueError(f"names '{name}', which is neither a path from {folder} nor an installed module")
    return name


def _nearest(word: str, choices: Collection[str]) -> str:
    import difflib

    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(word, sorted(choices), n=1))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be a string, not {value!r}")
    return value


def _truth(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, not {value!r}")
    return value


def _integer(low: int, high: int) -> Reader:
    def read(value: object) -> int:
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"must be an integer from {low} to {high}, not {value!r}")
        return value

    return read


def _identifier(value: object) -> str:
    if not re.fullmatch("[ -~]{4}", _text(value)):
        raise ValueError(f"must be four ASCII characters, not {value!r}")
    return _text(value)


def _one_of(choices: Collection[str]) -> Callable[[object], str]:
    def read(value: object) -> str:
        if _text(value) not in choices:
            raise ValueError(f"takes {', '.join(choices)}, not {value!r}")
        return _text(value)

    return read


def _list_of(read_item: Reader) -> Reader:
    def read(value: object) -> tuple[object, ...]:
        if not isinstance(value, list):
            raise ValueError(f"must be a list, not {value!r}")
        return tuple(map(read_item, value))

    return read


_forms = _list_of(_one_of(FORMS))
_rank = _integer(1, ANY_RANK)
_types = _list_of(lambda name: TYPES[_one_of(TYPES)(name)])
