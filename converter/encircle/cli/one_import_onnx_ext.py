"""`one-import-onnx-ext [flags] IN.onnx OUT.circle`: encircle as an extension of ONE's own `one-import-onnx`."""

import argparse
import sys
from collections.abc import Sequence

from encircle.cli import one_import_onnx
from encircle.cli.onecc.flags import OWN_SWITCHES
from encircle.cli.onecc.installation import EXTENSION
from encircle.cli.terminal import as_a_command


@as_a_command()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=EXTENSION, description="Converts an ONNX model to Circle.")
    for name, purpose in OWN_SWITCHES.items():
        parser.add_argument(f"--{name}", dest="switches", action="append_const", const=f"--{name}", help=purpose)
    parser.add_argument("source", metavar="IN.onnx")
    parser.add_argument("output", metavar="OUT.circle")
    arguments = parser.parse_args(argv)
    paths = [f"--input_path={arguments.source}", f"--output_path={arguments.output}"]
    return one_import_onnx.main([*paths, *(arguments.switches or ()), "--disable_ext"])


if __name__ == "__main__":
    sys.exit(main())
