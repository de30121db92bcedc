"""Runs the routes through TensorFlow. Each of its stages is a child process, so this one never imports it."""

import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from onnx import TensorProto, ValueInfoProto

from encircle.backends import tensorflow
from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.encode import write_graph
from encircle.backends.flatbuffer.schema import TFLITE, operator_counts, text
from encircle.backends.flatbuffer.tensorflow_io import Port, ports_of, restore_interface, signature_keys
from encircle.driver.run import Run
from encircle.errors import OutputError, StageError, UnsupportedError
from encircle.files import claim, replacing, writing
from encircle.frontend.onnx.editing import rename, sort_nodes
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.saving import save
from encircle.frontend.onnx.walk import all_bodies, defined_names, real_inputs
from encircle.ir import Graph
from encircle.version import __version__

ONNX_TF_SETTING = "ENCIRCLE_ONNX_TF_PYTHON"
_SCRIPTS = Path(tensorflow.__file__).parent
_KEPT = f"Kept by --save-intermediate of encircle {__version__}"
MARK = "encircle.txt"
"""This file tells a SavedModel which --save-intermediate kept from one of the user's."""
_SAVED_MODEL_ENTRIES = {"saved_model.pb", "fingerprint.pb", "variables", "assets", MARK}
_TYPE_NAMES = {"FLOAT": "FLOAT32", "DOUBLE": "FLOAT64"}  # The other types are named alike in ONNX and TFLite.


def export_saved_model(run: Run, graph: Graph, folder: Path) -> None:
    check_replaceable(folder)
    exported, _, _ = _export(run, graph)
    publish_saved_model(exported, folder)


def through_saved_model(run: Run, graph: Graph) -> Path:
    """Return the .tflite that TensorFlow's converter makes of the exported graph."""
    return _to_tflite(run, [sys.executable, "-P"], *_export(run, graph))


def through_onnx_tf(run: Run, model: Model) -> Path:
    """Return the .tflite that TensorFlow's converter makes of what onnx-tf exported."""
    python = [find_onnx_tf(), "-I"]  # -I keeps this environment's PYTHONPATH out of that one.
    with run.stage("legalize"):
        model = model.edit()
        inputs, outputs = _rename_for_tensorflow(model)
        source = save(model, run.scratch / "model.onnx")[0]
    folder = run.scratch / "model.savedmodel"
    run.run_child("onnx-tf", [*python, _SCRIPTS / "onnx_to_saved_model.py", source, folder])
    return _to_tflite(run, python, folder, inputs, outputs)


def find_onnx_tf() -> str:
    """Return the Python that has onnx-tf: the one that the environment variable names, or else venv-setup.sh's."""
    setting = os.environ.get(ONNX_TF_SETTING)
    place = Path(setting or Path(sys.prefix, "onnx-tf")).expanduser()
    if python := shutil.which(place / "bin" / "python" if place.is_dir() else place):
        return python
    advice = f"run ./venv-setup.sh --with-onnx-tf, or set {ONNX_TF_SETTING} to a Python that has onnx-tf"
    raise StageError(f"--route onnx-tf finds no environment at {place}: {advice}")


def _rename_for_tensorflow(model: Model) -> tuple[list[Port], list[Port]]:
    graph = model.proto.graph
    inputs, outputs = real_inputs(graph), list(graph.output)
    in_use = {name for body in all_bodies(model.proto) for name in defined_names(body)}
    keys = signature_keys((value.name for value in inputs + outputs), in_use)

    def port(value: ValueInfoProto) -> Port:
        type_name = TensorProto.DataType.Name(value.type.tensor_type.elem_type)
        if type_name == "UNDEFINED":
            raise UnsupportedError(f"--route onnx-tf needs a tensor of a declared type for {value.name!r}")
        return Port(value.name, keys[value.name], _TYPE_NAMES.get(type_name, type_name))

    ports = list(map(port, inputs)), list(map(port, outputs))
    rename(graph, keys)
    sort_nodes(graph)
    return ports


def _export(run: Run, graph: Graph) -> tuple[Path, list[Port], list[Port]]:
    """Export a SavedModel to the scratch folder, and return it with its inputs and outputs."""
    if not importlib.util.find_spec("tensorflow"):
        advice = "run ./venv-setup.sh --with-tensorflow, or pip install 'path/to/encircle[tensorflow]'"
        raise StageError(f"a SavedModel needs TensorFlow, which is not installed: {advice}")
    source, folder = run.scratch / "graph.tflite", run.scratch / "model.savedmodel"
    with run.stage("write"), writing(source), source.open("wb") as file:
        write_graph(graph, file, TFLITE, large=False)  # A SavedModel has the same limit of 2 GB.
    run.run_child("export", [sys.executable, "-P", "-m", "encircle.backends.tensorflow", source, folder])
    schema, model, _ = container.read(source)
    return folder, *ports_of(schema, model)


def _to_tflite(run: Run, python: Sequence[str], folder: Path, inputs: list[Port], outputs: list[Port]) -> Path:
    kept_folder, kept_file = intermediate(run, ".savedmodel"), intermediate(run, ".tflite")
    if kept_folder:
        (folder / MARK).write_text(f"{_KEPT}\n", encoding="utf-8")
        publish_saved_model(folder, kept_folder)
    converted = run.scratch / "converted.tflite"
    flags = ["--unfold-batch-matmul"] if run.options.unfold_batch_matmul else []
    run.run_child("tflite-converter", [*python, _SCRIPTS / "saved_model_to_tflite.py", folder, converted, *flags])

    with run.stage("restore"):
        schema, model, buffers = container.read(converted)
        if foreign := [name for name in operator_counts(schema, model) if name.startswith("CUSTOM")]:
            names = ", ".join(name.removeprefix("CUSTOM ") for name in foreign)
            raise UnsupportedError(
                f"--route {run.options.route} leaves the custom or Flex operator {names}; try --route direct"
            )
        restore_interface(model, inputs, outputs)
        restored = run.scratch / "restored.tflite"
        with replacing(restored) as file:
            container.write(file, schema, model, buffers)
        if kept_file:
            model.description = _KEPT
            with replacing(kept_file) as file:
                container.write(file, schema, model, buffers)
    return restored


def intermediate(run: Run, suffix: str) -> Path | None:
    """Return where --save-intermediate keeps a working file: beside the output, unless it would be the output."""
    path = run.output.with_suffix(suffix)
    if not run.options.save_intermediate or path == run.output:
        return None
    claim(path, "the intermediate", _is_intermediate)
    return path


def _is_intermediate(path: Path) -> bool:
    if path.suffix == ".savedmodel":
        return (path / MARK).is_file()
    return path.is_file() and "encircle" in text(container.read(path)[1].description)


def check_replaceable(folder: Path) -> None:
    """Refuse unless `folder` is absent or holds nothing but a SavedModel."""
    with writing(folder):
        strangers = sorted(set(os.listdir(folder)) - _SAVED_MODEL_ENTRIES) if folder.exists() else []
    if strangers:
        raise OutputError(f"cannot write {folder}: it holds {strangers[0]}, which is no part of a SavedModel")


def publish_saved_model(finished: Path, folder: Path) -> None:
    """Copy a SavedModel to `folder`. One that is there gives way only when the copy is complete."""
    check_replaceable(folder)
    real = Path(os.path.realpath(folder))
    with writing(folder), tempfile.TemporaryDirectory(prefix=".encircle-", dir=real.parent) as beside:
        draft, previous = Path(beside, "draft"), Path(beside, "previous")
        shutil.copytree(finished, draft)
        try:
            if real.exists():
                real.rename(previous)
            draft.rename(real)
        finally:
            if previous.exists() and not real.exists():
                previous.rename(real)
