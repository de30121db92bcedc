"""Prints the lines of `one-import-onnx` on stderr, in ONE's form."""

import sys

from encircle.cli.onecc.installation import DRIVER
from encircle.errors import OptionError, one_line


class ShapeFlagError(OptionError):
    """A shape does not fit the model. ONE prints it as a ValueError, and scripts look for that word."""


def complain(kind: str, text: object) -> None:
    """Print one line. `kind` is `warning` or, as in ONE, the name of an exception's class."""
    print(f"{DRIVER}: {kind}: {one_line(str(text))}", file=sys.stderr)
