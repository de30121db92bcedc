"""Derives the JSON Schema of encircle.toml from the options' declaration, and holds a document against it."""

import os
import reprlib
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from encircle.flags import Scope, Syntax
from encircle.options import FLAGS, Options, keywords_for

Schema = dict[str, Any]
FORMAT_VERSION = 1
DYNAMIC = "?"
"""It stands for None in a shape, since TOML has no such value."""
_JSON_TYPES: dict[object, str] = {bool: "boolean", int: "integer", float: "number", str: "string"}
_VALUE_TYPES = {
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}
_WORDS = {"boolean": "true or false", "integer": "an integer", "number": "a number", "string": "a string"}
_OFF = {"const": False}
_SOURCE = {"description": "the ONNX model, or an encoder-decoder's folder", "type": "string"}
_OUTPUT = {"description": "the file to write; its suffix picks the format", "type": "string"}
_KEYS_BY_OTHER_NAME = {"model": "source"} | {flag.name.lstrip("-"): keyword for keyword, flag in FLAGS.items()}


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _takes_a_path(keyword: str) -> bool:
    return any(each == os.PathLike[str] for each in _alternatives(Options.__annotations__[keyword]))


PATH_KEYS = ("source", "output", *filter(_takes_a_path, FLAGS))


def build_schema() -> Schema:
    """Return what schemas/build.schema.json holds."""
    settings = {"$ref": "#/$defs/settings"}
    keys: dict[str, Schema] = {
        "version": {"description": "the version of this format", "const": FORMAT_VERSION},
        "common": {"description": "the settings that hold for every output", **settings},
        "outputs": {"description": "each output's own settings, by its name", **_table_of(settings)},
    }
    options = {keyword: _option(keyword) for keyword in FLAGS}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "encircle.toml",
        "description": "What `encircle build` reads. Keys may be added within a version; none is removed or changed.",
        **_table_with(keys),
        "required": ["version", "outputs"],
        "$defs": {"settings": _table_with({"source": _SOURCE, "output": _OUTPUT, **options})},
    }


def _table_with(keys: Mapping[str, Schema]) -> Schema:
    return {"type": "object", "properties": keys, "additionalProperties": False}


def _table_of(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _option(keyword: str, *, may_be_off: bool = True) -> Schema:
    flag = FLAGS[keyword]
    forms: list[Schema]
    if flag.choices:
        forms = [{"enum": list(flag.choices)}]
    elif flag.syntax is Syntax.SIGNATURE:
        own = {each: _option(each, may_be_off=False) for each in keywords_for(Scope.SIGNATURE)}
        forms = [_table_of(_table_with({"source": _SOURCE, **own}))]
    else:
        forms = list(_forms(Options.__annotations__[keyword]))
    if flag.syntax is Syntax.NAMES:
        forms.append({"type": "string"})
    if may_be_off and {"type": "boolean"} not in forms:
        forms.append(_OFF)
    return {"description": f"{flag.name}: {flag.help}", **_any_of(forms)}


def _forms(annotation: Any, *, is_item: bool = False) -> Iterator[Schema]:
    """Yield the forms of a type that TOML can spell. Arrays, messages and the like are for Python only."""
    for each in _alternatives(annotation):
        kind, parts = typing.get_origin(each) or each, typing.get_args(each)
        if kind in _JSON_TYPES:
            yield {"type": _JSON_TYPES[kind]}
        elif kind is Any:
            yield from ({"type": name} for name in ("boolean", "number", "string", "array"))
        elif kind is types.NoneType and is_item:
            yield {"const": DYNAMIC}
        elif kind is Sequence:
            yield {"type": "array", "items": _any_of(list(_forms(parts[0], is_item=True)))}
        elif kind is Mapping and str not in _alternatives(annotation):  # Samples come from a path.
            yield _table_of(_any_of(list(_forms(parts[1]))))


def _any_of(forms: list[Schema]) -> Schema:
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def mistakes_in(document: Mapping[str, Any]) -> list[str]:
    """Return each wrong key and value. Only the part of JSON Schema that `build_schema` uses is understood."""
    root = build_schema()
    settings = root["$defs"]["settings"]

    def check(value: Any, schema: Schema, place: str) -> Iterator[str]:
        forms = [settings] if "$ref" in schema else schema.get("anyOf", [schema])
        form = next((each for each in forms if _has_form(value, each)), None)
        if form is None:
            wanted = " or ".join(_in_words(each) for each in forms if each is not _OFF)
            yield f"{place} takes {wanted}, not {str(value).lower() if type(value) is bool else reprlib.repr(value)}"
        elif isinstance(value, list) and "items" in form:
            for item in value:
                yield from check(item, form["items"], f"an item of {place}")
        elif isinstance(value, dict):
            for key, item in value.items():
                inner, known = f"{place}.{key}" if place else key, form.get("properties", {})
                if own := known.get(key, form["additionalProperties"]):
                    yield from check(item, own, inner)
                elif form is root and key in settings["properties"] and (key, type(item)) != ("output", dict):
                    yield f"{key} belongs under [common] or [outputs.NAME]"
                else:
                    yield f"{inner} is no key{suggestion(key, known)}"

    return list(dict.fromkeys(check(document, root, "")))


def _has_form(value: object, form: Schema) -> bool:
    if "type" in form:
        return type(value) in _VALUE_TYPES[form["type"]]
    return any(type(value) is type(each) and value == each for each in form.get("enum") or [form["const"]])


def _in_words(form: Schema) -> str:
    if "type" not in form:
        return ", ".join(f'"{each}"' for each in form.get("enum") or [form["const"]])
    return (_WORDS | {"array": "a list", "object": "a table"})[form["type"]]


def suggestion(word: str, choices: Collection[str]) -> str:
    """Return the question whether the nearest of `choices` was meant. A flag's name leads to its keyword."""
    import difflib

    meanings = {name: key for name, key in _KEYS_BY_OTHER_NAME.items() if key in choices}
    meanings |= {choice: choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower().lstrip("-"), meanings, n=1, cutoff=0)
    return f" (the nearest is {meanings[nearest[0]]})" if nearest else ""
