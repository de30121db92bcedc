"""Works out what the flags for an app mean for each entry, once its graph is known and before any pass runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from encircle.driver.detector_output import fit_source_to_detector, read_detections
from encircle.driver.entries import Entry, lower_again, naming_the_signature
from encircle.driver.labels import class_axes, labelled_output, labels_in, read_labels, refuse_count
from encircle.driver.preparation import prepared
from encircle.errors import Caution, OptionError
from encircle.fidelity.meanings import meanings_of
from encircle.frontend.onnx.probabilities import with_probabilities
from encircle.ir import FLOAT32, INT8, UINT8, Graph, dims, is_float
from encircle.ir.interface import DETECTION_CLASSES
from encircle.options import Options
from encircle.quantization.kernels.pixel_input import pixel_type_of
from encircle.targets.spec.target import Target


def settle_app_interface(entries: Sequence[Entry], target: Target) -> None:
    labels = _labels_for(entries[0])
    for entry in entries:
        with naming_the_signature(entry.name):
            _settle(entry, labels, target)
    if labels and not any(entry.labelled for entry in entries):
        refuse_count([entry.graph for entry in entries if entry.graph], len(labels))


def _labels_for(entry: Entry) -> list[str] | None:
    """A detector gets the source's own class names unasked, since its outputs are made for MediaPipe."""
    options = entry.run.options
    if not isinstance(options.labels, bool | None):
        return read_labels(Path(options.labels))
    labels = labels_in(entry.model.metadata) if options.labels or options.detections else None
    if options.labels and not labels:
        raise OptionError("--labels: the source's metadata lists no class names", hint="give a file: --labels FILE")
    return labels


def _settle(entry: Entry, labels: list[str] | None, target: Target) -> None:
    options, entry.labels = entry.run.options, labels
    if options.detections:
        fit_source_to_detector(entry, target)
        _graph_of(entry).interface.detections = read_detections(entry, _graph_of(entry))
        entry.labelled = DETECTION_CLASSES if labels else None
    elif labels:
        entry.labelled = labelled_output(_graph_of(entry), len(labels))
    if options.softmax:
        _add_softmax(entry, target)
    if entry.labelled and not options.detections:
        _fit_to_mediapipe(entry, entry.labelled, target)
    if options.normalization and options.input_type is None:
        _pick_pixel_type(entry, target)


def _graph_of(entry: Entry) -> Graph:
    assert entry.graph  # The route onnx-tf takes none of these flags.
    return entry.graph


def _class_axis(entry: Entry, name: str) -> int:
    graph = _graph_of(entry)
    output = graph.outputs[graph.output_names.index(name)]
    axes = class_axes(graph, output)
    if entry.labels and name == entry.labelled:
        return next(axis for axis in axes if output.shape[axis] == len(entry.labels))
    return axes[0]


def _add_softmax(entry: Entry, target: Target) -> None:
    """Add the softmax to the source itself, so that the quantizer and the judge see what the app will."""
    graph, orders = _graph_of(entry), dict[str, tuple[int, ...]]()
    outputs, meanings = dict(zip(graph.output_names, graph.outputs, strict=True)), meanings_of(graph)
    for name in _outputs_for_softmax(entry):
        if name not in outputs:
            raise OptionError(f"--softmax: '{name}' is none of the outputs {list(outputs)}")
        if not (is_float(outputs[name].dtype) and outputs[name].rank):
            raise OptionError(f"--softmax: output '{name}' is {outputs[name]}, which holds no logits")
        axis = _class_axis(entry, name)
        if meanings[name].are_probabilities:
            entry.run.note(f"output '{name}' holds probabilities already, so --softmax leaves it as it is")
        elif outputs[name].shape[axis] == 1:
            orders[name] = ()
            entry.run.note(f"output '{name}' has one class, so --softmax gives it a sigmoid")
        else:
            orders[name] = (*(other for other in range(outputs[name].rank) if other != axis), axis)
    if orders:
        lower_again(entry, with_probabilities(entry.model, orders), target)
        _graph_of(entry).interface.softmax = orders


def _outputs_for_softmax(entry: Entry) -> Sequence[str]:
    asked, names = entry.run.options.softmax, _graph_of(entry).output_names
    if not isinstance(asked, bool):
        return asked
    if entry.labels:
        return [entry.labelled] if entry.labelled else []
    if len(names) > 1:
        raise OptionError(f"the model has the outputs {names}: name the logits with --softmax NAME")
    return names


def _fit_to_mediapipe(entry: Entry, labelled: str, target: Target) -> None:
    """Give a labelled model the form that MediaPipe assumes. It reports no error for another, but wrong results."""
    graph = _graph_of(entry)
    is_mask = graph.outputs[graph.output_names.index(labelled)].rank == 4
    if entry.run.options.normalization and (image := _image_without_size(graph, entry.run.options.image_input)):
        reason, hint = f"MediaPipe needs the height and width of input '{image}'", "fix them with --input-shape"
        if is_mask:
            raise OptionError(f"--labels: {reason}", hint=hint)
        entry.run.note(Caution(f"{reason}: {hint}"))
    if is_mask and graph.output_names[:-1] == [labelled]:
        lower_again(entry, prepared(entry.model, Options(outputs=graph.output_names[::-1])), target)
        _graph_of(entry).interface = graph.interface
        entry.run.note(f"output '{labelled}' comes second, since of two outputs MediaPipe reads that one")
    if is_mask and _class_axis(entry, labelled) == 1:
        _move_channels_last(entry, labelled)


def _image_without_size(graph: Graph, name: str | None) -> str | None:
    """Return the name of the image input if it has a dynamic dimension besides its batch."""
    images = (x for x in graph.inputs if name in (None, x.name))
    return next((x.name for x in images if not dims.is_static(x.shape[-3:])), None)


def _move_channels_last(entry: Entry, name: str) -> None:
    moved = entry.run.options.channels_last or ()
    if moved is not True and name not in moved:
        entry.run.options = replace(entry.run.options, channels_last=(*moved, name))
        entry.run.note(f"output '{name}' has its classes last, where MediaPipe reads them")


def _pick_pixel_type(entry: Entry, target: Target) -> None:
    options = entry.run.options
    dtype = pixel_type_of(_graph_of(entry), target, calibrates=options.calibrates, keeps_scales=options.is_direct)
    if dtype != UINT8:
        entry.run.options = replace(options, input_type=dtype.name)
        form = {INT8: "int8, as pixel - 128", FLOAT32: "float32, from 0 to 255"}[dtype]
        entry.run.note(f"the image's pixels are {form}, since target '{target.name}' takes no uint8")
