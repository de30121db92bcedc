"""Reads a driver's section of an `onecc` config file."""

import configparser
import difflib
from collections.abc import Collection
from pathlib import Path

from encircle.cli.onecc.messages import complain
from encircle.errors import OptionError

_SWITCH_STATES = {**configparser.ConfigParser.BOOLEAN_STATES, "y": True, "t": True, "n": False, "f": False, "": False}


class _Parser(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        """Keep the case of keys, which configparser would lower."""
        return optionstr


def switch(word: str) -> bool:
    """Return the state that a word such as `True`, `no` or `1` stands for."""
    try:
        return _SWITCH_STATES[word.lower()]
    except KeyError:
        raise ValueError(f"{word!r} is neither True nor False") from None


def read_section(path: Path, section: str, texts: Collection[str], switches: Collection[str]) -> dict[str, str | bool]:
    """Return the values of the keys in `texts` and `switches`. Any other key gets a warning."""
    parser = _parse(path)
    if not parser.has_section(section):
        found = ", ".join(f"[{name}]" for name in parser.sections()) or "none"
        raise OptionError(f"{path} has no section [{section}]; it has {found}")

    values: dict[str, str | bool] = {}
    for key in parser.options(section):
        try:
            if key in switches:
                values[key] = switch(_value(parser, section, key))
            elif key in texts:
                values[key] = _value(parser, section, key)
            elif key not in parser.defaults():
                nearest = difflib.get_close_matches(key.lower(), [*texts, *switches], n=1)
                hint = f"; did you mean {nearest[0]}?" if nearest else ""
                complain("warning", f"{path}: the unknown key {key} is ignored{hint}")
        except (ValueError, configparser.Error) as error:
            raise OptionError(f"{path}: {key} in [{section}]: {error}") from error
    return values


def _parse(path: Path) -> _Parser:
    parser = _Parser(inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(path.read_text(encoding="utf-8-sig"), source=path.name)
    except OSError as error:
        raise OptionError(f"cannot read the config file {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise OptionError(f"cannot read the config file {path}: save it as UTF-8") from error
    except configparser.Error as error:
        raise OptionError(f"cannot read the config file {path}: {' '.join(str(error).split())}") from error
    return parser


def _value(parser: _Parser, section: str, key: str) -> str:
    try:
        value = parser.get(section, key)
    except configparser.InterpolationSyntaxError:  # A % that starts neither %% nor %(key)s is a literal %.
        value = parser.get(section, key, raw=True)
    if "\n" in value:
        raise ValueError("the next line is indented, which makes it part of this value")
    return value
