"""Reads the labels of --labels, from a file or from the source's metadata, and finds the output that they name."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from encircle.errors import OptionError
from encircle.ir import Graph, Value
from encircle.ir.interface import channels_come_first

_MOST_LABEL_CHARACTERS = 8 << 20
_METADATA_KEYS = ("names", "id2label", "labels", "classes")


def read_labels(path: Path) -> list[str]:
    """Return one label for each line, but for blank lines at the end."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_LABEL_CHARACTERS + 1)
    except OSError as error:
        raise OptionError(f"--labels: {path} cannot be read: {error.strerror or error}") from error
    except UnicodeError as error:
        raise OptionError(f"--labels: {path} is not text in UTF-8") from error
    if len(text) > _MOST_LABEL_CHARACTERS:
        raise OptionError(f"--labels: {path} passes the limit of {_MOST_LABEL_CHARACTERS:,} characters")
    if not text.strip():
        raise OptionError(f"--labels: {path} holds no label")
    return [line.strip() for line in text.rstrip().split("\n")]


def literal_in(metadata: Mapping[str, str], key: str) -> object:
    """Return the Python or JSON literal that an exporter has stored under `key`, or None if there is none."""
    text = metadata.get(key, "")
    try:
        return ast.literal_eval(text) if len(text) <= _MOST_LABEL_CHARACTERS else None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def labels_in(metadata: Mapping[str, str]) -> list[str] | None:
    """Return the class names that the source lists, or maps each index to. Each is made one line of UTF-8."""
    for key in _METADATA_KEYS:
        names = literal_in(metadata, key)
        if isinstance(names, dict):
            names = [names.get(index, names.get(str(index))) for index in range(len(names))]
        if isinstance(names, list) and names and all(isinstance(name, str | int) for name in names):
            lines = (" ".join(str(name).encode(errors="replace").decode().split()) for name in names)
            return [line or str(index) for index, line in enumerate(lines)]
    return None


def labelled_output(graph: Graph, count: int) -> str | None:
    """Return the first output that has `count` classes."""
    return next((name for name, sizes in _class_counts(graph).items() if count in sizes), None)


def refuse_count(graphs: Sequence[Graph], count: int) -> NoReturn:
    outputs = {name: sizes for graph in graphs for name, sizes in _class_counts(graph).items() if sizes}
    found = [f"output '{name}' has {' or '.join(map(str, sizes))} classes" for name, sizes in outputs.items()]
    raise OptionError(f"--labels has {count} labels, and {', '.join(found[:4]) or 'no output has a known size'}")


def class_axes(graph: Graph, output: Value) -> list[int]:
    """Return the axes along which an output may have its classes: the last, and ONNX's channel axis.

    The likelier one comes first. For masks that is the one along which the source's image has its channels.
    """
    if output.rank < 3:
        return [output.rank - 1] if output.rank else []
    takes_channels_last = any(x.rank == 4 and channels_come_first(x.shape) is False for x in graph.inputs)
    return [output.rank - 1, 1] if output.rank == 3 or takes_channels_last else [1, output.rank - 1]


def _class_counts(graph: Graph) -> dict[str, list[int]]:
    counts = {}
    for name, output in zip(graph.output_names, graph.outputs, strict=True):
        sizes = dict.fromkeys(output.shape[axis] for axis in class_axes(graph, output))
        counts[name] = [size for size in sizes if isinstance(size, int)]
    return counts
