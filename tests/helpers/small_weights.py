"""Converting a model with small weights for one consumer, and what came of it."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx
import pytest

import encircle
from encircle.backends.flatbuffer.describe import describe
from helpers.checks import feeds_for, load_litert, run_litert, run_onert, run_onnx

CONSUMERS = ["litert", "circle", "onert"]


class Outcome(NamedTuple):
    decibels: float
    """Of the worst output, on the worst of the consumer's ways to run it."""
    weight_bytes: int
    operators: Counter
    notes: str


def sqnr(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = got.astype(np.float64), want.astype(np.float64)
    return 10 * np.log10(np.sum(want**2) / (np.sum((got - want) ** 2) + 1e-30))


def outcome(model, feeds, folder, target="litert", want=None, **options):
    path = folder / ("model.circle" if target in ("circle", "onert") else "model.tflite")
    feeds = feeds or feeds_for(model)
    report = encircle.convert(model, path, target=target, **options)
    if target == "onert":
        pytest.importorskip("onert")
        runs = [run_onert(path, list(feeds.values()))]
    else:
        runs = [run_litert(load_litert(path, xnnpack), feeds) for xnnpack in (True, False)]
    want = want or run_onnx(model, feeds)
    worst = np.min([sqnr(*pair) for got in runs for pair in zip(got, want, strict=True)])
    described = describe(path)
    return Outcome(worst, described["weight_bytes"], Counter(described["operators"]), "\n".join(report.notes))


def source_bytes(model):
    return sum(onnx.TensorProto.ByteSize(tensor) for tensor in model.graph.initializer)
