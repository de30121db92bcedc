#!/usr/bin/env python3
"""Converts the backend tests that the installed `onnx` package generates, runs each file, and counts the outcomes.

The tests feed every operand at run time. One that is refused so is tried again with constants for all but its first.
Left out are tests of random operators, of inputs or outputs that no flatbuffer holds, and the `_expanded` twins.
"""

import argparse
import functools
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from onnx.backend.test.case.node import collect_testcases

import encircle
from encircle.verification.fixed_random import is_random

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from helpers.checks import assert_same, run_litert, run_onert, run_onnx
from helpers.robustness.confinement import attempt, confined

SUFFIXES = {"litert": ".tflite", "circle": ".circle", "onert": ".circle"}
TOLERANCE, FLOAT16_TOLERANCE = 1e-4, 1e-3
FAULTS = ("different", "broken")


def is_in_scope(case):
    inputs, outputs = case.data_sets[0]
    are_numbers = all(
        isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf"
        for value in (*inputs, *outputs)
    )
    return are_numbers and "_expanded" not in case.name and not any(map(is_random, case.model.graph.node))


def outcome(case, target, path):
    """The kind of result, and its message."""
    inputs, outputs = ([np.asarray(value) for value in side] for side in case.data_sets[0])
    feeds = dict(zip((value.name for value in case.model.graph.input), inputs, strict=True))
    # Without float64 at its edges, a file could not take the test's own data.
    float32 = target == "litert" or all(array.dtype != np.float64 for array in (*inputs, *outputs))
    convert = functools.partial(encircle.convert, case.model, path, target=target, float32=float32)
    for constants in ({}, dict(list(feeds.items())[1:])):
        ending = attempt(functools.partial(convert, constants=constants))
        if ending.kind != "refused":
            break
    if ending.kind == "done":
        fed = {name: array for name, array in feeds.items() if name not in constants}
        ending = confined(run_onert, path, list(fed.values())) if target == "onert" else confined(run_litert, path, fed)
    if ending.kind != "done":
        return "refused" if ending.kind == "refused" else "broken", ending.detail
    if not (difference := difference_of(ending.detail, outputs)):
        return "passed with constants" if constants else "passed", ""
    second = confined(run_onnx, case.model, feeds)
    is_disputed = second.kind == "done" and not difference_of(ending.detail, second.detail)
    return "agreed with onnxruntime instead" if is_disputed else "different", difference


def difference_of(got, want):
    try:
        assert_same(got, want, FLOAT16_TOLERANCE if any(array.dtype == np.float16 for array in want) else TOLERANCE)
    except (AssertionError, ValueError) as error:
        return " ".join(str(error).split())[:200] or "another type or shape"
    return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", nargs="+", choices=SUFFIXES, default=["litert"], help="circle runs on LiteRT")
    parser.add_argument("--operator", help="only the tests of this one")
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):  # some tests overflow on purpose
        cases = list(filter(is_in_scope, collect_testcases(arguments.operator)))
    counts = {target: Counter() for target in arguments.targets}
    with tempfile.TemporaryDirectory() as folder:
        for target, kinds in counts.items():
            for case in cases:
                kind, message = outcome(case, target, Path(folder, "model" + SUFFIXES[target]))
                kinds[kind] += 1
                if message:
                    print(f"{target} {case.name} {kind}: {message}", flush=True)
    for target, kinds in counts.items():
        print(f"{target}, of {len(cases)}: " + ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    return int(any(kinds[kind] for kinds in counts.values() for kind in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
