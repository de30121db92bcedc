#!/usr/bin/env python3
"""Converts seeded random graphs and runs them on their consumers. Each that fails is reduced and printed.

tests/helpers/fuzz/measure.py says how near to a float64 evaluation the results must be. With --quantize the search is
for bug lines, aborts and files that do not run.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path

import onnx

import encircle
from encircle.errors import InternalError, StageError
from encircle.modes import MODES

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from helpers.fuzz.cases import SUFFIXES, case_to_quantize, random_case, shrink
from helpers.fuzz.measure import Unfit
from helpers.gpu import has_adapter


def outcome(case):
    """The kind of result, and its message."""
    try:
        case.check()
    except (InternalError, StageError) as error:
        return "bug", str(error)
    except encircle.ConversionError as error:
        return "refused", str(error)
    except Unfit:
        return "unfit", "a reduced graph cannot be measured"
    except BrokenProcessPool:
        return "crashed", "the consumer's process died"
    except Exception as error:
        kind = "different" if isinstance(error, AssertionError) else "broken"
        return kind, " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return "same", ""


def examine(case):
    kind, message = outcome(case)
    if kind == "same":
        return kind, ""
    if kind == "refused":
        return kind, f"{case.target}: {message}"
    case = shrink(case, lambda smaller: outcome(smaller)[0] == kind)
    model = case.model()
    for weight in model.graph.initializer:
        array = case.graph.constants[weight.name]
        if array.size <= 8:  # raw data is not printed
            weight.CopyFrom(onnx.helper.make_tensor(weight.name, weight.data_type, array.shape, array.ravel()))
    shapes = [[array.shape for array in feed.values()] for feed in case.feeds()]
    setting = f"target {case.target}, channels_last {case.channels_last}, xnnpack {case.xnnpack}, fed {shapes}"
    setting = ", ".join([setting, *case.flags])
    return kind, f"{outcome(case)[1]}\n{setting}\n{onnx.printer.to_text(model.graph)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--targets",
        nargs="+",
        choices=SUFFIXES,
        default=["litert", "circle"],
        help="circle runs on LiteRT, gpu on its accelerator",
    )
    parser.add_argument("--quantize", nargs="*", choices=MODES, help="convert in these modes, or in all of them")
    arguments = parser.parse_args()
    modes = [None] if arguments.quantize is None else arguments.quantize or list(MODES)
    if "gpu" in arguments.targets and not has_adapter():
        parser.error("no GPU adapter: see scripts/gpu-driver.sh")
    counts = Counter()
    for seed in range(arguments.start, arguments.start + arguments.count):
        case = (random_case if arguments.quantize is None else case_to_quantize)(seed, arguments.targets)
        for mode in modes:
            kind, details = examine(replace(case, quantize=mode))
            counts[kind] += 1
            if details:
                print(f"seed {seed} {mode or 'float'} {kind}: {details}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(bool(counts.keys() - {"same", "refused"}))


if __name__ == "__main__":
    sys.exit(main())
