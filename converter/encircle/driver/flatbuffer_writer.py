"""Writes the finished entries as one flatbuffer, with its metadata and labels, on any route."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from encircle.backends.flatbuffer.encode import schema_of, write_lean_module, write_module
from encircle.backends.flatbuffer.metadata import LABEL_FILE, SOURCE_PREFIX, append_files, record_of
from encircle.driver.entries import Entry
from encircle.driver.garbage_collection import collector_paused
from encircle.driver.run import Run
from encircle.files import filling
from encircle.ir import FLOAT32, Graph
from encircle.ir.graph import Module
from encircle.report.facts import Facts
from encircle.targets.spec.target import Target


class Draft(NamedTuple):
    """An output that is written, but that gets its name only once it has been verified."""

    path: Path
    flatbuffer: Path | None
    """The model that can be run: the output itself, or the one inside it."""
    device_facts: Facts
    """What a small device's own tools say of it, as more keys for the report's `result`."""
    tensor_names: Sequence[Sequence[str]] = ()
    """A lean file lacks these names, by which the verification finds the inner tensors of each subgraph."""
    encoder: Path | None = None
    """An encoder-decoder's `encode` is in this file, if the target reads only one model from each."""


class FlatbufferWriter:
    def __init__(self, run: Run, entries: Sequence[Entry], target: Target) -> None:
        self.run, self.entries, self.target = run, entries, target
        self.labels = entries[0].labels

    def write(self, path: Path) -> Draft:
        run, target = self.run, self.target
        module = self._module()
        names: Sequence[Sequence[str]] = ()
        if run.options.is_direct:
            with run.stage("write"), collector_paused(), filling(path) as file:
                if target.is_lean:
                    is_named = any(entry.name for entry in self.entries) or run.options.context is not None
                    names = write_lean_module(
                        module, file, schema_of(target), large=target.large_files, signatures=is_named
                    )
                else:
                    write_module(module, file, schema_of(target), large=target.large_files)
                append_files(file, self._appended_files())
        else:
            from encircle.backends.flatbuffer.transcode import rewrite_file
            from encircle.driver.tensorflow_routes import through_onnx_tf, through_saved_model

            [entry] = self.entries
            tflite = through_saved_model(run, entry.graph) if entry.graph else through_onnx_tf(run, entry.model)
            with run.stage("rewrite"), filling(path) as file:
                rewrite_file(tflite, file, target, module.metadata)
                append_files(file, self._appended_files())
        if target.runtime != "micro" and not target.vela:
            return Draft(path, path, {})
        from encircle.driver.device_facts import device_facts

        return Draft(path, path, device_facts(run, path, target), names)

    def _module(self) -> Module:
        graphs = {entry.signature: entry.graph for entry in self.entries if entry.graph}
        metadata = {SOURCE_PREFIX + key: value.encode() for key, value in self.entries[0].model.metadata.items()}
        metadata |= record_of({name: graph.interface for name, graph in graphs.items()})
        if self.labels or (not self.target.is_lean and any(map(_needs_task_metadata, graphs.values()))):
            from encircle.backends.flatbuffer.mediapipe_metadata import ENTRY, task_metadata

            if not any(graph.interface.image for graph in graphs.values()):
                self.run.note(
                    "the metadata names no image input: MediaPipe's vision tasks need --image-mean and --image-std"
                )
            metadata[ENTRY] = task_metadata({entry.graph: entry.labelled for entry in self.entries if entry.graph})
        return Module(graphs, metadata)

    def _appended_files(self) -> dict[str, bytes]:
        return {LABEL_FILE: "".join(f"{label}\n" for label in self.labels).encode()} if self.labels else {}


def _needs_task_metadata(graph: Graph) -> bool:
    """Return whether MediaPipe would refuse this graph without metadata, even where no labels are wanted."""
    image = graph.interface.image
    has_float_image = image and any(x.name == image.name and x.dtype == FLOAT32 for x in graph.inputs)
    return bool(has_float_image or graph.interface.detections)
