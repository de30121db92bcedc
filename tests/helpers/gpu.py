"""Running a file on LiteRT's GPU accelerator. scripts/gpu-driver.sh sets up the software driver that this needs."""

import functools
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest

import encircle
from encircle.runtimes.litert_gpu import Session
from helpers.checks import assert_same, feeds_for, parse, run_onnx

TOLERANCE = 1e-3
"""Shaders' sines, logarithms and powers are less exact than the CPU's."""
HALF_TOLERANCE = 1e-2


@functools.cache
def _worker():
    """One process for all files, since starting the driver takes longer than a test. A crash ends only that one."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=_set_up_worker)


def _set_up_worker():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.environ["GALLIVM_PERF"] = "nopt"  # optimizing a shader takes longer than running it on tensors this small


@functools.cache
def _environment():
    from ai_edge_litert.environment import Environment

    return Environment.create()


def _run(path, inputs, half):
    session = Session(str(path), half=half, environment=_environment())
    return session.run(inputs), session.declined


def _load(path):
    Session(str(path), half=False)


@functools.cache
def has_adapter():
    with tempfile.TemporaryDirectory() as folder:
        path = encircle.convert(parse("(float[1,4] x) => (y) { y = Neg(x) }"), Path(folder, "model.tflite")).output
        try:
            _worker().submit(_load, path).result()
        except RuntimeError:
            return False
    return True


def need_adapter():
    if not has_adapter():
        pytest.skip("no GPU adapter: run the tests with scripts/test.sh, which sets up a software driver")


def run_gpu(path, inputs, half=False):
    """The outputs, and the kinds of operator that the accelerator says it leaves to the CPU."""
    need_adapter()
    try:
        return _worker().submit(_run, path, [np.asarray(array) for array in inputs], half).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        raise


def stop_worker():
    _worker().shutdown()
    _worker.cache_clear()


def left_to_cpu(notes):
    """The kinds of operator that the summary lists."""
    listed = [note.partition("lacks them: ")[2].partition(";")[0] for note in notes]
    return set(re.findall(r"\d+ (\w+)", ", ".join(listed)))


def check_on_gpu(model, feed=None, *, half=False, target="gpu", tolerance=None, **options):
    """Compare the accelerator with onnxruntime, and what it leaves to the CPU with the summary. Returns the latter."""
    feed = feed or feeds_for(model)
    with tempfile.TemporaryDirectory() as folder:
        report = encircle.convert(model, Path(folder, "model.tflite"), target=target, **options)
        got, declined = run_gpu(report.output, feed.values(), half)
    assert_same(got, run_onnx(model, feed), tolerance or (HALF_TOLERANCE if half else TOLERANCE))
    assert left_to_cpu(report.notes) == declined
    return declined
