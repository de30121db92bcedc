"""The `encircle` command: parses the command line, runs a subcommand, and prints its outcome."""

import argparse
import atexit
import gc
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from encircle.cli.commands import COMMANDS
from encircle.cli.completion import SHELLS, completion_script
from encircle.cli.parser import Parser, UsageExit
from encircle.cli.terminal import as_a_command
from encircle.driver.boundary import only_refusals
from encircle.errors import ConversionError, one_line
from encircle.report.refusal_facts import of_refusal
from encircle.version import __version__

if TYPE_CHECKING:
    from encircle.driver.building.results import BuildReport
    from encircle.report.bench_report import Benchmark
    from encircle.report.report import Report


class _UsageError(ConversionError):
    code = "usage"


class _InterruptedError(ConversionError):
    code = "interrupted"


class _PrintCompletion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: object, shell: Any, option: str | None = None) -> None:
        print(completion_script(make_parser(*COMMANDS), shell))
        parser.exit()


def make_parser(*chosen: str | None) -> argparse.ArgumentParser:
    """Return the parser. Only the chosen commands get their flags, since all would add milliseconds to each start."""
    parser = Parser(prog="encircle", description="Converts ONNX models to TensorFlow Lite and Circle.")
    parser.add_argument("--version", action="version", version=f"encircle {__version__}")
    parser.add_argument(
        "--print-completion",
        action=_PrintCompletion,
        default=argparse.SUPPRESS,
        choices=SHELLS,
        help="print a shell's completion script",
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.purpose,
            description=command.purpose,
            epilog="examples:" + "".join(f"\n  encircle {name} {words}" for words in command.examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name in chosen:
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
    command = next(iter(words), "")
    arguments = argparse.Namespace(json="--json" in takewhile(lambda word: word != "--", words), quiet=False)
    try:
        with only_refusals():
            arguments = make_parser(command).parse_args(words)
            set_up(verbose=getattr(arguments, "verbose", False), quiet=arguments.quiet)
            outcome = arguments.run(arguments)
            _print(outcome, arguments)
    except UsageExit as ending:
        _print_refusal(command, _UsageError(ending.message), arguments)
        raise
    except ConversionError as error:
        _print_refusal(command, error, arguments)
        print(f"encircle: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        _print_refusal(command, _InterruptedError("interrupted"), arguments)
        print("encircle: interrupted", file=sys.stderr)
        return 130
    if not isinstance(outcome, list) and outcome.inconclusive:
        print(f"encircle: verification inconclusive: {outcome.inconclusive}", file=sys.stderr)
        return 3
    return 0


def _print(outcome: "Report | Benchmark | BuildReport | list[str]", arguments: argparse.Namespace) -> None:
    if not isinstance(outcome, list) and getattr(arguments, "json", False):
        print(json.dumps(outcome.to_dict()))
    elif getattr(arguments, "json", False) or not arguments.quiet:
        lines = outcome if isinstance(outcome, list) else outcome.summary().split("\n")
        print("".join(f"{one_line(line)}\n" for line in lines), end="")


def _print_refusal(command: str, error: ConversionError, arguments: argparse.Namespace) -> None:
    """Print what belongs on standard output: the figures of a failed verification, or the refusal as JSON."""
    with suppress(OSError):  # A full disk must not hide the first cause.
        if report := getattr(error, "report", None):
            _print(report, arguments)
        elif getattr(arguments, "json", False):
            print(json.dumps(of_refusal(command, error)))
