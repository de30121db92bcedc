#!/usr/bin/env python3
"""Writes the manual's references of flags, operators, forms and workarounds from the code.

A test fails if one of these pages is out of date.
"""

import argparse
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from encircle.cli.commands import COMMANDS
from encircle.cli.onecc.flags import make_parser as make_onecc_parser
from encircle.flags import Flag, Scope
from encircle.frontend.lowering.engine.registry import LOWERINGS, NEWEST_OPSET, REFUSALS
from encircle.frontend.lowering.families import dynamic_quantization
from encircle.frontend.lowering.supported import register_all
from encircle.options import FLAGS
from encircle.targets.loading import built_in_names, load_target
from encircle.targets.spec.target import FORMS, Target
from encircle.targets.workarounds import schedule

DOCS = Path(__file__).parent.parent / "docs"
_MOST_OPERATORS_NAMED = 8


def flags_page() -> Iterator[str]:
    yield "# Commands and flags"
    yield (
        "Each command has `--help`, and `--quiet`, which leaves only errors. Flags are not abbreviated. One that takes"
        " names adds up when it is repeated, and any other takes one value. A path that starts with a dash goes after"
        " `--`, or after an equals sign. `encircle --version` prints the release. [Pipelines](pipelines.md#exit-codes)"
        " has the exit codes."
    )
    for name, command in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        command.add_arguments(parser)
        yield f"## {name}"
        yield _sentence(command.purpose)
        yield "\n".join(["```text", *(f"encircle {name} {words}" for words in command.examples), "```"])
        yield from _convert_flags(parser) if name == "convert" else _other_flags(parser)
    yield "## one-import-onnx"
    yield "It [replaces ONE's command](migration.md). A switch may have a value, as in `--unroll_lstm True`."
    yield _items(_argument(action) for action in make_onecc_parser()._actions if action.dest != "help")


def _convert_flags(parser: argparse.ArgumentParser) -> Iterator[str]:
    ungrouped = [action for action in parser._actions if not (action.dest in FLAGS and FLAGS[action.dest].group)]
    yield _items(map(_argument, ungrouped))
    for group in dict.fromkeys(flag.group for flag in FLAGS.values() if flag.group):
        yield f"### {group.capitalize()}"
        actions = [action for action in parser._actions if action.dest in FLAGS and FLAGS[action.dest].group == group]
        yield _items(" ".join([_argument(action), *_rules(action.dest, FLAGS[action.dest])]) for action in actions)


def _other_flags(parser: argparse.ArgumentParser) -> Iterator[str]:
    shared = [action for action in parser._actions if action.dest in FLAGS and action.help == FLAGS[action.dest].help]
    yield _items(_argument(action) for action in parser._actions if action not in shared)
    if shared:
        yield f"As for [convert](#convert): {_names(action.option_strings[-1] for action in shared)}."


def _argument(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    if not action.option_strings:
        usage = value
    elif action.nargs == 0 or value == "BOOL":
        usage = ", ".join(action.option_strings)
    else:
        usage = f"{', '.join(action.option_strings)} {f'[{value}]' if action.nargs == '?' else value}"
    return f"`{usage}`: {_sentence(action.help)}"


def _rules(keyword: str, flag: Flag) -> Iterator[str]:
    """Yield what a flag's declaration says besides its help."""
    if flag.needs:
        yield _sentence(f"needs {'; '.join(flag.needs)}")
    if flag.not_for:
        yield _sentence(f"not with {', '.join(way.value for way in flag.not_for)}")
    if Scope.SIGNATURE in flag.scope:
        yield "Each signature may have its own."
    if flag.name != f"--{keyword.replace('_', '-')}":
        yield f"Keyword: `{keyword}`."


def operators_page() -> Iterator[str]:
    register_all()
    limits = {
        name: "; ".join(dict.fromkeys(limit for form in forms if form.limits for limit in form.limits.split("; ")))
        for name, forms in sorted(LOWERINGS.items())
        if not name.startswith(f"{dynamic_quantization.DOMAIN}::")
        if not name.endswith("*")
    }
    reasons: dict[str, list[str]] = {}
    for name, reason in sorted(REFUSALS.items()):
        reasons.setdefault(reason, []).append(name)
    yield "# Operators"
    yield (
        f"Each operator converts at every opset from 6 to {NEWEST_OPSET} that has it, with all of its attributes,"
        " except as its limits say. One that a later opset redefines is refused. A target may refuse more, which"
        " [`encircle check`](pipelines.md#check-a-model) lists."
    )
    yield "## Converted in full"
    yield ", ".join(name for name, limit in limits.items() if not limit)
    yield "## Converted with limits"
    yield _items(f"**{name}**: {limit}" for name, limit in limits.items() if limit)
    yield "## Refused"
    yield _items(f"**{', '.join(names)}**: {reason}" for reason, names in reasons.items())


def forms_page() -> Iterator[str]:
    yield "# Forms"
    yield (
        "A form is a kind of operator that a [target file](targets.md#target-files) can list under `without`, `wrong`"
        " or `risky`. Each is shown with the built-in targets that list it, and for which operators."
    )
    targets = [load_target(name) for name in built_in_names()]
    targets += [target.preferred for target in targets if target.preferred]
    yield _items(
        f"`{name}`: {form.meaning or f'An operator {form.text}.'} {_users_of_form(name, targets)}".strip()
        for name, form in sorted(FORMS.items())
    )


def _users_of_form(form: str, targets: list[Target]) -> str:
    users: dict[str, dict[str, None]] = {}
    for target in targets:
        kinds = sorted(kind for kind, kernel in target.operators.items() if form in (*kernel.without, *kernel.wrong))
        if kinds:
            named = ", ".join(kinds) if len(kinds) <= _MOST_OPERATORS_NAMED else "many operators"
            users.setdefault(named, {})[target.name] = None
    return " ".join(f"{_names(names)}: {kinds}." for kinds, names in users.items())


def workarounds_page() -> Iterator[str]:
    yield "# Workarounds"
    yield (
        "A workaround avoids a consumer's fault that no single operator shows. It runs for a target that sets its name"
        " to `true` in the table `workarounds` of its [file](targets.md#target-files)."
    )
    targets = [load_target(name, for_bundle=bundle) for name in built_in_names() for bundle in (False, True)]
    for name, workaround in sorted(schedule.ALL.items()):
        yield f"## {name}"
        yield inspect.getdoc(workaround.apply)
        users = [each.name for each in targets if name in (*each.workarounds, *each.as_delegated().workarounds)]
        if users:
            yield f"Targets: {_names(dict.fromkeys(users))}."


def _sentence(text: str) -> str:
    """Return a help text as a sentence, with the flags that it names as code."""
    return re.sub(r"--route [\w-]+|--[\w-]+|<\w+>\S*", r"`\g<0>`", text[0].upper() + text[1:]) + "."


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _items(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


PAGES = {
    "commands.md": flags_page,
    "operators.md": operators_page,
    "forms.md": forms_page,
    "workarounds.md": workarounds_page,
}


def page(name: str) -> str:
    return "\n\n".join(["<!-- Generated by scripts/reference_pages.py. -->", *PAGES[name]()]) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(page(name), encoding="utf-8")
