"""A parser on which no flag silently undoes an earlier one."""

import argparse
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Once)
        self.given: dict[str, object] = {}
        """The value of each single-valued flag that has come so far, which tells it from a default."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.given.clear()
        return super().parse_known_args(args, namespace)


class _Once(argparse.Action):
    """Stores one value. The flag may be repeated only with the same value."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option: str | None = None
    ) -> None:
        assert isinstance(parser, Parser)
        earlier = parser.given.setdefault(self.dest, values)
        if earlier is not values and earlier != values:
            _refuse_repeat(parser, "/".join(self.option_strings), earlier, values)
        setattr(namespace, self.dest, values)


class Names(argparse.Action):
    """Gathers names with commas between them, from all uses of the flag. Without names it stores `const`."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option: str | None = None
    ) -> None:
        names = values.split(",") if isinstance(values, str) else values
        earlier = getattr(namespace, self.dest)
        if isinstance(earlier, list) and isinstance(names, list):
            names = earlier + [name for name in names if name not in earlier]
        elif earlier and earlier != names:
            parser.exit(2, f"{parser.prog}: error: {option} is given both with and without names\n")
        setattr(namespace, self.dest, names)


class Entry(argparse.Action):
    """Gathers NAME=VALUE pairs in a dictionary. `const` is the function that reads a value, and how to write one."""

    def split(self, pair: str) -> tuple[str, str, str]:
        return pair.rpartition("=")

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option: str | None = None
    ) -> None:
        (read, form), (name, _, text) = self.const, self.split(str(values))
        try:
            value = read(text)
        except (ValueError, RecursionError):
            name = ""
        if not name:
            parser.error(f"{option} takes {form}, not {values!r}")
        entries = getattr(namespace, self.dest) or {}
        if name in entries and entries[name] != value:
            _refuse_repeat(parser, f"{option} {name!r}", entries[name], value)
        setattr(namespace, self.dest, entries | {name: value})


def _refuse_repeat(parser: argparse.ArgumentParser, flag: str, first: object, second: object) -> NoReturn:
    parser.exit(2, f"{parser.prog}: error: {flag} is given twice, as {str(first)!r} and as {str(second)!r}\n")
