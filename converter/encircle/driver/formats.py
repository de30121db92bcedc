"""Lists the output formats, each with the target that it implies and the function that writes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from encircle.backends.flatbuffer.encode import schema_of
from encircle.driver.entries import Entry
from encircle.driver.flatbuffer_writer import Draft, FlatbufferWriter
from encircle.driver.run import Run
from encircle.errors import OptionError
from encircle.files import StrPath, draft_of
from encircle.flags import Way
from encircle.targets.loading import load_target
from encircle.targets.spec.target import CIRCLE_IDENTIFIER, TFLITE_IDENTIFIER, Target

Write = Callable[[], Draft]
"""Writes the finished entries under a hidden name."""
Open = Callable[[Run, Sequence[Entry], Target], AbstractContextManager[Write]]
"""Refuses what it can before the passes run. The output appears only if the block ends well."""
_OTHER_FORMATS = {
    "C or C++": ".c .c++ .cc .cp .cpp .cxx .h .h++ .hh .hpp .hxx .inc .ino",
    "another kind of model": ".ckpt .gguf .h5 .keras .litertlm .mlmodel .mlpackage .onnx .ort .pb .pbtxt .pt .pte .pth"
    " .safetensors .savedmodel .task",
    "text": ".cfg .csv .htm .html .ini .jinja .json .log .md .mlir .py .sh .toml .tsv .txt .xml .yaml .yml",
    "data": ".bmp .jpeg .jpg .npy .npz .pickle .pkl .png .wav",
    "an archive": ".bz2 .gz .tar .tgz .xz .zip",
}


class Format(NamedTuple):
    open: Open
    default_target: str | None = None
    identifier: str | None = None
    """The target must write flatbuffers with this file identifier."""
    runtime: str | None = None
    """The target must be for this runtime."""
    way: Way | None = None
    is_folder: bool = False


@contextmanager
def _flatbuffer(run: Run, entries: Sequence[Entry], target: Target) -> Iterator[Write]:
    if entries[0].parts and not target.signatures:
        with _encoder_apart(run, entries, target) as write:
            yield write
        return
    writer = FlatbufferWriter(run, entries, target)
    with draft_of(run.output) as path:
        yield lambda: writer.write(path)


@contextmanager
def _encoder_apart(run: Run, entries: Sequence[Entry], target: Target) -> Iterator[Write]:
    from encircle.driver.encoder_file import claim_encoder_file

    beside = claim_encoder_file(run.output, schema_of(target))
    run.note(f"target {target.name} reads one model from a file, so the signature encode is in {beside}")
    decode, encode = (FlatbufferWriter(run, [entry], target) for entry in entries)
    with draft_of(run.output) as path, draft_of(beside) as encoder:
        yield lambda: decode.write(path)._replace(encoder=encode.write(encoder).path)


@contextmanager
def _c_source(run: Run, entries: Sequence[Entry], target: Target) -> Iterator[Write]:
    from encircle.driver.c_files import c_files

    writer = FlatbufferWriter(run, entries, target)
    with c_files(run.output) as embed:

        def write() -> Draft:
            draft = writer.write(run.scratch / "embedded.tflite")
            embed(draft.path, draft.device_facts["arena_bytes"])
            return draft

        yield write


def _bundle(run: Run, entries: Sequence[Entry], target: Target) -> AbstractContextManager[Write]:
    from encircle.driver.bundles import open_bundle

    return open_bundle(run, entries, target)


@contextmanager
def _saved_model(run: Run, entries: Sequence[Entry], target: Target) -> Iterator[Write]:
    from encircle.driver.tensorflow_routes import export_saved_model

    graph = entries[0].graph
    if graph is None or run.options.sets_scales:
        raise OptionError("a .savedmodel output takes neither --route onnx-tf nor integer inputs and outputs")

    def write() -> Draft:
        export_saved_model(run, graph, run.output)
        return Draft(run.output, flatbuffer=None, device_facts={})

    yield write


FORMATS = {
    ".circle": Format(_flatbuffer, "circle", CIRCLE_IDENTIFIER),
    ".tflite": Format(_flatbuffer, "litert", TFLITE_IDENTIFIER),
    ".cc": Format(_c_source, "micro", TFLITE_IDENTIFIER, runtime="micro", way=Way.C_OUTPUT),
    ".litertlm": Format(_bundle, "litert", TFLITE_IDENTIFIER, way=Way.DECODER),
    ".savedmodel": Format(_saved_model, "litert", TFLITE_IDENTIFIER, way=Way.SAVEDMODEL_OUTPUT, is_folder=True),
}


def format_of(suffix: str) -> Format:
    """Any suffix that the table lacks is taken for a vendor's flatbuffer."""
    return FORMATS.get(suffix, Format(_flatbuffer))


def target_for(suffix: str, name: StrPath | None = None, circle_schema: str | None = None) -> Target:
    """Load the target of this name, or else the suffix's own. Refuse one that does not write such files."""
    output_format = format_of(suffix)
    name = name or output_format.default_target
    if name is None:
        raise OptionError(f"the output must end in {' or '.join(FORMATS)}, unless --target names a format")
    target = load_target(name, circle_schema, for_bundle=output_format.way is Way.DECODER)
    if output_format.identifier not in (None, target.identifier):
        fitting = [end for end, each in FORMATS.items() if each.identifier == target.identifier]
        advice = f"its output takes {fitting[0] if fitting else 'a suffix of its own'}"
    elif output_format.runtime not in (None, target.runtime):
        advice = f"use --target {output_format.default_target}"
        if target.vela:
            advice = "write a .tflite for Vela, then `encircle rewrite` its result"
    else:
        return target
    raise OptionError(f"target '{target.name}' does not write {suffix} files: {advice}")


def refuse_other_format(output: Path) -> None:
    """Refuse to write a flatbuffer under a suffix that says something else. An unknown suffix may be a vendor's."""
    for kind, suffixes in _OTHER_FORMATS.items():
        if output.suffix.lower() in suffixes.split():
            raise OptionError(
                f"cannot write {output}: {output.suffix} stands for {kind}, and the result is a binary flatbuffer;"
                " use .tflite or .circle, or .cc for C++"
            )
