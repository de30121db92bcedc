"""`encircle legalize`.

examples:
  encircle legalize model.onnx -o simple.onnx --unroll --input-shape audio=1,100,40
  encircle legalize model.onnx -o simple.onnx --int32 --keep-io-order --external-data
"""

import argparse

from encircle.cli.arguments import add_input_shapes, add_unroll
from encircle.errors import one_line

KEYWORDS = (
    "input_shapes",
    "unroll",
    "unroll_rnn",
    "unroll_lstm",
    "unroll_gru",
    "int32",
    "keep_io_order",
    "external_data",
    "size_threshold",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL.onnx")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.onnx")
    add_input_shapes(parser)
    add_unroll(parser)
    parser.add_argument("--int32", action="store_true", help="turn int64 into int32 wherever ONNX allows it")
    parser.add_argument("--keep-io-order", action="store_true", help="number inputs and outputs: 0001_a, 0002_c")
    parser.add_argument("--external-data", action="store_true", help="write the weights to OUT.onnx.data")
    parser.add_argument(
        "--size-threshold",
        type=int,
        default=argparse.SUPPRESS,
        metavar="BYTES",
        help="tensors up to this size stay in OUT.onnx (default: 1024)",
    )


def run(arguments: argparse.Namespace) -> None:
    from encircle.driver.onnx_commands import legalize

    keywords = {name: value for name, value in vars(arguments).items() if name in KEYWORDS}
    legalize(arguments.source, arguments.output, **keywords)
    if not arguments.quiet:
        print(f"wrote {one_line(arguments.output)}")
