"""Reads and writes what a file carries beside its graphs: metadata entries and appended files."""

import dataclasses
import json
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from encircle.backends.flatbuffer.buffers import Blob
from encircle.backends.flatbuffer.runtime_versions import oldest_runtime, parsed
from encircle.backends.flatbuffer.schema import TFLITE, Schema, Table, builtin_name, text
from encircle.errors import InvalidModelError, UnsupportedError
from encircle.ir import UINT8, Constant
from encircle.ir.interface import Detections, ImageInput, Interface

MIN_RUNTIME_VERSION = "min_runtime_version"
_VERSION_BYTES = 16
"""TensorFlow's tools overwrite the entry in place, and expect this much room."""
RECORD = "encircle"
MEMORY_PLAN = "OfflineMemoryAllocation"
"""tflite-micro puts each tensor where this entry says, so it holds only for the graph that it was made for."""
SOURCE_PREFIX = "onnx."
"""This keeps a key of the source's `metadata_props` from naming an entry that a runtime obeys."""
LABEL_FILE = "labels.txt"
MOST_BYTES = 64 << 20


def add_metadata(
    schema: Schema, model: Table, buffers: Sequence[Blob | None], entries: Mapping[str, bytes]
) -> list[Blob | None]:
    """List `entries` in `model`, and return its buffers with theirs. A TFLite model also gets its runtime version."""
    buffers, entries = buffers or [None], dict(entries)
    if schema.identifier == TFLITE.identifier and schema.field_name("Model", "metadata"):
        codes = model.operatorCodes or ()
        needed = oldest_runtime((builtin_name(schema, code), getattr(code, "version", 1)) for code in codes)
        if parsed(needed) > parsed(stated_runtime(model, buffers) or ""):
            entries[MIN_RUNTIME_VERSION] = needed.encode().ljust(_VERSION_BYTES, b"\0")
    return add_entries(schema, model, buffers, entries)


def add_entries(
    schema: Schema, model: Table, buffers: Sequence[Blob | None], entries: Mapping[str, bytes]
) -> list[Blob | None]:
    """List just `entries` in `model`, and return its buffers with theirs."""
    buffers = list(buffers)
    if not entries:
        return buffers
    model.metadata = [entry for entry in getattr(model, "metadata", None) or () if text(entry.name) not in entries]
    for name, content in entries.items():
        model.metadata.append(schema.new("Metadata", name=name, buffer=len(buffers)))
        buffers.append(Constant.of(np.frombuffer(content, UINT8)))
    return buffers


def entries_of(model: Table, buffers: Sequence[Blob | None], prefix: str) -> dict[str, bytes]:
    """Return the contents of the entries whose names start with `prefix`."""
    blobs = {text(entry.name): buffers[entry.buffer] for entry in getattr(model, "metadata", None) or ()}
    return {name: blob.load().tobytes() if blob else b"" for name, blob in blobs.items() if name.startswith(prefix)}


def stated_runtime(model: Table, buffers: Sequence[Blob | None]) -> str | None:
    """Return the oldest runtime that the file says it needs."""
    for entry in getattr(model, "metadata", None) or ():
        if text(entry.name) == MIN_RUNTIME_VERSION and (blob := buffers[entry.buffer]):
            return text(blob.load()[:_VERSION_BYTES].tobytes().rstrip(b"\0")) or None
    return None


def record_of(interfaces: Mapping[str, Interface]) -> dict[str, bytes]:
    """Return the entry for these signatures, or none if all their inputs and outputs mean what the source's do."""
    if all(interface == Interface() for interface in interfaces.values()):
        return {}
    first, *others = interfaces
    record = interface_as_json(interfaces[first])
    if others:
        record["signatures"] = {name: interface_as_json(interfaces[name]) for name in others}
    return {RECORD: json.dumps(record).encode()}


def interface_as_json(interface: Interface) -> dict[str, object]:
    """Return the record of one signature. It has no key for a later feature that is not used, so older readers work."""
    image, detections = interface.image, interface.detections
    picture = image and {key: value for key, value in dataclasses.asdict(image).items() if value is not None}
    later = {"detections": detections and dataclasses.asdict(detections), "softmax": interface.softmax}
    buffers = {} if interface.own_buffers is None else {"own_buffers": interface.own_buffers}
    used = {key: value for key, value in later.items() if value}
    return {"picture": picture, "counts": interface.counts, **buffers, **used}


def recorded_interface(entries: Mapping[str, bytes], signature: str | None = None) -> Interface:
    """Return how the inputs and outputs of a signature stand for the source's.

    The record itself is about the first signature, and its key `signatures` holds the others.
    """
    if RECORD not in entries:
        return Interface()
    try:
        record = json.loads(entries[RECORD])
        record = record.get("signatures", {}).get(signature, record)
        counts = {
            name: {int(axis): str(count) for axis, count in axes.items()} for name, axes in record["counts"].items()
        }
        own_buffers = list(map(str, record["own_buffers"])) if "own_buffers" in record else None
        image = record["picture"] and _image(**record["picture"])
        detections = _detections(record["detections"]) if "detections" in record else None
        softmax = {name: tuple(map(int, order)) for name, order in record.get("softmax", {}).items()}
        return Interface(image, counts, own_buffers=own_buffers, detections=detections, softmax=softmax)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidModelError(f"the metadata entry '{RECORD}' is corrupted") from error


def _image(*, name: str, mean: list[float], std: list[float], crop: float | None = None, **flags: bool) -> ImageInput:
    image = ImageInput(name=str(name), mean=tuple(map(float, mean)), std=tuple(map(float, std)), crop=crop, **flags)
    if len(mean) != len(std) or not all(map(math.isfinite, image.mean + image.std)) or min(image.std) <= 0:
        raise ValueError
    if crop is not None and not 0 < crop <= 1:
        raise ValueError
    return image


def _detections(record: Mapping[str, Any]) -> Detections:
    detections = Detections(**{name: kind(record[name]) for name, kind in Detections.__annotations__.items()})
    if detections.box_axis not in range(3) or min(detections.width, detections.height, detections.max_detections) < 1:
        raise ValueError
    return detections


def append_files(file: BinaryIO, contents: Mapping[str, bytes]) -> None:
    """Append files, such as labels, as a zip archive behind the flatbuffer.

    They are not compressed, since readers map them in place, and they carry no date or system of this run.
    """
    if not contents:
        return
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in contents.items():
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, 0o100644 << 16
            archive.writestr(member, content)


def packed_files(path: Path) -> dict[str, bytes]:
    """Return the files in the zip archive behind a model."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):  # Most models have no archive.
        return {}
    with archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
            raise UnsupportedError(f"the files packed into {path} pass the limit of {MOST_BYTES >> 20} MiB")
        try:
            return {member.filename: archive.open(member).read(member.file_size) for member in archive.infolist()}
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError, OSError) as error:
            raise InvalidModelError(f"the files packed into {path} are corrupted") from error
