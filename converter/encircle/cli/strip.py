"""`encircle strip`.

examples:
  encircle strip model.onnx -o report.onnx
  encircle strip model.onnx -o report.onnx --threshold 16
"""

import argparse
import os

from encircle.errors import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.onnx")
    parser.add_argument(
        "--threshold", type=int, default=128, metavar="N", help="keep constants of up to N elements (default: 128)"
    )


def run(arguments: argparse.Namespace) -> None:
    from encircle.driver.named_files import enter_named_files
    from encircle.frontend.onnx.reading import read
    from encircle.frontend.onnx.saving import save
    from encircle.frontend.onnx.stripping import stripped

    enter_named_files(vars(arguments))
    result = stripped(read(arguments.source), arguments.threshold)
    save(result.model, arguments.output)
    if not arguments.quiet:
        size = os.path.getsize(arguments.output)
        print(f"wrote {one_line(arguments.output)}: {size:,} bytes, {result.replaced} tensors replaced")
        for kept in result.kept:
            print(one_line(f"kept the values of {kept}"))
