"""A model's named metadata entries, and the one that every TFLite file has: the oldest runtime that it needs."""

from collections.abc import Mapping, Sequence

import numpy as np

from encircle.backends.flatbuffer.blobs import Blob
from encircle.backends.flatbuffer.fields import builtin_name, text
from encircle.backends.flatbuffer.releases import oldest_runtime, parsed
from encircle.backends.flatbuffer.schema import TFLITE, Schema, Table
from encircle.ir.constants import Constant
from encircle.ir.dtypes import UINT8

MIN_RUNTIME_VERSION = "min_runtime_version"
_VERSION_BYTES = 16
"""TensorFlow's tools overwrite the entry in place, and expect this much room."""


def add_metadata(
    schema: Schema, model: Table, buffers: Sequence[Blob | None], entries: Mapping[str, bytes]
) -> list[Blob | None]:
    """List `entries` in `model`, and return its buffers with theirs. A TFLite model also gets its runtime version."""
    buffers, entries = list(buffers or [None]), dict(entries)
    if schema.identifier == TFLITE.identifier and schema.field_name("Model", "metadata"):
        codes = model.operatorCodes or ()
        needed = oldest_runtime((builtin_name(schema, code), getattr(code, "version", 1)) for code in codes)
        if parsed(needed) > parsed(stated_runtime(model, buffers) or ""):
            entries[MIN_RUNTIME_VERSION] = needed.encode().ljust(_VERSION_BYTES, b"\0")
    if not entries:
        return buffers
    model.metadata = [entry for entry in getattr(model, "metadata", None) or () if text(entry.name) not in entries]
    for name, content in entries.items():
        model.metadata.append(schema.new("Metadata", name=name, buffer=len(buffers)))
        buffers.append(Constant.of(np.frombuffer(content, UINT8)))
    return buffers


def entries_of(model: Table, buffers: Sequence[Blob | None], prefix: str) -> dict[str, bytes]:
    """The contents of the entries whose names start with `prefix`."""
    blobs = {text(entry.name): buffers[entry.buffer] for entry in getattr(model, "metadata", None) or ()}
    return {name: blob.load().tobytes() if blob else b"" for name, blob in blobs.items() if name.startswith(prefix)}


def stated_runtime(model: Table, buffers: Sequence[Blob | None]) -> str | None:
    for entry in getattr(model, "metadata", None) or ():
        if text(entry.name) == MIN_RUNTIME_VERSION and (blob := buffers[entry.buffer]):
            return text(blob.load()[:_VERSION_BYTES].tobytes().rstrip(b"\0")) or None
    return None
