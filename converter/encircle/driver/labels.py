"""Reads the labels of --labels, and finds the output whose classes they name."""

from collections.abc import Sequence
from pathlib import Path

from encircle.errors import OptionError
from encircle.ir import Graph

_MOST_LABEL_CHARACTERS = 8 << 20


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


def labelled_outputs(graphs: Sequence[Graph], count: int) -> dict[Graph, str | None]:
    """Find each graph's first output that has `count` classes. Some graph must have one."""
    classes = {graph: _class_counts(graph) for graph in graphs}
    labelled = {
        graph: next((name for name, sizes in outputs.items() if count in sizes), None)
        for graph, outputs in classes.items()
    }
    if any(name is not None for name in labelled.values()):
        return labelled
    outputs = {name: sizes for each in classes.values() for name, sizes in each.items() if sizes}
    found = [f"output '{name}' has {' or '.join(map(str, sizes))} classes" for name, sizes in outputs.items()]
    raise OptionError(f"--labels has {count} labels, and {', '.join(found[:4]) or 'no output has a known size'}")


def _class_counts(graph: Graph) -> dict[str, list[int]]:
    """Classes lie along an output's last axis, or along ONNX's channel axis."""
    lengths = {name for axes in graph.interface.counts.values() for name in axes.values()}
    return {
        name: [size for size in dict.fromkeys((*value.shape[-1:], *value.shape[1:2])) if isinstance(size, int)]
        for name, value in zip(graph.output_names, graph.outputs, strict=True)
        if name not in lengths
    }
