"""Builds argparse's flags from the options. No flag is abbreviated, and none silently undoes an earlier one."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from encircle.flags import Flag, Scope, Syntax
from encircle.options import FLAGS, Options, keywords_for


class UsageExit(SystemExit):
    """The exit for a wrong command line. It keeps the message, which --json prints too."""

    message = ""


class Parser(argparse.ArgumentParser):
    def __init__(self, *, allow_abbrev: bool = False, **settings: Any) -> None:
        super().__init__(allow_abbrev=allow_abbrev, **settings)
        self.register("action", None, _Once)
        self.given: dict[str, object] = {}
        """The value of each single-valued flag that has come so far, which tells it from a default."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.given.clear()
        return super().parse_known_args(args, namespace)

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        if not status:
            super().exit(status, message)
        print(message, end="", file=sys.stderr)
        ending = UsageExit(status)
        ending.message = (message or "").removeprefix(f"{self.prog}: error: ").strip()
        raise ending


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON, also for a refusal")


def add_options(parser: argparse.ArgumentParser, keywords: Iterable[str]) -> None:
    """Add the flags of these options. One that is not given leaves nothing in the namespace."""
    groups: dict[str | None, argparse._ActionsContainer] = {None: parser}
    for keyword in keywords:
        flag = FLAGS[keyword]
        if flag.group not in groups:
            groups[flag.group] = parser.add_argument_group(flag.group)
        settings = _settings(flag, getattr(Options, keyword))
        groups[flag.group].add_argument(flag.name, dest=keyword, default=argparse.SUPPRESS, help=flag.help, **settings)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for the options that were given. The last signature gets the flags that follow it."""
    if hasattr(arguments, "signatures"):
        _end_signature(arguments)
        vars(arguments).update(arguments.common)
    return {keyword: value for keyword, value in vars(arguments).items() if keyword in FLAGS}


def _settings(flag: Flag, default: object) -> dict[str, Any]:
    if flag.metavar is None:
        return {"action": "store_true"}
    by_syntax: dict[Syntax, dict[str, Any]] = {
        Syntax.VALUE: {"type": flag.parse, "choices": flag.choices},
        Syntax.OPTIONAL: {"type": flag.parse, "nargs": "?", "const": True},
        Syntax.REPEATED: {"action": "append"},
        Syntax.NAMES: {"action": _Names, "const": True, "nargs": "?" if default is False else None},
        Syntax.PAIRS: {"action": _Pairs, "const": flag},
        Syntax.NAME_PAIRS: {"action": _Pairs, "const": flag},
        Syntax.SIGNATURE: {"action": _Signature},
    }
    return {"metavar": None if flag.choices else flag.metavar, **by_syntax[flag.syntax]}


class _Action(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        assert isinstance(parser, Parser)
        setattr(namespace, self.dest, self.combine(parser, namespace, values))

    def combine(self, parser: Parser, namespace: argparse.Namespace, given: Any) -> object:
        """Return the flag's value after one more use."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return "/".join(self.option_strings)


class _Once(_Action):
    """Stores one value. The flag may be repeated only with the same value."""

    def combine(self, parser: Parser, namespace: argparse.Namespace, given: Any) -> object:
        earlier = parser.given.setdefault(self.dest, given)
        if earlier is not given and earlier != given:
            _refuse_repeat(parser, self.name, earlier, given)
        return given


class _Names(_Action):
    """Gathers names with commas between them, from all uses of the flag. Without names it stores True."""

    def combine(self, parser: Parser, namespace: argparse.Namespace, given: Any) -> object:
        names = given.split(",") if isinstance(given, str) else given
        earlier = getattr(namespace, self.dest, None)
        if isinstance(earlier, list) and isinstance(names, list):
            return earlier + [name for name in names if name not in earlier]
        if earlier and earlier != names:
            parser.exit(2, f"{parser.prog}: error: {self.name} is given both with and without names\n")
        return names


class _Pairs(_Action):
    """Gathers NAME=VALUE pairs in a dictionary. `const` is the declared flag."""

    def combine(self, parser: Parser, namespace: argparse.Namespace, given: Any) -> object:
        flag: Flag = self.const
        is_of_names = flag.syntax is Syntax.NAME_PAIRS
        name, _, text = given.partition("=") if is_of_names else given.rpartition("=")
        try:
            value = flag.parse(text)
        except (ValueError, RecursionError):
            name = ""
        if not name or (is_of_names and not text):
            parser.error(f"{self.name} takes {flag.example}, not {given!r}")
        entries = getattr(namespace, self.dest, {})
        if name in entries and entries[name] != value:
            _refuse_repeat(parser, f"{self.name} {name!r}", entries[name], value)
        return entries | {name: value}


class _Signature(_Action):
    """Starts a signature. The flags about a source that follow it belong to that signature alone."""

    def combine(self, parser: Parser, namespace: argparse.Namespace, given: Any) -> object:
        name, has_source, source = given.partition("=")
        signatures = getattr(namespace, self.dest, {})
        if not name or name in signatures or (has_source and not source):
            parser.error(f"{self.name} takes a new NAME or NAME=MODEL.onnx, not {given!r}")
        for keyword in keywords_for(Scope.SIGNATURE):
            parser.given.pop(keyword, None)
        if signatures:
            _end_signature(namespace)
        else:
            namespace.common = _take_own_flags(namespace)
        return signatures | {name: {"source": source} if source else {}}


def _end_signature(namespace: argparse.Namespace) -> None:
    last = list(namespace.signatures.values())[-1]
    last.update(_take_own_flags(namespace))


def _take_own_flags(namespace: argparse.Namespace) -> dict[str, Any]:
    given = vars(namespace)
    return {keyword: given.pop(keyword) for keyword in keywords_for(Scope.SIGNATURE) if keyword in given}


def _refuse_repeat(parser: argparse.ArgumentParser, flag: str, first: object, second: object) -> NoReturn:
    parser.exit(2, f"{parser.prog}: error: {flag} is given twice, as {str(first)!r} and as {str(second)!r}\n")
