"""`encircle rewrite`.

The graph stays as it is. What the output's schema cannot hold is refused by name.

examples:
  encircle rewrite model.tflite -o model.circle
  encircle rewrite model.tflite -o model.circle --target onert
  encircle rewrite model.circle -o model.tflite
  encircle rewrite model_vela.tflite -o model.cc
"""

import argparse

from encircle.driver.rewrite import rewrite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL", help="a TFLite or Circle file, from any tool")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="TFLite for .tflite, C++ for .cc, else Circle"
    )
    parser.add_argument(
        "--target", metavar="NAME|FILE", help="write this target's schema, and refuse the operators that it lacks"
    )


def run(arguments: argparse.Namespace) -> None:
    rewrite(arguments.source, arguments.output, target=arguments.target)
