"""What a file carries beside its graph: the source's metadata, the record of its edge, and --labels."""

from pathlib import Path
from typing import NamedTuple

from encircle.backends.flatbuffer.metadata import LABEL_FILE, SOURCE_PREFIX, record_of
from encircle.driver.run import Run
from encircle.errors import OptionError
from encircle.frontend.onnx.model import Model
from encircle.ir.graph import Graph

_MOST_CHARACTERS = 8 << 20


class Extras(NamedTuple):
    entries: dict[str, bytes]
    files: dict[str, bytes]


def extras_of(run: Run, model: Model, graph: Graph | None, labels: list[str] | None) -> Extras:
    entries = {SOURCE_PREFIX + key: value.encode() for key, value in model.metadata.items()}
    if graph is None:
        return Extras(entries, {})
    entries |= record_of(graph.edge)
    if labels is None:
        return Extras(entries, {})
    from encircle.backends.flatbuffer.mediapipe_metadata import ENTRY, task_metadata

    if not graph.edge.picture:
        run.note("the metadata names no picture input: MediaPipe's vision tasks need --image-mean and --image-std")
    entries[ENTRY] = task_metadata(graph, _labelled(graph, len(labels)))
    return Extras(entries, {LABEL_FILE: "".join(f"{label}\n" for label in labels).encode()})


def read_labels(path: Path) -> list[str]:
    """One label in each line. Blank lines at the end are none."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise OptionError(f"--labels: {path} cannot be read: {error.strerror or error}") from error
    except UnicodeError as error:
        raise OptionError(f"--labels: {path} is not text in UTF-8") from error
    if len(text) > _MOST_CHARACTERS:
        raise OptionError(f"--labels: {path} passes the limit of {_MOST_CHARACTERS:,} characters")
    if not text.strip():
        raise OptionError(f"--labels: {path} holds no label")
    return [line.strip() for line in text.rstrip().split("\n")]


def _labelled(graph: Graph, count: int) -> str:
    """The first output that has `count` classes, on its last axis or on ONNX's channel axis."""
    counts = {name for axes in graph.edge.counts.values() for name in axes.values()}
    classes = {
        name: [size for size in dict.fromkeys((*value.shape[-1:], *value.shape[1:2])) if isinstance(size, int)]
        for name, value in zip(graph.output_names, graph.outputs, strict=True)
        if name not in counts
    }
    for name, sizes in classes.items():
        if count in sizes:
            return name
    found = [f"output '{name}' has {' or '.join(map(str, sizes))} classes" for name, sizes in classes.items() if sizes]
    raise OptionError(f"--labels has {count} labels, and {', '.join(found[:4]) or 'no output has a known size'}")
