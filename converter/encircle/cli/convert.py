"""`encircle convert`.

examples:
  encircle convert model.onnx -o model.circle
  encircle convert model.onnx -o model.tflite --input-shape image=1,3,224,224 --verify
  encircle convert model.onnx -o model.tflite --channels-last --quantize int8 --calibration pictures/
"""

import argparse
import dataclasses
import sys

from encircle.cli.arguments import add_cut, add_input_shapes, add_target, add_unroll, names
from encircle.cli.progress import stage_display
from encircle.pipeline.options import QUANTIZE_MODES, ROUTES, Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx")
    parser.add_argument("-o", "--output", required=True, help="its suffix picks the format")
    add_target(parser)
    parser.add_argument("--route", choices=ROUTES, default="direct", help="direct (default) needs no TensorFlow")

    graph = parser.add_argument_group("the graph")
    add_input_shapes(graph)
    add_cut(graph)
    graph.add_argument(
        "--channels-last",
        nargs="?",
        type=names,
        const=True,
        default=False,
        metavar="A,B",
        help="make these inputs and outputs NHWC (default: all with 4 or 5 axes)",
    )
    graph.add_argument("--int32", action="store_true", help="leave no int64, at the inputs and outputs either")
    add_unroll(graph)
    graph.add_argument("--unfold-batch-matmul", action="store_true", help="write FULLY_CONNECTED for BATCH_MATMUL")

    quantization = parser.add_argument_group("quantization")
    quantization.add_argument("--quantize", choices=QUANTIZE_MODES)
    quantization.add_argument("--calibration", metavar="DATA", help="an .npz, or a folder of .npy or .npz files")
    quantization.add_argument("--integer-io", action="store_true", help="make inputs and outputs integers too")
    quantization.add_argument("--keep-float", type=names, default=(), metavar="A,B", help="leave these nodes in float")

    evidence = parser.add_argument_group("evidence")
    evidence.add_argument("--verify", action="store_true", help="run source and result, and fail if they differ")
    evidence.add_argument("--data", metavar="FILE.npz", help="the inputs for --verify (default: seeded ones)")
    evidence.add_argument("--report", action="append", metavar="FILE", help="write a .json or .html report")
    evidence.add_argument("--save-intermediate", action="store_true", help="keep working files beside the output")
    evidence.add_argument("-v", "--verbose", action="store_true", help="print the log as it is written")


def run(arguments: argparse.Namespace) -> None:
    from encircle.pipeline.convert import convert

    keywords = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)}
    with stage_display(sys.stderr.isatty() and not (arguments.quiet or arguments.verbose)):
        report = convert(arguments.source, arguments.output, **keywords)
    if not arguments.quiet:
        print(report.summary())
