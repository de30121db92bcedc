"""Flags that several commands share. Their destinations are the keywords of the Python functions."""

import argparse
import json

from encircle.cli.parser import Entry, Names


def _shape(text: str) -> list[int | None]:
    return [None if size == "?" else int(size) for size in text.split(",")] if text else []


def add_input_shapes(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--input-shape",
        dest="input_shapes",
        action=Entry,
        const=(_shape, "NAME=SIZES, as in x=1,3,224,224"),
        metavar="NAME=1,3,H,W",
        help="fix the open dimensions of an input, but for each ?; repeat it for several",
    )


def add_source_changes(parser: argparse._ActionsContainer) -> None:
    """What `convert` does to its source first, and `verify` therefore too."""
    add_input_shapes(parser)
    parser.add_argument(
        "--size",
        dest="sizes",
        action=Entry,
        const=(int, "NAME=NUMBER, as in batch_size=1"),
        metavar="NAME=N",
        help="fix the dimension of this name in all inputs",
    )
    parser.add_argument(
        "--constant",
        dest="constants",
        action=Entry,
        const=(lambda text: json.loads(text.lower()), "NAME=VALUE, as in use_cache=true or rate=16000 or size=[2,3]"),
        metavar="NAME=VALUE",
        help="replace an input by a value",
    )
    parser.add_argument(
        "--define",
        dest="definitions",
        action="append",
        default=[],
        metavar="FILE",
        help="ONNX functions, as a model or as text, that define operators of other domains",
    )
    add_cut(parser)


def add_unroll(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--unroll", action="store_true", help="leave no loop whose trip count is known")
    for kind in ("RNN", "LSTM", "GRU"):
        parser.add_argument(f"--unroll-{kind.lower()}", action="store_true", help=f"unroll {kind} nodes only")


def add_target(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--target",
        metavar="NAME|FILE",
        help="the consumer: litert, circle, onert, gpu, micro, ethos-u55, ethos-u85, tflite-2.14 "
        "or a .toml file (default: by the suffix)",
    )
    parser.add_argument("--circle-schema", metavar="VERSION", help="0.6 to 0.10 (default)")


def add_cut(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--inputs", action=Names, metavar="A,B", help="start at these tensors")
    parser.add_argument("--outputs", action=Names, metavar="C,D", help="end at these tensors")
