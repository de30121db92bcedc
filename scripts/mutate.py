#!/usr/bin/env python3
"""Feeds seeded mutations of ONNX, TFLite, Circle, target, function, label and image files to the public functions.

Each must be converted or refused in one line, within 2 GB of address space and 20 s. All else is printed.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from helpers.robustness.trials import HARMLESS, Trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--refusals", action="store_true", help="print these too")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to keep the ONNX mutants that end badly")
    arguments = parser.parse_args()
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(Path(folder))
        for seed in range(arguments.start, arguments.start + arguments.count):
            file, (kind, detail) = trials.run(seed)
            counts.setdefault(file, Counter())[kind] += 1
            if kind not in HARMLESS or (kind == "refused" and arguments.refusals):
                print(f"seed {seed} {file} {kind}: {detail}", flush=True)
            if kind not in HARMLESS and file == "onnx" and arguments.keep:
                (arguments.keep / f"{seed}.onnx").write_bytes(Path(folder, "mutant.onnx").read_bytes())
    counts["all"] = sum(counts.values(), Counter())
    for file, kinds in counts.items():
        print(f"{file}: " + ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    return int(bool(counts["all"].keys() - set(HARMLESS)))


if __name__ == "__main__":
    sys.exit(main())
