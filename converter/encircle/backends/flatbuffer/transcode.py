"""Copies a finished file under another schema, with its graph unchanged."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.buffers import Blob
from encircle.backends.flatbuffer.encode import schema_of
from encircle.backends.flatbuffer.fake_quantized import misread_by_tflite
from encircle.backends.flatbuffer.metadata import add_metadata, append_files, packed_files
from encircle.backends.flatbuffer.norms_as_builtins import spell_out_norms
from encircle.backends.flatbuffer.schema import TFLITE, Schema, Table, dimensions, operator_names, vector
from encircle.backends.flatbuffer.translate import translate
from encircle.errors import UnsupportedError
from encircle.files import replacing
from encircle.targets.spec.target import Target


def rewrite_as(source: Path, output: Path, schema: Schema, source_schema: Schema | None = None) -> None:
    """Write `source` under `schema`, whatever its operators. A vendor's file needs its `source_schema`."""
    given, model, buffers = container.read(source, source_schema, whole=True)
    model, buffers = spell_out_norms(model, buffers, given, known=schema.members("BuiltinOperator"))
    with replacing(output) as file:
        container.write(file, schema, *_translated(model, buffers, given, schema, {}))
        append_files(file, packed_files(source))


def rewrite_file(source: Path, file: BinaryIO, target: Target, metadata: Mapping[str, bytes] | None = None) -> None:
    """Write `source` with more `metadata` under the target's schema, unless the target lacks one of its operators."""
    schema = schema_of(target)
    given, model, buffers = container.read(source, whole=True)
    known = target.operators.keys() & schema.members("BuiltinOperator")
    model, buffers = spell_out_norms(model, buffers, given, known)
    if lacking := dict.fromkeys(_lacking(target, given, model)):
        raise UnsupportedError(f"target '{target.name}' has no {', '.join(lacking)}")
    container.write(file, schema, *_translated(model, buffers, given, schema, metadata or {}), large=target.large_files)
    append_files(file, packed_files(source))


def _translated(
    model: Table, buffers: list[Blob | None], given: Schema, schema: Schema, metadata: Mapping[str, bytes]
) -> tuple[Table, list[Blob | None]]:
    if schema.identifier == TFLITE.identifier and (misread := misread_by_tflite(model, given)):
        raise UnsupportedError(f"TFLite has no {misread}", hint="convert the source for it instead")
    model = translate(model, given, schema)
    return model, add_metadata(schema, model, buffers, metadata)


def _lacking(target: Target, schema: Schema, model: Table) -> Iterator[str]:
    """Yield each operator of the model that the target lacks, at all or in that rank or version."""
    names = operator_names(schema, model)
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            name = names[operator.opcodeIndex]
            kind = name.split()[0]  # A custom operator has its own name behind CUSTOM.
            version = model.operatorCodes[operator.opcodeIndex].version
            consumers = [each for each in (target, target.fallback) if each and kind in each.operators]
            tensors = [
                graph.tensors[index] for index in vector(operator.inputs) + vector(operator.outputs) if index >= 0
            ]
            rank = max((len(dimensions(tensor)) for tensor in tensors), default=0)
            if not consumers:
                yield name
            elif all(rank > each.rank_limit(kind) for each in consumers):
                yield f"{name} of {rank} axes"
            elif all(version > each.operators[kind].version for each in consumers):
                yield f"{name} of version {version}"
