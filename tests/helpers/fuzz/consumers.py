"""Runs a file on its target's consumer. One child process serves all files, until a consumer crashes in it."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from helpers import gpu
from helpers.checks import load_litert, run_litert

ARENA_BYTES = 1 << 23


def run(target, report, feeds, xnnpack, output_count):
    """The outputs for each feed."""
    if target == "gpu":
        return [_on_gpu(report, feed) for feed in feeds]
    try:
        return _worker().submit(_on_cpu, target, report.output, feeds, xnnpack, output_count).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        raise


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=_silence)


def _silence():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _on_cpu(target, path, feeds, xnnpack, output_count):
    inputs = [[np.array(array, order="C") for array in feed.values()] for feed in feeds]
    if target == "onert":
        import onert

        return [[np.array(result) for result in onert.infer.session(str(path)).infer(arrays)] for arrays in inputs]
    if target == "micro":
        return [_on_micro(path, arrays, output_count) for arrays in inputs]
    interpreter = load_litert(path, xnnpack, threads=2)
    return [run_litert(interpreter, feed) for feed in feeds]


def _on_micro(path, arrays, output_count):
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=ARENA_BYTES)
    for place, array in enumerate(arrays):
        interpreter.set_input(array, place)
    interpreter.invoke()
    return [interpreter.get_output(place) for place in range(output_count)]


def _on_gpu(report, feed):
    results, declined = gpu.run_gpu(report.output, feed.values())
    listed = gpu.left_to_cpu(report.notes)
    assert listed == declined, f"the summary leaves {listed} to the CPU, and the accelerator {declined}"
    return results
