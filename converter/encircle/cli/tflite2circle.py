"""Stands in for ONE's command `tflite2circle IN OUT`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from encircle.backends.flatbuffer.schema import CIRCLE
from encircle.backends.flatbuffer.transcode import rewrite_as
from encircle.cli.main import set_up
from encircle.cli.terminal import as_a_command
from encircle.driver.boundary import enter_named_files, only_refusals
from encircle.errors import ConversionError
from encircle.version import __version__


@as_a_command()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tflite2circle", description="Rewrites a TensorFlow Lite model as Circle.")
    parser.add_argument("--version", action="version", version=f"tflite2circle (encircle) {__version__}")
    parser.add_argument("-V", "--verbose", action="store_true", help="accepted, as ONE's commands pass it")
    parser.add_argument("tflite", type=Path, help="the source")
    parser.add_argument("circle", type=Path, help="the output")
    arguments = parser.parse_args(argv)
    set_up(verbose=arguments.verbose)
    try:
        with only_refusals():
            enter_named_files({"source": arguments.tflite, "output": arguments.circle})
            rewrite_as(arguments.tflite, arguments.circle, CIRCLE)
    except ConversionError as error:
        print(f"tflite2circle: error: {error}", file=sys.stderr)
        return 255
    except KeyboardInterrupt:
        print("tflite2circle: interrupted", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
