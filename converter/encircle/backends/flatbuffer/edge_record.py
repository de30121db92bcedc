"""The metadata entries that say how a file stands for its source: its `Edge` as JSON, and the source's own entries."""

import dataclasses
import json
import math
from collections.abc import Mapping

from encircle.errors import InvalidModelError
from encircle.ir.edge import Edge, Picture

RECORD = "encircle"
SOURCE_PREFIX = "onnx."
"""Keeps a key of `metadata_props` from naming an entry that a runtime obeys."""


def record_of(edge: Edge) -> dict[str, bytes]:
    """No entry for a file whose inputs and outputs mean what the source's do."""
    return {RECORD: json.dumps(dataclasses.asdict(edge)).encode()} if edge.picture or edge.counts else {}


def recorded_edge(entries: Mapping[str, bytes]) -> Edge:
    if RECORD not in entries:
        return Edge()
    try:
        record = json.loads(entries[RECORD])
        counts = {
            name: {int(axis): str(count) for axis, count in axes.items()} for name, axes in record["counts"].items()
        }
        return Edge(record["picture"] and _picture(**record["picture"]), counts)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidModelError(f"the metadata entry '{RECORD}' is corrupted") from error


def _picture(*, name: str, mean: list[float], std: list[float], **switches: bool) -> Picture:
    picture = Picture(name=str(name), mean=tuple(map(float, mean)), std=tuple(map(float, std)), **switches)
    if len(mean) != len(std) or not all(map(math.isfinite, picture.mean + picture.std)) or min(picture.std) <= 0:
        raise ValueError
    return picture
