"""Declares the flags of `one-import-onnx`, which are also the keys of its section in a config file."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from onnx import ValueInfoProto

from encircle.cli.onecc.config import read_section, switch
from encircle.cli.onecc.installation import DRIVER, EXTENSION
from encircle.cli.onecc.messages import ShapeFlagError
from encircle.cli.parser import Parser
from encircle.files import file_name
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.options import ROUTES
from encircle.version import __version__

Shapes = dict[str, list[int]]

_ENTRY = re.compile(r"\s*(?P<name>.*?)\s*\[(?P<sizes>\s*(?:\d+\s*(?:,\s*\d+\s*)*)?)\]\s*(?:,|$)")


def parse_shapes(flag: str, text: str, values: Sequence[ValueInfoProto]) -> Shapes:
    """Parse shapes, which are written `[1,2,3]` for a lone tensor and else `a[1,2],b[3]`."""
    if _ENTRY.sub("", text):
        raise ShapeFlagError(f"{flag} {text}: write [1,2,3] for a lone tensor, else a[1,2],b[3]")
    declared = {value.name: dims_of(value.type) for value in values}
    shapes = {}
    for entry in _ENTRY.finditer(text):
        name = entry["name"] or (values[0].name if len(declared) == 1 else "")
        if name not in declared:
            raise ShapeFlagError(f"{flag}: {entry[0].strip(' ,')} names none of {', '.join(declared)}")
        shapes[name] = [int(size) for size in re.findall(r"\d+", entry["sizes"])]
        if (dims := declared[name]) is not None and len(dims) != len(shapes[name]):
            raise ShapeFlagError(f"{flag}: {name} has {len(dims)} dimensions, not {len(shapes[name])}")
    return shapes


def single_batches(inputs: Sequence[ValueInfoProto]) -> None:
    """Make each dynamic first dimension 1. Other dynamic dimensions stay."""
    for value in inputs:
        shape = value.type.tensor_type.shape.dim
        if shape and shape[0].dim_value <= 0:
            shape[0].dim_value = 1


# Each flag with a value maps to its short form, if it has one, and its help.
_VALUES = {
    "input_path": ("-i", "the ONNX model"),
    "output_path": ("-o", "the Circle file to write, whatever its suffix; the log goes to OUTPUT_PATH.log"),
    "input_arrays": ("-I", "the names of the inputs, with commas; checked, but the graph is not cut"),
    "output_arrays": ("-O", "the same for the outputs"),
    "input_shapes": ("", "fix dynamic dimensions: [1,3,224,224] for a lone input, else a[1,2],b[3]"),
    "output_shapes": ("", "the shapes that the outputs are expected to have, in the same form"),
    "route": ("", f"one of {', '.join(ROUTES)}; the first by default"),
    "target": ("", "the name or file of a target; circle by default"),
    "quantize": ("", "use int8, int16x8 or mixed in place of one-quantize; for --target one-npu"),
    "calibration": ("", "real inputs for --quantize: an .npz, or a folder of arrays"),
    "min_decibels": ("", "the SQNR that each part of each output must keep under --quantize"),
    "model_format": ("", "accepted, without effect"),
    "converter_version": ("", "accepted, without effect"),
}
_PATHS = ("input_path", "output_path", "target", "calibration")
CONVERSION_SWITCHES = {
    "unroll_rnn": "leave no loop for RNN",
    "unroll_lstm": "leave no loop for LSTM",
    "experimental_disable_batchmatmul_unfold": "keep BATCH_MATMUL also for a stack of constant matrices",
    "save_intermediate": "keep the working files beside the output",
    "keep_io_order": "the order is always kept; with --save_intermediate, also write the renamed <stem>~.onnx",
}
"""These switches are also passed on to an extension."""
OWN_SWITCHES = CONVERSION_SWITCHES | {
    "unfold_batch_matmul": "leave no BATCH_MATMUL, for back ends that lack it; one-quantize then stops at attention",
    "int32": "leave no int64, at the inputs and outputs either",
    "float32": "allow float64 to be computed in float32, and make such inputs and outputs float32",
}
"""These switches are passed on to encircle's own extension."""
_SWITCHES = OWN_SWITCHES | {
    "dynamic_batch_to_single_batch": "make each input's dynamic first dimension 1",
    "integer_io": "make the inputs and outputs of a quantized model integers too",
    "force_ext": f"convert with the {EXTENSION} beside this command, if there is one",
    "disable_ext": f"never fall back on {EXTENSION}",
    "verbose": "show the log as it is written",
}
_SPELLINGS = {"verbose": ["-V", "--verbose"], "unfold_batch_matmul": ["--unfold_batch_matmul", "--unfold-batch-matmul"]}
_EXAMPLES = f"""\
examples:
  {DRIVER} -i model.onnx -o model.circle --unroll_lstm
  {DRIVER} -C model.cfg
  {DRIVER} --install_driver /usr/share/one/bin
"""


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line, and complete it from the config file and the environment. A usage error exits with 2."""
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if arguments.install_driver or arguments.install_extension:
        return arguments
    if arguments.config:
        for key, value in read_section(arguments.config, arguments.section, _VALUES, _SWITCHES).items():
            if getattr(arguments, key) is None:
                setattr(arguments, key, file_name(str(value)) if key in _PATHS else value)

    required = {"-i/--input_path": arguments.input_path, "-o/--output_path": arguments.output_path}
    if missing := [flag for flag, value in required.items() if not value]:
        parser.error(f"the following arguments are required: {' '.join(missing)}")
    if arguments.route and arguments.route not in ROUTES:
        parser.error(f"unknown route {arguments.route!r}: --route takes {', '.join(ROUTES)}")
    if arguments.min_decibels:
        try:
            arguments.min_decibels = float(arguments.min_decibels)
        except ValueError:
            parser.error(f"--min_decibels takes a number, such as 20, not {arguments.min_decibels!r}")
    else:
        arguments.min_decibels = None
    if not (arguments.force_ext or arguments.disable_ext):
        arguments.force_ext = os.environ.get("ONE_IMPORT_ONNX_EXT_FORCE") in ("1", "Y")
        arguments.disable_ext = os.environ.get("ONE_IMPORT_ONNX_EXT_DISABLE") in ("1", "Y")
    if arguments.force_ext and arguments.disable_ext:
        parser.error("--force_ext and --disable_ext exclude each other")
    if arguments.unfold_batch_matmul and arguments.experimental_disable_batchmatmul_unfold:
        parser.error("--unfold_batch_matmul and --experimental_disable_batchmatmul_unfold exclude each other")
    return arguments


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        allow_abbrev=True,  # ONE's own command takes abbreviations.
        prog=DRIVER,
        description="Converts an ONNX model to Circle, with the flags of ONE's command of this name.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-v", "--version", action="version", version=f"{DRIVER} (encircle) version {__version__}")
    parser.add_argument("-C", "--config", type=Path, help="a config file, whose keys are the long flags; flags win")
    parser.add_argument("-S", "--section", default=DRIVER, help=f"its section; {DRIVER} by default")
    for name, (short, purpose) in _VALUES.items():
        parser.add_argument(*filter(None, [short, f"--{name}"]), help=purpose)
    for name, purpose in _SWITCHES.items():
        flags = _SPELLINGS.get(name, [f"--{name}"])
        # onecc's workflows pass a switch with a value, as in `--unroll_lstm True`.
        parser.add_argument(*flags, nargs="?", const=True, type=switch, metavar="BOOL", help=purpose)

    setup = parser.add_argument_group("putting encircle into ONE's folder of commands")
    setup.add_argument("--install_driver", type=Path, metavar="FOLDER", help=f"write a {DRIVER} that onecc can load")
    setup.add_argument("--install_extension", type=Path, metavar="FOLDER", help=f"write a {EXTENSION}")
    return parser
