"""Prints the script with which a shell completes the commands and flags of `encircle`."""

from argparse import ArgumentParser, _SubParsersAction

from encircle.errors import StageError

SHELLS = ("bash", "zsh", "tcsh")


def completion_script(parser: ArgumentParser, shell: str) -> str:
    """Return the script. A value that has no list of choices is completed as a file's name."""
    try:
        import shtab
    except ImportError:
        raise StageError("shell completion needs the extra `completion`: pip install shtab") from None
    [commands] = [action for action in parser._actions if isinstance(action, _SubParsersAction)]
    for command in commands.choices.values():
        for action in command._actions:
            if action.nargs != 0 and not action.choices:
                vars(action)["complete"] = shtab.FILE
    return shtab.complete(parser, shell)
