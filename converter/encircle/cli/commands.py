"""The subcommands of `encircle`. Each imports its work only when it runs, so that --help is quick."""

import json
import os
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import encircle
from encircle.cli.bench_command import add_bench_arguments, run_bench
from encircle.cli.build_command import add_build_arguments, run_build
from encircle.cli.description_text import description_lines
from encircle.cli.parser import add_json_flag, add_options, given_options
from encircle.cli.terminal import stage_display
from encircle.flags import Scope
from encircle.options import FLAGS, NOT_FOR_CHECK, keywords_for

if TYPE_CHECKING:
    from encircle.driver.building.results import BuildReport
    from encircle.report.bench_report import Benchmark
    from encircle.report.report import Report


class Command(NamedTuple):
    purpose: str
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], "Report | Benchmark | BuildReport | list[str]"]
    """It returns a report, which decides the exit code, or the lines to print."""
    examples: list[str]


def _convert_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx", help="the source")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        help="a .tflite, .circle, .cc, .litertlm or .savedmodel; its suffix picks the format",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="print the log as it is written")
    add_json_flag(parser)
    add_options(parser, FLAGS)


def _convert(arguments: Namespace) -> "Report":
    with stage_display(sys.stderr.isatty() and not (arguments.quiet or arguments.verbose)):
        return encircle.convert(arguments.source, arguments.output, **given_options(arguments))


def _check_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx", help="the source")
    parser.add_argument(
        "--target",
        action="append",
        default=SUPPRESS,
        metavar="NAME|FILE",
        help="list this target's problems; repeat it for several (default: a table of all)",
    )
    add_json_flag(parser)
    add_options(parser, [keyword for keyword in FLAGS if keyword not in ("target", *NOT_FOR_CHECK)])


def _check(arguments: Namespace) -> list[str]:
    with stage_display(sys.stderr.isatty() and not arguments.quiet):
        report = encircle.check(arguments.source, **given_options(arguments))
    if report.error:
        vars(report.error)["report"] = report  # The command prints it before the error, as for a failed verification.
        raise report.error
    return [json.dumps(report.to_dict())] if arguments.json else report.summary().split("\n")


def _verify_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx", help="the source")
    parser.add_argument("converted", metavar="CONVERTED", help="a .tflite, .circle or .litertlm, from any converter")
    parser.add_argument("--target", metavar="NAME|FILE", help="run on this target's runtime (default: LiteRT)")
    parser.add_argument("--signature", metavar="NAME", help="the one to verify, of several (default: the first)")
    parser.add_argument("--tolerance", type=float, help="the error allowed, over the largest value (default: 0.0002)")
    add_json_flag(parser)
    add_options(parser, keywords_for(Scope.VERIFY))


def _verify(arguments: Namespace) -> "Report":
    own = {"signature": arguments.signature, "tolerance": arguments.tolerance}
    return encircle.verify(arguments.source, arguments.converted, **own, **given_options(arguments))


def _inspect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="FILE", help="an ONNX, TFLite or Circle model, or a .litertlm bundle")
    parser.add_argument("--json", action="store_true", help="print JSON; for ONNX, with a row for each node and tensor")


def _inspect(arguments: Namespace) -> list[str]:
    description = encircle.inspect(arguments.source)
    return [json.dumps(description)] if arguments.json else list(description_lines(description))


def _legalize_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx", help="the source")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.onnx", help="the result")
    parser.add_argument("--unroll", action="store_true", help="unroll RNN, LSTM and GRU nodes")
    parser.add_argument("--int32", action="store_true", help="turn int64 into int32 wherever ONNX allows it")
    parser.add_argument("--keep-io-order", action="store_true", help="number inputs and outputs: 0001_a, 0002_c")
    parser.add_argument("--external-data", action="store_true", help="write the weights to OUT.onnx.data")
    parser.add_argument(
        "--size-threshold",
        type=int,
        default=SUPPRESS,
        metavar="BYTES",
        help="tensors up to this size stay in OUT.onnx (default: 1024)",
    )
    add_options(parser, keywords_for(Scope.LEGALIZE))


def _legalize(arguments: Namespace) -> list[str]:
    encircle.legalize(**{name: value for name, value in vars(arguments).items() if name not in ("run", "quiet")})
    return [f"wrote {arguments.output}"]


def _strip_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx", help="the source")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.onnx", help="the result")
    parser.add_argument(
        "--threshold", type=int, default=128, metavar="N", help="keep constants of up to N elements (default: 128)"
    )


def _strip(arguments: Namespace) -> list[str]:
    """The public function does not say what it kept, and the user should know that before sharing the file."""
    from encircle.driver.onnx_commands import strip_to_file

    result = strip_to_file(arguments.source, arguments.output, arguments.threshold)
    written = (
        f"wrote {arguments.output}: {os.path.getsize(arguments.output):,} bytes, {result.replaced} tensors replaced"
    )
    return [written, *(f"kept the values of {kept}" for kept in result.kept)]


def _rewrite_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL", help="a TFLite or Circle file, from any tool")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="TFLite for .tflite, C++ for .cc, else Circle"
    )
    parser.add_argument(
        "--target", metavar="NAME|FILE", help="write this target's schema, and refuse the operators that it lacks"
    )


def _rewrite(arguments: Namespace) -> list[str]:
    encircle.rewrite(arguments.source, arguments.output, target=arguments.target)
    return []


COMMANDS = {
    "convert": Command(
        "convert an ONNX model to TensorFlow Lite or Circle",
        _convert_arguments,
        _convert,
        [
            "model.onnx -o model.circle",
            "model.onnx -o model.tflite --input-shape image=1,3,224,224 --verify",
            "model.onnx -o model.tflite --channels-last --quantize int8 --calibration images/",
        ],
    ),
    "check": Command(
        "list all that each target would refuse, narrow or leave to a fallback",
        _check_arguments,
        _check,
        ["model.onnx", "model.onnx --target micro --target gpu --size batch=1"],
    ),
    "verify": Command(
        "compare a converted model with its ONNX source",
        _verify_arguments,
        _verify,
        ["model.onnx model.tflite", "model.onnx model.circle --target onert --data inputs.npz --report report.html"],
    ),
    "bench": Command(
        "measure the latency, memory and time by operator of converted files",
        add_bench_arguments,
        run_bench,
        ["model.tflite", "float.tflite int8.tflite --source model.onnx --data images/ --report bench.html"],
    ),
    "build": Command(
        "run the conversions that encircle.toml lists",
        add_build_arguments,
        run_build,
        ["android npu", "models/encircle.toml --jobs 2"],
    ),
    "inspect": Command("describe a model file", _inspect_arguments, _inspect, ["model.onnx", "model.circle --json"]),
    "legalize": Command(
        "rewrite an ONNX model into simpler ONNX",
        _legalize_arguments,
        _legalize,
        [
            "model.onnx -o simple.onnx --unroll --input-shape audio=1,100,40",
            "model.onnx -o simple.onnx --int32 --keep-io-order --external-data",
        ],
    ),
    "strip": Command(
        "replace the weights of an ONNX model, for a bug report",
        _strip_arguments,
        _strip,
        ["model.onnx -o report.onnx", "model.onnx -o report.onnx --threshold 16"],
    ),
    "rewrite": Command(
        "write a TFLite or Circle file in another format, with its graph unchanged",
        _rewrite_arguments,
        _rewrite,
        [
            "model.tflite -o model.circle",
            "model.tflite -o model.circle --target onert",
            "model.circle -o model.tflite",
            "model_vela.tflite -o model.cc",
        ],
    ),
}
