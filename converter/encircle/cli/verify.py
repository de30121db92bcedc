"""`encircle verify`.

examples:
  encircle verify model.onnx model.tflite
  encircle verify model.onnx model.circle --target onert --data inputs.npz --report report.html
"""

import argparse
from typing import TYPE_CHECKING

from encircle.cli.arguments import add_source_changes

if TYPE_CHECKING:
    from encircle.report.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx")
    parser.add_argument("converted", metavar="CONVERTED", help="a .tflite or .circle file, from any converter")
    parser.add_argument("--data", metavar="PATH", help="the inputs: an .npz, an .npy or a folder (default: seeded)")
    parser.add_argument("--target", metavar="NAME|FILE", help="run on this target's runtime (default: LiteRT)")
    parser.add_argument("--signature", metavar="NAME", help="the one to verify, of several (default: the first)")
    parser.add_argument("--tolerance", type=float, help="the error allowed, over the largest value (default: 0.0002)")
    parser.add_argument("--outputs-only", action="store_true", help="compare no inner tensors, which is quicker")
    parser.add_argument("--report", action="append", metavar="FILE", help="write a .json or .html report")
    add_source_changes(parser)


def run(arguments: argparse.Namespace) -> "Report":
    from encircle.driver.verify import verify

    flags = ("data", "target", "signature", "tolerance", "outputs_only", "report")
    changes = ("input_shapes", "sizes", "constants", "definitions", "inputs", "outputs")
    keywords = {flag: getattr(arguments, flag) for flag in flags + changes}
    report = verify(arguments.source, arguments.converted, **keywords)
    if not arguments.quiet:
        print(report.summary())
    return report
