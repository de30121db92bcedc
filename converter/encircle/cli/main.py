"""The `encircle` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`.

The `run` of a subcommand that may verify returns its report, which decides the exit code.
"""

import argparse
import atexit
import gc
import importlib
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress

from encircle.cli.abbreviations import spelled_out
from encircle.cli.parser import Parser
from encircle.cli.terminal import as_a_command
from encircle.driver.boundary import only_refusals
from encircle.errors import ConversionError
from encircle.version import __version__

COMMANDS = {
    "convert": "convert an ONNX model to .tflite, .circle or .savedmodel",
    "verify": "compare a converted model with its ONNX source",
    "inspect": "describe an ONNX, TFLite or Circle file",
    "legalize": "rewrite an ONNX model into simpler ONNX",
    "strip": "replace the weights of an ONNX model, for a bug report",
    "rewrite": "rewrite a .tflite file as .circle",
}


def make_parser(chosen: str | None) -> argparse.ArgumentParser:
    """Only the chosen command's module is imported. The rest of its docstring, after the first line, ends its help."""
    parser = Parser(prog="encircle", description="Converts ONNX models to TensorFlow Lite and Circle.")
    parser.add_argument("--version", action="version", version=f"encircle {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=purpose, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == chosen:
            module = importlib.import_module(f"encircle.cli.{name}")
            module.add_arguments(command)
            command.add_argument("-q", "--quiet", action="store_true", help="print nothing but errors")
            command.epilog = (module.__doc__ or "").partition("\n\n")[2]
            command.set_defaults(run=module.run)
    return parser


def set_up(*, verbose: bool, quiet: bool = True) -> None:
    """Set up logging and the exit. Progress is shown only if the `encircle` logger is at level INFO."""
    atexit.register(gc.freeze)  # the system frees the graph and the modules faster than Python's last collection
    logger = logging.getLogger("encircle")
    if verbose:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.DEBUG)
    elif not quiet:
        logger.setLevel(logging.INFO)


@as_a_command()
def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    arguments = make_parser(next(iter(words), None)).parse_args(spelled_out(words))
    set_up(verbose=getattr(arguments, "verbose", False), quiet=arguments.quiet)
    try:
        with only_refusals():
            report = arguments.run(arguments)
    except ConversionError as error:
        if (report := getattr(error, "report", None)) and not arguments.quiet:  # the figures of a failed verification
            with suppress(OSError):  # a full disk must not hide the first cause
                print(report.summary())
        print(f"encircle: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("encircle: interrupted", file=sys.stderr)
        return 130
    if report and report.inconclusive:
        print(f"encircle: verification inconclusive: {report.inconclusive}", file=sys.stderr)
        return 3
    return 0
