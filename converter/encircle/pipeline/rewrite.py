"""Rewriting a finished model file under another schema."""

from pathlib import Path
from typing import BinaryIO

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.encode import schema_of
from encircle.backends.flatbuffer.fields import operator_counts
from encircle.backends.flatbuffer.schema import CIRCLE, TFLITE, Schema
from encircle.backends.flatbuffer.translate import translate
from encircle.errors import UnsupportedError
from encircle.files import StrPath, protect, replacing
from encircle.targets.target import Target, load_target


def rewrite(source: StrPath, output: StrPath, *, target: StrPath | None = None, schema: Schema | None = None) -> None:
    """Copy a TFLite or Circle file with its graph unchanged. What the output cannot hold is refused by name.

    The output is written for `target`; without one, under `schema`; without either, as TFLite if it ends in .tflite
    and else as Circle.
    """
    source, output = Path(source), Path(output)
    protect([source], output)
    with replacing(output) as file:
        if target is not None:
            rewrite_file(source, file, load_target(target, output.suffix))
        else:
            schema = schema or (TFLITE if output.suffix == ".tflite" else CIRCLE)
            given, model, buffers = container.read(source, whole=True)
            container.write(file, schema, translate(model, given, schema), buffers)


def rewrite_file(source: Path, file: BinaryIO, target: Target) -> None:
    """Write `source` under the target's schema, unless it uses operators that the target lacks."""
    schema = schema_of(target)
    given, model, buffers = container.read(source, whole=True)
    if lacking := [name for name in operator_counts(given, model) if not name]:
        raise UnsupportedError(f"target {target.name} lacks {', '.join(lacking)}")
    container.write(file, schema, translate(model, given, schema), buffers, large=target.large_files)
