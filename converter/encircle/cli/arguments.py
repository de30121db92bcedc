"""Flags that several commands share. Their destinations are the keywords of the Python functions."""

import argparse


def names(text: str) -> list[str]:
    return text.split(",")


class _InputShape(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option: str | None = None
    ) -> None:
        name, _, sizes = str(values).rpartition("=")
        try:
            shape = [int(size) for size in sizes.split(",")] if sizes else []
        except ValueError:
            name = ""
        if not name:
            parser.error(f"{option} takes NAME=SIZES, as in x=1,3,224,224, not {values!r}")
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | {name: shape})


def add_input_shapes(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--input-shape",
        dest="input_shapes",
        action=_InputShape,
        metavar="NAME=1,3,H,W",
        help="fix the open dimensions of an input; repeat it for several",
    )


def add_unroll(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--unroll", action="store_true", help="leave no loop whose trip count is known")
    for kind in ("RNN", "LSTM", "GRU"):
        parser.add_argument(f"--unroll-{kind.lower()}", action="store_true", help=f"unroll {kind} nodes only")


def add_target(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--target",
        metavar="NAME|FILE",
        help="the consumer: litert, circle, onert, gpu, micro or a .toml file (default: by the suffix)",
    )
    parser.add_argument("--circle-schema", metavar="VERSION", help="0.6 to 0.10 (default)")


def add_cut(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--inputs", type=names, metavar="A,B", help="start at these tensors")
    parser.add_argument("--outputs", type=names, metavar="C,D", help="end at these tensors")
