"""Reads how the output that --detections decodes is laid out, and asks where the model leaves that open."""

import numpy as np

from encircle.driver.entries import Entry, lower_again
from encircle.driver.labels import labels_in, literal_in
from encircle.driver.preparation import prepared
from encircle.errors import OptionError
from encircle.fidelity.meanings import INDICES, PROBABILITIES, meanings_of
from encircle.ir import Array, Graph, Value, is_float
from encircle.ir.interface import BOX_COLUMNS, Detections, channels_come_first
from encircle.options import Options
from encircle.targets.spec.target import Target


def fit_source_to_detector(entry: Entry, target: Target) -> None:
    """Leave the source one output and one image of a fixed size, as MediaPipe needs."""
    graph = entry.graph
    assert graph
    tables = [name for name, y in zip(graph.output_names, graph.outputs, strict=True) if _may_hold_boxes(y)]
    if len(tables) != 1:
        found = ", ".join(f"'{name}' {y}" for name, y in zip(graph.output_names, graph.outputs, strict=True))
        reason = f"--detections reads one float output of boxes and scores, and the model has {found}"
        raise OptionError(reason, hint="pick it with --outputs")
    if others := [name for name in graph.output_names if name not in tables]:
        entry.run.note(f"--detections reads output '{tables[0]}', and leaves out {', '.join(others)}")
    image, shapes = _image_of(graph, entry.run.options), {}
    if not image.is_static:
        shape = shapes[image.name or ""] = _exported_shape(image, literal_in(entry.model.metadata, "imgsz"))
        entry.run.note(f"input '{image.name}' is fixed at {shape}; --input-shape sets another size")
    if others or shapes:
        changes = Options(input_shapes=shapes, outputs=tables if others else None)
        lower_again(entry, prepared(entry.model, changes), target)


def _may_hold_boxes(output: Value) -> bool:
    return is_float(output.dtype) and output.rank in (2, 3)


def _image_of(graph: Graph, options: Options) -> Value:
    named = [x for x in graph.inputs if options.image_input in (None, x.name)]
    images = [x for x in named if channels_come_first(x.shape) is not None]
    if len(images) != 1:
        inputs = ", ".join(f"'{x.name}' {x}" for x in graph.inputs)
        reason = f"--detections needs the size of one image of 1 or 3 channels, and the model takes {inputs}"
        raise OptionError(reason, hint="name it with --image-input" if images else "")
    return images[0]


def _side_axes(image: Value) -> list[int]:
    """Return the axes of an image's height and width."""
    last = image.rank - (1 if channels_come_first(image.shape) else 2)
    return [last - 1, last]


def _exported_shape(image: Value, stated: object) -> list[int]:
    """Fill in a batch of 1, and the height and width that Ultralytics states in its exports."""
    sides = stated if isinstance(stated, list) and len(stated) == 2 else [stated, stated]
    known = dict(zip(_side_axes(image), sides, strict=True))
    wished = [size if isinstance(size, int) else known.get(axis, 1) for axis, size in enumerate(image.shape)]
    shape = [size for size in wished if isinstance(size, int) and size > 0]
    if len(shape) != image.rank:
        example = ",".join(str(size if isinstance(size, int) else 640) for size in wished)
        reason = f"--detections needs the height and width of input '{image.name}'"
        raise OptionError(reason, hint=f"fix them, as in --input-shape {image.name}={example}")
    return shape


def read_detections(entry: Entry, graph: Graph) -> Detections:
    """Return what the only output holds, and the limits of its suppression."""
    options, [name], [output] = entry.run.options, graph.output_names, graph.outputs
    subject, image = f"--detections: output '{name}' is {output}", _image_of(graph, options)
    if (task := entry.model.metadata.get("task", "detect")) in ("segment", "pose", "obb"):
        raise OptionError(f"--detections: the source's task is '{task}', so output '{name}' has more than scores")
    if not output.is_static or 0 in output.shape:
        raise OptionError(f"{subject}, with no fixed number of boxes", hint="use --pad-outputs for a suppressed list")
    if output.shape[:-2] not in ((), (1,)):
        raise OptionError(f"{subject}, and detections are made for one image", hint="export it with a batch of 1")
    pieces = meanings_of(graph)[name].pieces
    if pieces is not None and (pieces == INDICES).any():
        raise OptionError(f"{subject}, and holds class numbers, not scores", hint="convert it without --detections")
    axis, classes = _columns(output, _class_count(entry), options.box_axis, subject)
    height, width = (int(np.array(image.shape[each])) for each in _side_axes(image))
    if _has_boxes_within_one(pieces, axis):
        height = width = 1
    detections = Detections(
        output=name,
        are_corners=options.detections == "xyxy",
        box_axis=axis,
        has_objectness=output.shape[axis] != BOX_COLUMNS + classes,
        width=width,
        height=height,
        **options.detection_limits,
    )
    columns = f"4 coordinates, {'an objectness, ' if detections.has_objectness else ''}and {classes} class scores"
    entry.run.note(f"axis {axis} of '{name}' is read as {columns}, in an image of {width} x {height}")
    return detections


def _class_count(entry: Entry) -> int | None:
    """Return the number of classes, on which all that state it must agree."""
    options = entry.run.options
    stated = {
        "--classes": options.classes,
        "--labels": 0 if isinstance(options.labels, bool | None) else len(entry.labels or ()),
        "the source's metadata": len(labels_in(entry.model.metadata) or ()),
    }
    counts = {where: count for where, count in stated.items() if count}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} in {where}" for where, count in counts.items())
        raise OptionError(f"--detections: the numbers of classes differ: {listed}")
    return next(iter(counts.values()), None)


def _columns(output: Value, classes: int | None, asked_axis: int | None, subject: str) -> tuple[int, int]:
    """Return the axis that holds a box and its scores, and the number of classes."""
    axes = [axis for axis in (output.rank - 2, output.rank - 1) if asked_axis in (None, axis, axis - output.rank)]
    if not axes:
        raise OptionError(f"{subject}, so --box-axis takes {output.rank - 2} or {output.rank - 1}")
    if classes is None and all(output.shape[axis] != BOX_COLUMNS + 1 for axis in axes):
        reason = f"{subject}, which may or may not have a column of objectness before its class scores"
        raise OptionError(reason, hint="give the number of classes with --classes N, or their names with --labels FILE")
    classes = classes or 1
    sizes = BOX_COLUMNS + classes, BOX_COLUMNS + 1 + classes
    fitting = [axis for axis in axes if output.shape[axis] in sizes]
    if not fitting:
        raise OptionError(f"{subject}, and {classes} classes need an axis of {sizes[0]}, or {sizes[1]} with objectness")
    if len(fitting) > 1:
        hint = f"pick it with --box-axis {fitting[0]} or --box-axis {fitting[1]}"
        raise OptionError(f"{subject}, and either axis may hold a box and its scores", hint=hint)
    return fitting[0], classes


def _has_boxes_within_one(pieces: Array | None, axis: int) -> bool:
    """Return whether the coordinates come from a sigmoid, as DETR's do. They are then shares of the image's size."""
    return pieces is not None and bool((np.moveaxis(pieces, axis, 0)[:BOX_COLUMNS] == PROBABILITIES).all())
