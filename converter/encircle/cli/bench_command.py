"""Declares the flags of `encircle bench`."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import TYPE_CHECKING

import encircle
from encircle.cli.parser import add_json_flag, add_options

if TYPE_CHECKING:
    from encircle.report.bench_report import Benchmark


def add_bench_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a .tflite, .circle or .litertlm file")
    parser.add_argument("--source", metavar="MODEL.onnx", help="add onnxruntime's figures, and what each file keeps")
    parser.add_argument(
        "--target",
        action="append",
        metavar="NAME|FILE",
        help="run on this target's runtime; give it once, or once for each file (default: LiteRT)",
    )
    parser.add_argument("--signature", metavar="NAME", help="the one to measure (default: all)")
    parser.add_argument("--data", help="the samples to compare on, of which the first is timed (default: seeded ones)")
    parser.add_argument("--threads", type=int, default=SUPPRESS, metavar="N", help="threads of the CPU (default: 1)")
    parser.add_argument("--seconds", type=float, default=SUPPRESS, help="how long to time all files (default: 2)")
    add_json_flag(parser)
    add_options(parser, ("input_shapes", "report"))


def run_bench(arguments: Namespace) -> "Benchmark":
    keywords = {name: value for name, value in vars(arguments).items() if name not in ("run", "quiet", "json")}
    return encircle.bench(**keywords)
