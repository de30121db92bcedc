"""`encircle convert`.

examples:
  encircle convert model.onnx -o model.circle
  encircle convert model.onnx -o model.tflite --input-shape image=1,3,224,224 --verify
  encircle convert model.onnx -o model.tflite --channels-last --quantize int8 --calibration pictures/
"""

import argparse
import dataclasses
import sys
from typing import TYPE_CHECKING

from encircle.cli.arguments import add_source_changes, add_target, add_unroll
from encircle.cli.parser import Entry, Names
from encircle.cli.signatures import Signature, end_signatures
from encircle.cli.terminal import stage_display
from encircle.options import EDGE_TYPES, QUANTIZE_MODES, ROUTES, Options

if TYPE_CHECKING:
    from encircle.report.report import Report


class _State(Entry):
    def split(self, pair: str) -> tuple[str, str, str]:
        """The input's name ends at the first equals sign, and an output must follow it."""
        entry, equals, exit_ = pair.partition("=")
        return entry if exit_ else "", equals, exit_


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx")
    parser.add_argument("-o", "--output", required=True, help="its suffix picks the format")
    add_target(parser)
    parser.add_argument("--route", choices=ROUTES, default="direct", help="direct (default) needs no TensorFlow")

    graph = parser.add_argument_group("the graph")
    add_source_changes(graph)
    graph.add_argument("--keep-custom", action=Names, default=[], metavar="DOMAIN::OP", help="write a custom operator")
    graph.add_argument(
        "--signature",
        dest="signatures",
        action=Signature,
        metavar="NAME[=MODEL.onnx]",
        help="start one of several signatures; the sizes, constants and data that follow are its own",
    )
    graph.add_argument(
        "--channels-last",
        nargs="?",
        action=Names,
        const=True,
        default=False,
        metavar="A,B",
        help="make these inputs and outputs NHWC (default: all with 4 or 5 axes)",
    )
    graph.add_argument("--int32", action="store_true", help="leave no int64, at the inputs and outputs either")
    graph.add_argument("--float32", action="store_true", help="allow float64 to be computed in float32")
    add_unroll(graph)
    graph.add_argument("--fuse-lstm", action="store_true", help="write an LSTM as one operator, which keeps its state")
    graph.add_argument("--unfold-batch-matmul", action="store_true", help="write FULLY_CONNECTED for BATCH_MATMUL")

    app = parser.add_argument_group("for an app")
    app.add_argument("--image-mean", type=numbers, metavar="R,G,B", help="take uint8 pixels, and subtract this")
    app.add_argument("--image-std", type=numbers, metavar="R,G,B", help="and divide by this; both in pixel units")
    app.add_argument("--image-input", metavar="NAME", help="the picture, if the model has several inputs")
    app.add_argument("--image-bgr", action="store_true", help="the model wants BGR; the file takes RGB all the same")
    app.add_argument("--letterbox", action="store_true", help="resize picture files with grey bars, not by stretching")
    app.add_argument("--labels", metavar="FILE", help="write metadata with these labels, one in each line")
    app.add_argument("--pad-outputs", action="store_true", help="give detections their largest length, and a count")

    language = parser.add_argument_group("language models")
    language.add_argument("--context", type=int, metavar="N", help="give a decoder a fixed cache of so many tokens")
    language.add_argument("--tokenizer", metavar="FILE", help="the tokenizer.json, if it is not beside the model")

    quantization = parser.add_argument_group("quantization")
    quantization.add_argument("--quantize", choices=QUANTIZE_MODES)
    quantization.add_argument("--calibration", metavar="DATA", help="an .npz, or a folder of arrays or of pictures")
    quantization.add_argument(
        "--min-decibels", type=float, metavar="N", help="the signal-to-noise that --quantize mixed keeps (default: 20)"
    )
    quantization.add_argument("--integer-io", action="store_true", help="make inputs and outputs integers too")
    quantization.add_argument("--input-type", choices=EDGE_TYPES, help="the type of the float inputs")
    quantization.add_argument("--output-type", choices=EDGE_TYPES, help="the type of the float outputs")
    quantization.add_argument("--per-tensor", action="store_true", help="one scale for each tensor of weights")
    quantization.add_argument(
        "--state",
        dest="states",
        action=_State,
        const=(str, "INPUT=OUTPUT, as in h0=hn"),
        metavar="IN=OUT",
        help="this output is fed back to this input",
    )
    quantization.add_argument(
        "--keep-float", action=Names, default=(), metavar="A,B", help="leave these nodes in float"
    )

    evidence = parser.add_argument_group("evidence")
    evidence.add_argument("--verify", action="store_true", help="run source and result, and fail if they differ")
    evidence.add_argument("--data", metavar="DATA", help="the inputs for --verify (default: seeded ones)")
    evidence.add_argument("--outputs-only", action="store_true", help="let --verify compare no inner tensors")
    evidence.add_argument("--report", action="append", metavar="FILE", help="write a .json or .html report")
    evidence.add_argument("--save-intermediate", action="store_true", help="keep working files beside the output")
    evidence.add_argument("-v", "--verbose", action="store_true", help="print the log as it is written")


def run(arguments: argparse.Namespace) -> "Report":
    from encircle.driver.convert import convert

    end_signatures(arguments)
    keywords = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)}
    with stage_display(sys.stderr.isatty() and not (arguments.quiet or arguments.verbose)):
        report = convert(arguments.source, arguments.output, **keywords)
    if not arguments.quiet:
        print(report.summary())
    return report
