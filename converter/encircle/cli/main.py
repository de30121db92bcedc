"""The `encircle` command: parses the command line, runs a subcommand, and prints its outcome."""

import argparse
import atexit
import gc
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress

from encircle.cli.commands import COMMANDS
from encircle.cli.parser import Parser
from encircle.cli.terminal import as_a_command
from encircle.driver.boundary import only_refusals
from encircle.errors import ConversionError, one_line
from encircle.version import __version__


def make_parser(chosen: str | None) -> argparse.ArgumentParser:
    """Only the chosen command gets its flags, since adding all takes milliseconds of every start."""
    parser = Parser(prog="encircle", description="Converts ONNX models to TensorFlow Lite and Circle.")
    parser.add_argument("--version", action="version", version=f"encircle {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.purpose,
            description=command.purpose,
            epilog="examples:" + "".join(f"\n  encircle {name} {words}" for words in command.examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == chosen:
            command.add_arguments(subparser)
            subparser.add_argument("-q", "--quiet", action="store_true", help="print nothing but errors")
            subparser.set_defaults(run=command.run)
    return parser


def set_up(*, verbose: bool, quiet: bool = True) -> None:
    """Set up logging and the exit. Progress is shown only if the `encircle` logger is at level INFO."""
    atexit.register(gc.freeze)  # The system frees the graph and the modules faster than Python's last collection.
    logger = logging.getLogger("encircle")
    if verbose:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.DEBUG)
    elif not quiet:
        logger.setLevel(logging.INFO)


@as_a_command()
def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    arguments = make_parser(next(iter(words), None)).parse_args(words)
    set_up(verbose=getattr(arguments, "verbose", False), quiet=arguments.quiet)
    try:
        with only_refusals():
            outcome = arguments.run(arguments)
            lines = outcome if isinstance(outcome, list) else outcome.summary().split("\n")
            if lines and not arguments.quiet:
                print("\n".join(map(one_line, lines)))
    except ConversionError as error:
        if (report := getattr(error, "report", None)) and not arguments.quiet:  # A failed verification has figures.
            with suppress(OSError):  # A full disk must not hide the first cause.
                print(report.summary())
        print(f"encircle: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("encircle: interrupted", file=sys.stderr)
        return 130
    if not isinstance(outcome, list) and outcome.inconclusive:
        print(f"encircle: verification inconclusive: {outcome.inconclusive}", file=sys.stderr)
        return 3
    return 0
