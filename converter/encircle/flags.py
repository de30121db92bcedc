"""Defines the terms in which `options.py` declares an option: its flag, help, scope and conflicts."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

Default = TypeVar("Default")


class Syntax(enum.Enum):
    """Says how a flag that takes a value is written."""

    VALUE = enum.auto()
    """It is given once."""
    OPTIONAL = enum.auto()
    """It is given once. Without a value it stands for True."""
    REPEATED = enum.auto()
    """Each use adds one value."""
    NAMES = enum.auto()
    """Each use adds names, with commas between them. If the default is False, the names may be left out."""
    PAIRS = enum.auto()
    """Each use adds NAME=VALUE to a dictionary. The name may hold equals signs."""
    NAME_PAIRS = enum.auto()
    """Each use adds NAME=NAME to a dictionary. The first name ends at the first equals sign."""
    SIGNATURE = enum.auto()
    """Each use starts a signature."""


class Scope(enum.Flag):
    """Says where an option holds, besides for a whole conversion."""

    NONE = 0
    SIGNATURE = enum.auto()
    """Each signature may have its own value."""
    VERIFY = enum.auto()
    """`encircle verify` takes the same flag."""
    LEGALIZE = enum.auto()
    """`encircle legalize` takes the same flag."""


class Way(enum.Enum):
    """A kind of conversion that cannot honour every option. The value names it in a refusal."""

    SAVEDMODEL_ROUTE = "--route savedmodel"
    ONNX_TF_ROUTE = "--route onnx-tf"
    SAVEDMODEL_OUTPUT = "a .savedmodel output"
    C_OUTPUT = "a .cc output"
    DECODER = "a decoder with a fixed cache"


class Flag(NamedTuple):
    name: str
    metavar: str | None
    """A flag without one is a switch."""
    help: str
    group: str | None
    syntax: Syntax
    parse: Callable[[str], object]
    example: str
    choices: Collection[str] | None
    scope: Scope
    not_for: Collection[Way]
    needs: Mapping[str, Callable[[Any], object]]
    """Maps the words for each thing that the option needs to a test of the options."""


class Group(NamedTuple):
    """A heading of `encircle convert --help`."""

    title: str | None

    def flag(
        self,
        default: Default,
        usage: str,
        help: str,
        syntax: Syntax = Syntax.VALUE,
        *,
        parse: Callable[[str], object] = str,
        example: str = "",
        choices: Collection[str] | None = None,
        scope: Scope = Scope.NONE,
        not_for: Collection[Way] = (),
        needs: Mapping[str, Callable[[Any], object]] | None = None,
        is_logged: bool = True,
    ) -> Default:
        """Declare a field of a dataclass as a flag. `usage` is its name and its placeholder, as in "--context N"."""
        name, _, metavar = usage.partition(" ")
        flag = Flag(
            name, metavar or None, help, self.title, syntax, parse, example, choices, scope, not_for, needs or {}
        )
        return dataclasses.field(default=default, repr=is_logged, metadata={Flag: flag})
